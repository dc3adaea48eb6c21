"""Distillation, a reward model and KTO, each beside what could embarrass it, for docs/results.md.

python -m bench.comparisons [distill] [reward_model] [kto]

Finished runs in runs/results are reused. `distill` downloads SmolLM2 135M and 360M.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.experiments import folder_of, python, span
from bench.measure import ROOT, fill_in, table
from bench.workloads import write_rows
from plainloop.plumbing.plot import curve, pyplot, read_metrics
from plainloop.tasks import stories, sums

Results = dict[str, dict[str, Any]]  # {a method: its held-out metrics}
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
STORIES = ["model=transformer", "task=stories", "warm_steps=500", "max_new_tokens=48"]


def run(name: str, seed: int, *words: str) -> Path:
    folder = folder_of(name, seed)
    python(*words, f"seed={seed}", f"out_dir={folder}")
    return folder


def read(path: Path) -> Any:
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text().splitlines()))
    return json.loads(path.read_text())


def training_seconds(folder: Path) -> float:
    return sum(curve(read_metrics(folder), "step_seconds", "train")[1])


def distill(seed: int) -> Results:
    """The baseline has the same seconds, for sampling from the teacher and for SFT together."""
    distilled = run("distill", seed, "distill.py", "distill_hf")
    budget = training_seconds(distilled)

    sample = ["distill.py", "distill_hf", f"model={TEACHER}", "lora_rank=0", f"seed={seed}"]
    prompts = [{"prompt": row["prompt"]} for row in sums.rows("train")]
    asked = write_rows(distilled / "prompts.jsonl", prompts)
    teacher = folder_of("teacher", seed)
    _, start_up = python(
        *sample, "mode=sample", "prompt=a", "max_new_tokens=1", f"out_dir={teacher}"
    )
    _, seconds = python(*sample, "mode=sample", f"eval_data={asked}", f"out_dir={teacher}")
    sampling = seconds - start_up

    # Stop and go on, to find how many steps fit. At a constant rate that makes the same run.
    sft = ["sft.py", "sft_hf", f"data={teacher}/answers.jsonl", "lr=3e-4", "lr_decay=none"]
    taught = run("SFT on samples", seed, *sft, "eval_every=0", "steps=4")
    steps = max(round((budget - sampling) / training_seconds(taught) * 4), 4)
    run("SFT on samples", seed, *sft, "eval_every=0", f"steps={steps}")
    judged = run("judged", seed, "distill.py", "distill_hf", f"model={taught}/final", "mode=eval")
    python(
        "grpo.py",
        f"model={TEACHER}",
        "task=sums",
        "rewards={last_number: 1}",
        "max_new_tokens=24",
        "eval_samples=4",
        "mode=eval",
        f"seed={seed}",
        f"out_dir={teacher}-eval",
    )

    report = read(distilled / "report.json")
    spent = sampling + training_seconds(taught)
    return {
        "135M, the student": report["before"],
        "`distill.py`": report["after"] | {"seconds": budget},
        "SFT on the teacher's samples": read(judged / "eval.json") | {"seconds": spent},
        "360M, the teacher": read(Path(f"{teacher}-eval/eval.json")),
    }


def reward_model(seed: int) -> Results:
    """The judge that labelled the pairs is logged with a weight of 0: it is the true reward."""
    fitted = run("reward model", seed, "reward_model.py", "reward_model_char")
    words = ["grpo.py", *STORIES, f"rewards={{{fitted}/final: 1, judge: 0}}", "steps=200"]
    words += ["lr=1e-3", "beta=1e-4", "eval_every=10", "eval_samples=4"]
    evaluations = read_metrics(run("against it", seed, *words))
    evaluations = [line for line in evaluations if line["split"] == "eval"]
    accuracy = read(fitted / "report.json")["after"]["preference_accuracy"]
    return {
        "Start": evaluations[0] | {"preference_accuracy": accuracy},
        "At the highest true reward": max(evaluations, key=lambda line: line["reward/judge"]),
        "End": evaluations[-1],
    }


def reward_against_kl(seeds: range) -> Any:
    figure, panels = pyplot().subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    titles = {"reward/final": "learned reward", "reward/judge": "true reward"}
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for seed in seeds:
            metrics = read_metrics(folder_of("against it", seed))
            kl, reward = (curve(metrics, name, "eval")[1] for name in ("sequence_kl", key))
            axes.plot(kl, reward, ".-", label=f"seed {seed}")
        axes.set(xlabel="KL to the starting model (nats a reply)", ylabel=f"held-out {title}")
    panels[0].legend()
    return figure


def kto(seed: int) -> Results:
    """All learn from one set of replies. Then two bad replies in three are left out."""
    first = run("KTO", seed, "kto.py", "kto_char")
    pairs = read(first / "pairs.jsonl")
    good = [{"prompt": p["prompt"], "completion": p["chosen"], "label": True} for p in pairs]
    bad = [{"prompt": p["prompt"], "completion": p["rejected"], "label": False} for p in pairs]
    unequal = f"data={write_rows(first / 'unequal.jsonl', good + bad[::3])}"
    a_third = f"data={write_rows(first / 'a_third.jsonl', pairs[::3])}"
    held_out = f"eval_data={write_rows(first / 'held_out.jsonl', stories.rows('eval'))}"

    # DPO's step has as many replies as KTO's, and both have one beta, rate and number of steps.
    dpo = [
        "lm_dpo.py",
        *STORIES,
        "pool_size=8",
        "steps=120",
        "beta=0.5",
        "lr=1e-4",
        "eval_every=120",
    ]
    kto = ["kto.py", "kto_char", "max_dropped=1"]
    runs = {
        "DPO": dpo,
        "DPO, `nll_weight=1`": [*dpo, "nll_weight=1"],
        "KTO, 3 good to 1 bad": [*kto, unequal, held_out],
        "the same, `undesirable_weight=3`": [*kto, unequal, held_out, "undesirable_weight=3"],
        "DPO on the third that has pairs": [*dpo, a_third, held_out],
    }
    report = read(first / "report.json")
    results = {"Start": report["before"], "KTO": report["after"]}
    for name, words in runs.items():
        results[name] = read(run(name, seed, *words) / "report.json")["after"]
    return results


# name: (what to run for a seed, how many seeds, {metric: its column})
PLANS: dict[str, Any] = {
    "distill": (
        distill,
        2,
        {"teacher_kl": "`teacher_kl`", "accuracy": "Right sums", "seconds": "Seconds"},
    ),
    "reward_model": (
        reward_model,
        3,
        {
            "step": "Step",
            "sequence_kl": "KL",
            "reward/final": "Learned reward",
            "reward/judge": "True reward",
        },
    ),
    "kto": (kto, 3, {"quality": "Quality", "sequence_kl": "KL"}),
}


def main() -> None:
    for name in sys.argv[1:] or PLANS:
        function, seeds, columns = PLANS[name]
        with ThreadPoolExecutor(2) as pool:
            by_seed = list(pool.map(function, range(seeds)))
        rows = []
        for method in by_seed[0]:
            cells = []
            for key in columns:
                digits = 0 if key in ("step", "seconds") else 2
                cells.append(span([one[method].get(key) for one in by_seed], digits))
            rows.append([method, *(cell.replace("none", "") for cell in cells)])
        text = table(["Held out", *columns.values()], rows)
        if name == "reward_model":
            reward_against_kl(range(seeds)).savefig(ROOT / "docs/reward_model.png", dpi=80)
            accuracy = span([one["Start"]["preference_accuracy"] for one in by_seed])
            text += f"\nThe reward model ranks {accuracy} of held-out pairs rightly.\n"
        fill_in(ROOT / "docs/results.md", {name: text})
        print(text)


if __name__ == "__main__":
    main()
