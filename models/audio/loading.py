"""Flow models: making a tiny one, making any one ready to train, and saving it.

There are three kinds: a tiny one made on the spot, a pretrained pipeline of diffusers, and any
object that has the `INTERFACE`.
"""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .. import checkpoints, lora, saving, tensor_files, tiny
from ..key_types import Count, Positive, Whole
from ..loading import LoRAKeys, add_adapter, load_adapter
from ..messages import UserError
from . import pipelines
from .sounds import TinyFlow
from .speech import TinySpeech

# What the scripts ask of a model. docs/audio.md describes these, and the optional ones.
INTERFACE = ("parameters", "latent_shape", "sample_rate", "encode_text", "velocity", "decode")
TINY_MODELS = {"flow", "speech"}
MOST_CLIPS = 20000  # for a warm start
NO_PROMPT_SHARE = 0.1  # guidance needs a velocity for "no prompt", so that is trained too


@dataclass
class TinyFlowKeys:
    """The sample rate and the warm start of a tiny flow model."""

    sample_rate: Count = 16000  # of the tiny model `flow`: 16000 or 44100
    warm_steps: Whole = 2000  # supervised steps that make a tiny model, once
    warm_batch: Count = 64  # examples in each step of a tiny model's warm start
    warm_lr: Positive = 5e-3  # the peak learning rate of that warm start, which always uses SOAP


def new_tiny_model(kind: str, sample_rate: int) -> Any:
    return TinyFlow(sample_rate) if kind == "flow" else TinySpeech()


def trained_part(model: Any) -> nn.Module:
    """The module whose names the saved weights have. Other tools know a pipeline's transformer."""
    return model.transformer if isinstance(model, pipelines.Pipeline) else model


def prepare(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,  # of the matrix products
    keys: LoRAKeys,
    adapter: str = "",  # a saved one to put on it. Otherwise `keys` may ask for a new one
    seed: int = 0,
) -> Any:
    """Make a model ready to train. The parameters with requires_grad are then float32."""
    model.compute_dtype = dtype
    if adapter:
        load_adapter(trained_part(model), adapter)
    elif keys.lora_rank:
        add_adapter(keys, trained_part(model), seed)

    trainable = checkpoints.trainable(model)
    if not trainable:
        raise UserError("model: it has frozen every weight")
    for p in trainable.values():
        p.data = p.data.float()
    # Dropout stays off, or the policy and its reference would differ from the first step.
    return model.eval().to(device)


def load_weights(model: nn.Module, path: Path) -> None:
    """The file may lack only what the model has frozen, and so has loaded for itself."""
    saved = dict(tensor_files.Saved(path))
    own = model.state_dict()
    for name, tensor in saved.items():
        if name not in own or own[name].shape != tensor.shape:
            raise UserError(f"weights: {name} in {path} does not fit the model")
    for name, p in model.named_parameters():
        if p.requires_grad and name not in saved:
            raise UserError(f"weights: {path} lacks {name}")
    model.load_state_dict(saved, strict=False)


def warm_started(kind: str, keys: TinyFlowKeys, task: Any, task_args: Any, seed: int) -> Path:
    """The folder of a tiny model's weights, from plain flow matching on the task's clips."""

    def make(folder: Path) -> None:
        draw = random.Random(seed)
        model = new_tiny_model(kind, keys.sample_rate)
        count = min(MOST_CLIPS, 100 + 10 * keys.warm_steps)
        examples = [task.demonstration(draw) for _ in range(count)]
        levels = torch.stack([torch.as_tensor(clip) for _, clip in examples])
        model.codec.calibrate(levels)
        latents = model.codec.standardise(levels)
        captions = [caption if draw.random() > NO_PROMPT_SHARE else "" for caption, _ in examples]
        conditions = model.encode_text(captions)

        def next_loss() -> torch.Tensor:
            rows = torch.randint(len(latents), (keys.warm_batch,))
            clips = latents[rows]
            t = torch.rand(keys.warm_batch).sqrt()  # more of the noisy end, where the text matters
            noise = torch.randn_like(clips)
            x_t = clips.lerp(noise, t[:, None, None])  # (1 - t) clip + t noise
            condition = tuple(part[rows] for part in conditions)
            return F.mse_loss(model.velocity(x_t, t, condition), noise - clips)

        tiny.fit(model, next_loss, keys.warm_steps, keys.warm_lr)
        tensor_files.write_tensors(folder / "model.safetensors", model.state_dict())

    settings = [keys.sample_rate, keys.warm_steps, keys.warm_batch, keys.warm_lr, task_args]
    return tiny.cached_start(kind, task, settings, seed, make)


def save_weights(model: Any, folder: Path, dtype: str = "float32") -> None:
    """Write whole weights, with any adapter merged in."""
    network = trained_part(model)
    # Buffers are not rounded: they are small, and hold such things as a codec's statistics.
    buffers = [name for name, _ in network.named_buffers()]
    weights = saving.cast(lora.merged_weights(network), dtype, spared=buffers)
    tensor_files.write_tensors(folder / "model.safetensors", weights)
