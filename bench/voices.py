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
from plainloop.inputs import audio_clips as clips
from plainloop.models.audio import loading as audio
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
    found = speech(Path(sys.argv[1]).resolve())
    (FOLDER / "speech_rivals.json").write_text(json.dumps(found))
