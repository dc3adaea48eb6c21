"""Two pretrained pipelines of diffusers, behind the names that the flow scripts use.

They need the `diffusers` extra. Only the pipeline's transformer is trained.
Shapes: B clips, T tokens of a prompt, D their width.
"""

import importlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import hub
from ..disk import read_json
from ..messages import UserError, require, told_as


class Pipeline(nn.Module):
    """Holds a pipeline's networks as submodules, so that `to` and `parameters` reach them."""

    def __init__(self, pipe: Any) -> None:
        super().__init__()
        self.transformer = pipe.transformer
        others = [part for name, part in pipe.components.items() if name != "transformer"]
        self.frozen = nn.ModuleList(part for part in others if isinstance(part, nn.Module))
        self.frozen.requires_grad_(False)

        # A copy of this model, such as the reference, must not copy the pipeline with all its
        # weights. Python never copies a function, so the pipeline is kept inside one.
        self.pipe = lambda: pipe
        self.helpers: Any = lambda: importlib.import_module(type(pipe).__module__)

    def scheduled(self, sigmas: list[float]) -> list[float]:
        """The times that the pipeline's scheduler makes of these. It adds the last one."""
        scheduler = self.pipe().scheduler
        scheduler.set_timesteps(sigmas=sigmas)
        return scheduler.sigmas.tolist()


class LongCat(Pipeline):
    """LongCat-AudioDiT, for speech. Its time runs from 0 at the noise to 1 at the clip."""

    def __init__(self, pipe: Any, seconds: float) -> None:
        super().__init__(pipe)
        if seconds > pipe.max_wav_duration:
            raise UserError(f"clip_seconds: this model makes {pipe.max_wav_duration:g} at most")
        frames = int(seconds * pipe.sample_rate // pipe.vae_scale_factor)
        self.sample_rate = pipe.sample_rate
        self.latent_shape = (max(frames, 1), pipe.latent_dim)

    def encode_text(self, prompts: list[str]) -> list[Tensor]:
        """Each prompt's embeddings (T, D), with no padding."""
        encoded = {}
        for prompt in dict.fromkeys(prompts):
            text = self.helpers()._normalize_text(prompt)
            embeddings, _ = self.pipe().encode_prompt(text, self.transformer.device)
            encoded[prompt] = embeddings[0]
        return [encoded[prompt] for prompt in prompts]

    def null_condition(self, condition: list[Tensor], unprompted: list[bool]) -> list[Tensor]:
        """It was trained with zeros for "no prompt", as many as the prompt has tokens."""
        rows = zip(condition, unprompted, strict=True)
        return [torch.zeros_like(text) if is_unprompted else text for text, is_unprompted in rows]

    def time_grid(self, steps: int) -> list[float]:
        sigmas = torch.linspace(1, 1 / steps, steps).tolist()
        return [1 - own_time for own_time in self.scheduled(sigmas)]

    def velocity(self, x: Tensor, t: Tensor, condition: list[Tensor]) -> Tensor:
        # Padding leaks into this model's output, so a clip would depend on the rest of its batch.
        # Prompts of one length need no padding, so each length has a pass of its own.
        velocity = torch.zeros_like(x)
        for length in sorted({len(embeddings) for embeddings in condition}):
            rows = [i for i, embeddings in enumerate(condition) if len(embeddings) == length]
            text = torch.stack([condition[i] for i in rows])
            mask = text.new_ones(len(rows), length, dtype=torch.bool)
            no_voice_to_copy = torch.zeros_like(x[rows])
            own = self.transformer(x[rows], text, mask, 1 - t[rows], latent_cond=no_voice_to_copy)
            velocity[rows] = -own.sample.float()  # time runs the other way, so the sign turns
        return velocity

    def decode(self, latents: Tensor) -> Tensor:
        vae = self.pipe().vae
        return vae.decode(latents.transpose(1, 2).to(vae.dtype)).sample


class StableAudio3(Pipeline):
    """Stable Audio 3, for sounds and music. Its time runs as ours does, and "no prompt" is ""."""

    LOG_SNR_RANGE = (-6.2, 2.0)  # the pipeline spaces its times evenly in log(signal / noise)
    MOST_TOKENS = 256  # of a prompt

    def __init__(self, pipe: Any, seconds: float) -> None:
        super().__init__(pipe)
        if pipe.scheduler.config.stochastic_sampling:
            raise UserError(
                "model: this is a distilled Stable Audio 3, which is not sampled by Euler steps. "
                "Use the -base checkpoint"
            )
        self.seconds = seconds
        self.sample_rate = pipe.vae.config.sampling_rate
        frames = math.ceil(seconds * self.sample_rate / pipe.vae.downsampling_ratio)
        self.latent_shape = (pipe.vae.config.latent_dim, frames)

    def encode_text(self, prompts: list[str]) -> tuple[Tensor, Tensor, Tensor]:
        """The text with the duration as one more token, the duration alone, and the text's mask."""
        pipe = self.pipe()
        device = self.transformer.device
        # pipe.encode_prompt does the same, but fails on a GPU for a prompt that fills the length.
        length = min(pipe.tokenizer.model_max_length, self.MOST_TOKENS)
        options = {"padding": "max_length", "max_length": length, "truncation": True}
        tokens = pipe.tokenizer(prompts, return_tensors="pt", **options).to(device)
        mask = tokens.attention_mask
        text = pipe.text_encoder.eval()(tokens.input_ids, attention_mask=mask)[0]
        duration = pipe.encode_duration(self.seconds, device, 1, len(prompts))
        text, mask = pipe.prepare_cross_attention(text, mask, duration)
        return text, duration, mask

    def time_grid(self, steps: int) -> list[float]:
        return self.scheduled(self.helpers().logsnr_sigma_schedule(steps, *self.LOG_SNR_RANGE))

    def velocity(self, x: Tensor, t: Tensor, condition: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        own_time = t * self.pipe().scheduler.config.num_train_timesteps
        return self.transformer(x, own_time, *condition).sample

    def decode(self, latents: Tensor) -> Tensor:
        vae = self.pipe().vae
        waveforms = vae.decode(latents.to(vae.dtype)).sample
        return waveforms[..., : int(self.seconds * self.sample_rate)].clamp(-1, 1)


PATTERNS = ["model_index.json", "*/*.json", "*/*.safetensors", "*/*.model", "*/*.txt"]
WRAPPERS = {"LongCatAudioDiTPipeline": LongCat, "StableAudio3Pipeline": StableAudio3}


def find(name: str) -> Path:
    """A pipeline's folder. From the hub, only its parts' settings and safetensors are fetched."""
    return hub.find(name, also=PATTERNS)


def kind_of(name: str) -> str:
    """The name of the pipeline's class, if it is one that we can train."""
    folder = hub.find(name, also=["model_index.json"])
    index = folder / "model_index.json"
    if not index.is_file():
        raise UserError(f"model: {folder} has no model_index.json, so it is no diffusers pipeline")
    kind = read_json(index).get("_class_name")
    if kind not in tuple(WRAPPERS):
        raise UserError(
            f"model: {folder} holds a {kind}. Only {' and '.join(WRAPPERS)} are built in; "
            "another can be wrapped in a .py file, as docs/examples/my_flow.py shows"
        )
    return str(kind)


def load_pipeline(name: str, seconds: float, dtypes: dict[str, torch.dtype]) -> Pipeline:
    kind = kind_of(name)
    folder = find(name)
    diffusers = require("diffusers", "diffusers", f"model: a {kind}")
    with told_as(f"model: {folder} did not load"):
        pipe = getattr(diffusers, kind).from_pretrained(folder, dtype=dtypes, use_safetensors=True)
    return WRAPPERS[kind](pipe, seconds)
