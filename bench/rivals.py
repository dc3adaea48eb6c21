"""What the real-model results must be read beside: other ways to reach a score, and side effects.

python -m bench.rivals trec FOLDER            zero-shot, few-shot, calibrated and SFT accuracy
python -m bench.rivals speech RECORDINGS      real clips through the codec, and the mix of voices
"""

import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flow_dpo
import grpo
from bench.experiments import FOLDER, folder_of, python
from bench.workloads import write_rows
from plainloop import common
from plainloop.inputs import audio_clips as clips
from plainloop.models import loading
from plainloop.models.audio import loading as audio
from plainloop.models.decoder import LM
from plainloop.plumbing.config import load_config

CPU = torch.device("cpu")
SEEDS = (0, 1, 2)
SHOTS_A_CLASS = 2
SFT_LABELS = 400


def next_token_logp(model: LM, prompts: list[list[int]], start: list[int]) -> Tensor:
    """After `start` and then each prompt: (prompts, vocabulary). `start` is read only once."""
    parts = []
    for batch in common.batches(prompts, 50):
        if start:
            hidden = model.read([start] * len(batch), [[*prompt, 0] for prompt in batch])
            last = hidden[torch.tensor([len(prompt) + 1 for prompt in batch]).cumsum(dim=0) - 1]
        else:
            last = model.read(batch, [[0]] * len(batch))
        parts.append(model.head(last).log_softmax(dim=-1))
    return torch.cat(parts)


@torch.no_grad()
def trec(folder: Path) -> dict[str, list[float]]:
    data = [f"data={folder}/trec_train.jsonl", f"eval_data={folder}/trec_test.jsonl"]
    cfg = load_config(grpo.Config, ["grpo_trec", *data, f"out_dir={FOLDER}/unused"])
    setup = grpo.Setup(cfg)
    encode = setup.tokenizer.encode
    prompts = [list(row.prompt_ids) for row in setup.data.held_out]
    golds = torch.tensor([encode(" " + row["answer"])[0] for row in setup.data.held_out])
    labels = golds.unique()

    def accuracy(guesses: Tensor) -> float:
        return (guesses == golds).float().mean().item()

    cfg.lora_rank = 0
    model = loading.load_model(cfg, None, CPU)
    logp = next_token_logp(model, prompts, start=[])
    # Take away each class's mean log-probability, so that the prompt favours none.
    calibrated = logp[:, labels] - logp[:, labels].mean(dim=0)
    scores = {
        "Zero-shot": [accuracy(logp.argmax(dim=1))],
        "Zero-shot, calibrated": [accuracy(labels[calibrated.argmax(dim=1)])],
    }
    for seed in SEEDS:
        rows = random.Random(seed).sample(list(setup.data.train), SFT_LABELS)
        seen: Counter[str] = Counter()
        examples = ""
        for row in rows:
            seen[row["answer"]] += 1
            if seen[row["answer"]] <= SHOTS_A_CLASS:
                examples += f"{row['prompt']} {row['answer']}\n\n"
        guesses = next_token_logp(model, prompts, start=encode(examples)).argmax(dim=1)
        scores.setdefault("Two examples of each class in the prompt", []).append(accuracy(guesses))

        taught = [{"prompt": row["prompt"], "completion": " " + row["answer"]} for row in rows]
        run = folder_of("TREC, SFT", seed)
        words = [f"data={write_rows(FOLDER / f'trec_sft_{seed}.jsonl', taught)}", f"out_dir={run}"]
        python("sft.py", "sft_hf", *words, f"seed={seed}", "lr=3e-4", "chat=false", "eval_every=0")
        tuned = loading.assemble(cfg, cfg.model, str(run / "final"), CPU)
        guesses = next_token_logp(tuned, prompts, start=[]).argmax(dim=1)
        scores.setdefault(f"SFT on {SFT_LABELS} labelled questions", []).append(accuracy(guesses))
    return scores


@torch.no_grad()
def speech(recordings: Path) -> dict[str, Any]:
    real_accuracy = []
    voices: dict[str, Counter[str]] = {"Base": Counter(), "DPO": Counter()}
    for seed in SEEDS:
        run = str(folder_of("speech, DPO", seed))
        words = [run, "mode=sample", f"task_args={{recordings: {recordings}}}"]
        cfg = load_config(flow_dpo.Config, words)
        setup = clips.Clips(cfg)
        task = setup.task
        held_out = list(setup.data.table("eval"))
        base = audio.starting_model(cfg, task, CPU)
        draw = random.Random(seed)

        pairs, speakers, mels = zip(*(task.draw_clip(draw, True) for _ in range(1200)), strict=True)
        real = base.codec.standardise(torch.stack(mels))
        prompts = [task.spell(pair) for pair in pairs[:100]]
        judged = task.judge_accuracy(base.decode(real[:100]), base.sample_rate, prompts)
        real_accuracy.append(sum(judged) / len(judged))

        # A clip's voice is that of the real clip that is nearest to it.
        for name, model in (("Base", base), ("DPO", audio.load_model(cfg, task, CPU))):
            sample = setup.plain_sampler(model, cfg.eval_euler_steps)
            points, _ = setup.rollouts(model, sample, held_out, 10, 0, "")
            latents = torch.cat(list(points.values()))
            nearest = torch.cdist(latents.flatten(1), real.flatten(1)).argmin(dim=1)
            voices[name].update(speakers[i] for i in nearest.tolist())
    return {"real": real_accuracy, "voices": voices}


if __name__ == "__main__":
    which, data_folder = sys.argv[1:]
    found = {"trec": trec, "speech": speech}[which](Path(data_folder).resolve())
    (FOLDER / f"{which}_rivals.json").write_text(json.dumps(found))
