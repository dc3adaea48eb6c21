"""What the speech results must be read beside: real clips through the codec, and the mix of voices.

python -m bench.voices RECORDINGS
"""

import json
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import flow_dpo
from bench.experiments import FOLDER, folder_of
from plainloop.models.audio.listening import Round
from plainloop.plumbing.audio import AudioJob
from plainloop.plumbing.config import load_config

CPU = torch.device("cpu")
SEEDS = (0, 1, 2)


@torch.no_grad()
def speech(recordings: Path) -> dict[str, Any]:
    real_accuracy = []
    voices: dict[str, Counter[str]] = {"Base": Counter(), "DPO": Counter()}
    for seed in SEEDS:
        run = str(folder_of("speech, DPO", seed))
        words = [run, "mode=sample", f"task_args={{recordings: {recordings}}}"]
        cfg = load_config(flow_dpo.Config, words)
        job = AudioJob(cfg, CPU)
        task = job.task
        _, listener = job.read_prompts()
        held_out = list(task.rows("eval"))[: cfg.eval_size]
        base = job.starting_model()
        draw = random.Random(seed)

        pairs, speakers, mels = zip(*(task.draw_clip(draw, True) for _ in range(1200)), strict=True)
        real = base.codec.standardise(torch.stack(mels))
        prompts = [task.spell(pair) for pair in pairs[:100]]
        judged = task.judge_accuracy(base.decode(real[:100]), base.sample_rate, prompts)
        real_accuracy.append(sum(judged) / len(judged))

        # A clip's voice is that of the real clip that is nearest to it.
        for name, model in (("Base", base), ("DPO", job.trained_model())):
            clips, _ = flow_dpo.held_out_rollouts(cfg, model, listener, Round(held_out, 10))
            latents = torch.stack(clips)
            nearest = torch.cdist(latents.flatten(1), real.flatten(1)).argmin(dim=1)
            voices[name].update(speakers[i] for i in nearest.tolist())
    return {"real": real_accuracy, "voices": voices}


if __name__ == "__main__":
    found = speech(Path(sys.argv[1]).resolve())
    (FOLDER / "speech_rivals.json").write_text(json.dumps(found))
