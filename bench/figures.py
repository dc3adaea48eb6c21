"""The figures of docs/results.md, from the runs that bench/results.py has made."""

import json
import statistics
from typing import Any

import soundfile

from bench.experiments import KL_WEIGHTS, folder_of, results
from plainloop.plumbing.plot import curve, pyplot, read_metrics

SEEDS = (0, 1, 2)


def final(name: str, key: str) -> list[float]:
    return [result["after"][key] for result in results(name)]


def learning_curves() -> Any:
    rivals = [result["baselines"] for result in results("controller")]
    # title: (metric, the runs to draw, flat lines to beat)
    plans: dict[str, tuple[str, list[str], dict[str, list[float]]]] = {
        "sft.py": ("exact_match", ["spelling"], {}),
        "lm_dpo.py (dotted: diversity)": ("quality", ["plain", "weighted", "DivPO"], {}),
        "grpo.py": ("accuracy", ["tools", "gold", "no gold", "guess"], {}),
        "flow_dpo.py and flow_grpo.py": (
            "reward",
            ["DPO, online", "Flow-GRPO"],
            {"more guidance": final("more guidance, no training", "reward")},
        ),
        "reinforce.py": (
            "accuracy",
            ["controller"],
            {name: [scores[name] for scores in rivals] for name in ("best_fixed", "random")},
        ),
    }
    figure, panels = pyplot().subplots(1, len(plans), figsize=(17, 3.6), layout="constrained")
    for axes, (title, (key, names, flat)) in zip(panels, plans.items(), strict=True):
        for n, name in enumerate(names):
            for seed in SEEDS:
                metrics = read_metrics(folder_of(name, seed))
                axes.plot(*curve(metrics, key, "eval"), color=f"C{n}", label=None if seed else name)
                axes.plot(*curve(metrics, "diversity", "eval"), ":", color=f"C{n}")
        for n, (name, values) in enumerate(flat.items(), start=len(names)):
            axes.axhline(statistics.mean(values), color=f"C{n}", linestyle="--", label=name)
        axes.set(title=title, xlabel="step", ylabel=f"held-out {key}", ylim=(-0.03, 1.03))
        axes.legend(fontsize="small")
    return figure


def spectrograms() -> Any:
    """The first four held-out prompts, from the same noise before and after."""
    folder = folder_of("DPO, online", 0) / "audio"
    listed = map(json.loads, (folder / "metadata.jsonl").read_text().splitlines())
    clips = [c for c in listed if c["split"] == "eval" and c["file_name"].endswith("sample0.wav")]
    pitches = {"hum": 170, "wind": 500, "beep": 980, "chime": 1600, "whistle": 2630, "hiss": 5200}

    options = {"layout": "constrained", "sharex": True, "sharey": True}
    figure, panels = pyplot().subplots(2, 4, figsize=(15, 6), **options)
    for row, when, step in zip(panels, ("before", "after"), (0, clips[-1]["step"]), strict=True):
        for axes, clip in zip(row, [clip for clip in clips if clip["step"] == step], strict=False):
            wave, rate = soundfile.read(folder / clip["file_name"])
            axes.specgram(wave, NFFT=1024, Fs=rate, noverlap=768, vmin=-75, vmax=-35, cmap="magma")
            axes.set_title(f"{clip['prompt']}\n{when}: reward {clip['reward']:.2f}", fontsize=9)
            axes.set(yscale="log", ylim=(80, 8000), xlabel="seconds" if step else "")
            axes.set_yticks(list(pitches.values()), list(pitches))
            axes.minorticks_off()
    return figure


def reward_against_kl() -> Any:
    figure, axes = pyplot().subplots(figsize=(6.4, 4), layout="constrained")
    for n, (name, key) in enumerate((("GRPO", "reward"), ("DPO", "quality"))):
        for seed, style in enumerate(("o-", "s--")):
            metrics = read_metrics(folder_of(f"sentiment, {name}", seed))
            columns = [curve(metrics, k, "eval")[1] for k in ("sequence_kl", key, f"{key}_se")]
            points = sorted(zip(*columns, strict=True))
            kl, reward, error = zip(*points, strict=True)
            label = f"{name}, seed {seed}"
            axes.errorbar(kl, reward, error, fmt=style, color=f"C{n}", elinewidth=0.6, label=label)
    axes.set(xlabel="KL to the starting model (nats a reply)", ylabel="held-out P(positive)")
    axes.legend(loc="lower right")
    return figure


def reward_against_judge() -> Any:
    figure, axes = pyplot().subplots(figsize=(6.4, 4), layout="constrained")
    before = [result["before"] for result in results("speech, DPO")]
    rewards = [metrics["reward"] for metrics in before]
    axes.plot(rewards, [metrics["judge_accuracy"] for metrics in before], "kx", label="base")
    runs = {"DPO": ("speech, DPO", "s")}
    runs |= {f"Flow-GRPO, beta {beta}": (f"speech, Flow-GRPO {beta}", "o") for beta in KL_WEIGHTS}
    for label, (name, marker) in runs.items():
        axes.plot(final(name, "reward"), final(name, "judge_accuracy"), marker, label=label)
    axes.set(xlabel="Whisper's log-probability, which is rewarded")
    axes.set(ylabel="wav2vec2's accuracy, which is not")
    axes.legend(fontsize="small")
    return figure
