"""From the `model` key to a flow model that is ready to train, and from there back to a folder.

There are three kinds: a tiny one made on the spot, a pretrained pipeline of diffusers, and the
user's own Python file.
"""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from plainloop.plumbing.config import RunConfig
from plainloop.plumbing.plugins import load_function, users_code

from .. import checkpoints, hub, lora, saving, tensor_files, tiny
from ..devices import compute_dtype
from ..key_types import (
    Code,
    Count,
    File,
    Free,
    NonNegative,
    Positive,
    Sampling,
    Weights,
    Whole,
)
from ..loading import add_adapter, load_adapter
from ..messages import UserError
from ..ranks import rank
from . import pipelines
from .average import Average
from .sounds import TinyFlow
from .speech import TinySpeech

# What the scripts ask of a model. docs/audio.md describes these, and the optional ones.
INTERFACE = ("parameters", "latent_shape", "sample_rate", "encode_text", "velocity", "decode")
MOST_CLIPS = 20000  # for a warm start
NO_PROMPT_SHARE = 0.1  # guidance needs a velocity for "no prompt", so that is trained too


@dataclass
class FlowConfig(RunConfig):
    """The keys of both flow scripts."""

    # flow or speech (tiny, made on the spot), the folder or hub id of a diffusers pipeline, or your
    # own .py file with a build() function
    model: Code[str] = "flow"
    weights: File = ""  # a safetensors file to load into it; for a pipeline, into its transformer
    sample_rate: Count = 16000  # of the tiny model `flow`: 16000 or 44100
    warm_steps: Whole = 2000  # supervised steps that make a tiny model, once
    warm_batch: Count = 64  # examples in each step of a tiny model's warm start
    warm_lr: Positive = 5e-3  # the peak learning rate of that warm start, which always uses SOAP
    lora_rank: Whole = 0  # 0 trains every weight that the model has not frozen
    lora_alpha: Positive = 32.0  # the adapter's output is scaled by alpha / rank
    # layer names; empty means all linear layers that are not frozen
    lora_targets: list[str] = field(default_factory=list)
    adapter: Weights = ""  # a saved LoRA to start from; it brings its own rank, alpha and targets
    clip_seconds: Sampling[Positive] = 10.0  # the length of a pipeline's clips
    euler_steps: Count = 8  # from noise to a clip, in training
    # how far to push away from the velocity with no prompt; 1 is no guidance
    guidance: Sampling[NonNegative] = 2.0
    ema: bool = True  # evaluate and save a moving average of the weights
    ema_every: Count = 8  # steps between its updates
    eval_euler_steps: Sampling[Count] = 16  # from noise to a clip, in evaluation and mode=sample
    eval_samples: Sampling[Count] = 2  # clips for each held-out prompt; `variety` needs two
    micro_batch: Free[Count] = 8  # clips or pairs in one pass on each rank; it only bounds memory
    sample_batch: Free[Count] = 64  # clips sampled at once on each rank; it only bounds memory
    # score one sample_batch in a thread while the next is sampled
    overlap_rewards: Free[bool] = False

    makes_audio = True

    @property
    def is_tiny(self) -> bool:
        return self.model in ("flow", "speech")

    @property
    def is_pipeline(self) -> bool:
        return not self.is_tiny and not self.model.endswith(".py")

    @property
    def has_adapter(self) -> bool:
        return self.lora_rank > 0 or self.adapter != ""

    def starting_weights(self) -> dict[str, Any]:
        files = {}
        if self.is_pipeline:
            files["model"] = sorted(pipelines.find(self.model).glob("*/*.safetensors"))
        if self.adapter:
            files["adapter"] = hub.weight_files(self.adapter, "adapter")
        return {key: hub.weights_fingerprint(paths) for key, paths in files.items()}


def check(cfg: FlowConfig, task: Any) -> None:
    """Refuse what can be refused before any model is built."""
    if cfg.weights and not Path(cfg.weights).is_file():
        raise UserError(f"weights: there is no file {cfg.weights}")
    if cfg.adapter:
        hub.find(cfg.adapter, "adapter")
    if cfg.is_pipeline:
        pipelines.kind_of(cfg.model)
    elif not cfg.is_tiny:
        load_function(f"{cfg.model}:build", "model")
    elif cfg.sample_rate != 16000 and (cfg.model, cfg.sample_rate) != ("flow", 44100):
        raise UserError("sample_rate must be 16000, or for model=flow 44100")
    elif not cfg.weights and getattr(task, "TINY_MODEL", cfg.model) != cfg.model:
        raise UserError(f"model: this task's clips warm-start model={task.TINY_MODEL}")
    elif not cfg.weights and not hasattr(task, "demonstration"):
        raise UserError(
            f"model: {cfg.model} needs `weights`, or a task with a demonstration() to warm-start on"
        )


def trained_part(model: Any) -> nn.Module:
    """The module whose names the saved weights have. Other tools know a pipeline's transformer."""
    return model.transformer if isinstance(model, pipelines.Pipeline) else model


def load_model(cfg: FlowConfig, task: Any, device: torch.device) -> Any:
    """To train: the starting policy. In another mode: final/, or what the last checkpoint gives."""
    model = starting_model(cfg, task, device)
    network = trained_part(model)
    if cfg.mode == "train":
        return model
    if not cfg.run_folder.has_result():
        average = Average(model, cfg)
        state = cfg.run_folder.load_unfinished(checkpoints.trainable(model) | average.mean)
        return average.model(state["step"]) if state else model
    if cfg.has_adapter:
        saved = tensor_files.Saved(cfg.folder / cfg.result / "adapter_model.safetensors")
        checkpoints.restore(saved, lora.adapter_weights(network))
    else:
        load_weights(network, cfg.folder / cfg.result / "model.safetensors")
    return model


def starting_model(cfg: FlowConfig, task: Any, device: torch.device) -> Any:
    """The parameters with requires_grad are trained, and are float32."""
    if changed := cfg.run_folder.changed_weights():
        raise UserError(f"{cfg.out_dir} holds a run with a different {changed[0]}")
    weights = cfg.weights or (warm_started(cfg, task) if cfg.is_tiny else "")
    dtype = compute_dtype(cfg.dtype, device, cfg.is_tiny)

    torch.manual_seed(cfg.seed)  # every rank must draw the same weights and the same adapter
    model = build(cfg, dtype)
    model.compute_dtype = dtype
    if weights:
        load_weights(trained_part(model), Path(weights))
    if cfg.adapter:
        load_adapter(trained_part(model), cfg.adapter)
    elif cfg.lora_rank:
        add_adapter(cfg, trained_part(model))

    trainable = checkpoints.trainable(model)
    if not trainable:
        raise UserError(f"model: {cfg.model} has frozen every weight")
    for p in trainable.values():
        p.data = p.data.float()
    # Dropout stays off, or the policy and its reference would differ from the first step.
    return model.eval().to(device)


def build(cfg: FlowConfig, dtype: torch.dtype = torch.float32) -> Any:
    if cfg.is_tiny:
        return TinyFlow(cfg.sample_rate) if cfg.model == "flow" else TinySpeech()
    if cfg.is_pipeline:
        # Whatever stays frozen may be bfloat16. What is trained or exported is never rounded.
        stays_frozen = cfg.has_adapter and cfg.mode != "export"
        dtypes = {"default": dtype, "transformer": dtype if stays_frozen else torch.float32}
        return pipelines.load_pipeline(cfg.model, cfg.clip_seconds, dtypes)

    with users_code("model: build() raised"):
        model = load_function(f"{cfg.model}:build", "model")()
    for name in INTERFACE:
        if not hasattr(model, name):
            raise UserError(f"model: what build() in {cfg.model} returns has no {name}")
    return model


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


def warm_started(cfg: FlowConfig, task: Any) -> Path:
    """A tiny model's weights, from plain flow matching on the task's captioned clips."""
    kept = cfg.folder / "base/model.safetensors"
    if cfg.run_folder.has_run() and kept.exists():
        return kept

    def make(folder: Path) -> None:
        draw = random.Random(cfg.seed)
        model = build(cfg)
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

        tiny.fit(model, next_loss, cfg.warm_steps, cfg.warm_lr)
        tensor_files.write_tensors(folder / "model.safetensors", model.state_dict())

    return tiny.cached_start(cfg, task, cfg.warm_steps, make) / "model.safetensors"


def save_model(cfg: FlowConfig, model: Any, name: str) -> None:
    """Write final/ or best/ (the adapter, if there is one), or export/ (whole weights)."""
    if rank() > 0:
        return
    network = trained_part(model)
    with cfg.run_folder.writing(name) as folder:
        if name != "export" and cfg.has_adapter:
            lora.save_adapter(network, folder, base=cfg.model if cfg.is_pipeline else "")
        else:
            # Buffers are not rounded: they are small, and hold such things as a codec's statistics.
            buffers = [name for name, _ in network.named_buffers()]
            dtype = cfg.export_dtype if name == "export" else "float32"
            weights = saving.cast(lora.merged_weights(network), dtype, spared=buffers)
            tensor_files.write_tensors(folder / "model.safetensors", weights)
