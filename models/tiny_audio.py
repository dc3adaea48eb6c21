"""The warm start of the two tiny audio models: plain flow matching. A first reading can skip it.

It is the pretraining that a real model would come with. It runs once, and is cached.
"""

import inspect
import random
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from models import warm_start
from models.codec import Codec
from models.flow import TinyFlow
from models.speech import TinySpeech
from models.speech_codec import SpeechCodec
from plumbing import storage
from plumbing.outputs import writing
from plumbing.ranks import rank

TINY_MODELS = {"flow": TinyFlow, "speech": TinySpeech}
MOST_CLIPS = 20000
NO_PROMPT_SHARE = 0.1  # guidance needs a velocity for "no prompt", so that is trained too


def flow_matching(cfg: Any, task: Any) -> torch.nn.Module:
    """A new model, trained on the task's captioned clips."""
    torch.manual_seed(cfg.seed)
    draw = random.Random(cfg.seed)
    model: Any = TINY_MODELS[cfg.model]()

    count = min(MOST_CLIPS, 100 + 10 * cfg.warm_steps)
    examples = [task.demonstration(draw) for _ in range(count)]
    levels = torch.stack([torch.as_tensor(clip) for _, clip in examples])
    model.codec.calibrate(levels)
    latents = model.codec.standardise(levels)
    captions = [caption if draw.random() > NO_PROMPT_SHARE else "" for caption, _ in examples]
    conditions = model.encode_text(captions)

    def next_loss() -> torch.Tensor:
        rows = torch.randint(len(latents), (cfg.warm_batch,))
        clips = latents[rows]
        t = torch.rand(cfg.warm_batch).sqrt()  # more of the noisy end, where the text matters
        noise = torch.randn_like(clips)
        x_t = clips.lerp(noise, t[:, None, None])  # (1 - t) clip + t noise
        condition = tuple(part[rows] for part in conditions)
        return F.mse_loss(model.velocity(x_t, t, condition), noise - clips)

    warm_start.fit(model, next_loss, cfg.warm_steps, cfg.warm_lr)
    return model


def tiny_weights(cfg: Any, task: Any) -> Path:
    """The warm-started weights. A run keeps a copy in base/, so that it outlives the cache."""
    kept = cfg.folder / "base"
    if cfg.has_run() and kept.is_dir():
        return kept / "model.safetensors"

    def make(folder: Path) -> None:
        storage.write_tensors(folder / "model.safetensors", flow_matching(cfg, task).state_dict())

    # A change to any of these makes a new warm start.
    keys = ("model", "seed", "warm_steps", "warm_batch", "warm_lr", "task_args")
    settings = {key: getattr(cfg, key) for key in keys}
    code = (task, flow_matching, TinyFlow, Codec, TinySpeech, SpeechCodec)
    sources = [inspect.getfile(source) for source in code]
    if hasattr(task, "recording_files"):
        sources += [str(path) for path in task.recording_files()]
    folder = warm_start.cached(settings, sources, make)

    if cfg.mode == "train" and rank() == 0:
        with writing(cfg, "base") as scratch:
            shutil.copytree(folder, scratch)
    return folder / "model.safetensors"
