"""The tiny flow model of the six-sound demo. Words and audio frames share one transformer.

The scripts ask only five things of a model: latent_shape, sample_rate, encode_text, velocity and
decode. `TinyFlow`, at the end, shows them; the rest of this file can be skipped.

Shapes: B clips, W words, D hidden width.
"""

import functools
import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# --------------------------------------------------------------------------------------------------
# The codec. A latent has 16 frames of 12 channels. Each number is the level, in dB, of one tone or
# one band of noise for a quarter of a second. So decoding is what a mixing desk does: play all 12,
# each at its level.

FRAMES = 16
FRAME_SECONDS = 0.25
SILENCE = -60.0  # dB
TOP_HERTZ = 8000

# Each sound has two channels, given as (lowest Hz, highest Hz). For a tone the two are the same.
SOUNDS = {
    "hum": [(120, 120), (240, 240)],
    "wind": [(360, 500), (560, 700)],
    "beep": [(880, 880), (1100, 1100)],
    "chime": [(1400, 1400), (1864, 1864)],
    "whistle": [(2400, 2400), (2880, 2880)],
    "hiss": [(3600, 5000), (5400, 7400)],
}
BANDS = [band for bands in SOUNDS.values() for band in bands]


def band_bins(margin: int = 0) -> Tensor:
    """Which bins of a frame's Fourier transform belong to each channel: (channels, bins)."""
    bins = int(TOP_HERTZ * FRAME_SECONDS) + 1
    hertz = torch.arange(bins) / FRAME_SECONDS
    lowest, highest = torch.tensor(BANDS).chunk(2, dim=1)  # (channels, 1) each
    inside = (hertz >= lowest - margin) & (hertz <= highest + margin)
    return inside.float()


def make_carriers(sample_rate: int) -> Tensor:
    """One frame of each channel's sound, at unit power: (channels, samples in a frame).

    A frame holds whole cycles of every frequency in it, so frames join without a click.
    """
    bins = band_bins()
    always_the_same = torch.Generator().manual_seed(0)
    phases = 2 * math.pi * torch.rand(bins.shape, generator=always_the_same)
    carriers = torch.fft.irfft(torch.polar(bins, phases), n=int(sample_rate * FRAME_SECONDS))
    return carriers / carriers.std(dim=1, keepdim=True)


class Codec(nn.Module):
    mean: Tensor
    std: Tensor
    carriers: Tensor

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        self.fade = sample_rate // 100  # samples in 10 ms
        self.register_buffer("mean", torch.zeros(len(BANDS)))
        self.register_buffer("std", torch.ones(len(BANDS)))
        self.register_buffer("carriers", make_carriers(sample_rate), persistent=False)

    def calibrate(self, levels: Tensor) -> None:
        """Measure the training clips. A flow mixes latents with unit noise, so they must match."""
        self.mean = levels.mean(dim=(0, 1))
        self.std = levels.std(dim=(0, 1)).clamp(min=1)

    def standardise(self, levels: Tensor) -> Tensor:
        """Levels in dB (B, frames, channels) -> latents of the same shape."""
        return (levels - self.mean) / self.std

    def decode(self, latents: Tensor) -> Tensor:
        """Latents (B, frames, channels) -> waveforms (B, samples)."""
        levels = (latents.float() * self.std + self.mean).clamp(max=0)
        gains = 10 ** (levels / 20)
        frames = gains @ self.carriers  # (B, frames, samples in a frame)

        # A sudden change of level clicks, so each frame glides in from the levels of the last.
        last_gains = torch.cat([gains[:, :1], gains[:, :-1]], dim=1)
        at_last_gains = last_gains @ self.carriers[:, : self.fade]
        ramp = torch.linspace(0, 1, self.fade, device=gains.device)
        frames[..., : self.fade] = at_last_gains.lerp(frames[..., : self.fade], ramp)
        return frames.flatten(1).clamp_(-1, 1)


# --------------------------------------------------------------------------------------------------
# The model

WORDS = ["<start>", *SOUNDS, "then", "and"]
FILLERS = ("a", "an", "the", "from", "to")  # ignored without a warning
SPAN = r"from (\d+(?:\.\d+)?) ?s? to (\d+(?:\.\d+)?) ?s?"  # as in "from 0.50s to 1.25s"
PADDING = -1  # the word id that fills up a short prompt
WORD_POSITIONS = 8  # later words share the last position
HEADS = 3
TIME_FEATURES = 16


@functools.lru_cache(maxsize=4096)
def parse(prompt: str) -> tuple[list[tuple[str, float, float]], list[str]]:
    """The words that the model knows, as (word, start, end), and those that it does not.

    A span of time belongs to the sound named before it. A word with no span has start = end = 0.
    """
    known: list[tuple[str, float, float]] = []
    unknown = []
    for match in re.finditer(SPAN + r"|\w+", prompt.lower()):
        is_span = match[1] is not None
        if is_span and known and known[-1][0] in SOUNDS:
            sound, _, last_end = known[-1]
            if last_end == 0:  # the sound's first span takes the place of the bare word
                known.pop()
            known.append((sound, float(match[1]), float(match[2])))
            if float(match[2]) > FRAMES * FRAME_SECONDS:
                unknown.append(f"{match[2]}s (past the clip's end)")
        elif match[0] in WORDS:
            known.append((match[0], 0.0, 0.0))
        elif match[0] not in FILLERS:
            unknown.append(match[0])
    return known, unknown


def coverage(starts: Tensor, ends: Tensor) -> Tensor:
    """How much of each frame lies between two times in seconds: (...) -> (..., frames)."""
    frames = torch.arange(FRAMES, device=starts.device)
    before_end = (ends[..., None] / FRAME_SECONDS - frames).clamp(0, 1)
    before_start = (starts[..., None] / FRAME_SECONDS - frames).clamp(0, 1)
    return before_end - before_start


def time_features(t: Tensor) -> Tensor:
    """Sines and cosines of t at several speeds, which a linear layer can use: (B,) -> (B, 16)."""
    angles = t[:, None] * 1.6 ** torch.arange(TIME_FEATURES // 2, device=t.device)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def normalise(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


class Block(nn.Module):
    """Attention, then an MLP. The time sets the scale and shift of the norm before each (adaLN)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 4 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, time: Tensor, visible: Tensor | None) -> Tensor:
        """x is (B, length, D), time is (B, D), and `visible` masks padding, if there is any."""
        scale1, shift1, scale2, shift2 = self.modulation(time)[:, None].chunk(4, dim=-1)

        y = torch.addcmul(shift1, normalise(x), 1 + scale1)  # shift + norm(x) * (1 + scale)
        qkv = self.qkv(y).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # (B, heads, length, D / heads) each
        attended = F.scaled_dot_product_attention(q, k, v, visible)
        x = x + self.out(attended.transpose(1, 2).flatten(2))

        y = torch.addcmul(shift2, normalise(x), 1 + scale2)
        return x + self.down(F.silu(self.up(y)))


class TinyFlow(nn.Module):
    latent_shape = (FRAMES, len(BANDS))

    def __init__(self, sample_rate: int = 16000, width: int = 48) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.codec = Codec(sample_rate)
        self.words = nn.Embedding(len(WORDS), width)
        self.word_positions = nn.Embedding(WORD_POSITIONS, width)
        self.span_in = nn.Linear(FRAMES, width)
        self.audio_in = nn.Linear(len(BANDS), width)
        self.frame_positions = nn.Embedding(FRAMES, width)
        self.time_in = nn.Linear(TIME_FEATURES, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.audio_out = nn.Linear(width, len(BANDS))
        self.skip = nn.Linear(width, len(BANDS))

    def unknown_words(self, prompt: str) -> list[str]:
        return parse(prompt)[1]

    def encode_text(self, prompts: list[str]) -> tuple[Tensor, Tensor]:
        """Word ids (B, W), and the frames that each word covers (B, W, frames)."""
        rows = []
        for prompt in prompts:
            words = [("<start>", 0.0, 0.0), *parse(prompt)[0]]
            rows.append([(WORDS.index(word), start, end) for word, start, end in words])
        longest = max(len(row) for row in rows)
        padded = [row + [(PADDING, 0.0, 0.0)] * (longest - len(row)) for row in rows]
        ids, starts, ends = torch.tensor(padded, device=self.codec.std.device).unbind(dim=-1)
        return ids.long(), coverage(starts, ends)

    def velocity(self, x: Tensor, t: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        """The prediction of noise - clip, from points x (B, frames, channels) at times t (B,)."""
        ids, spans = condition
        positions = torch.arange(ids.size(1), device=x.device).clamp(max=WORD_POSITIONS - 1)
        text = self.words(ids.clamp(min=0)) + self.word_positions(positions) + self.span_in(spans)
        time = F.silu(self.time_in(time_features(t)))
        frames = self.audio_in(x) + self.frame_positions.weight

        hidden = torch.cat([text, frames], dim=1)  # (B, W + frames, D)
        visible = F.pad(ids != PADDING, (0, FRAMES), value=True)[:, None, None]
        for block in self.blocks:
            hidden = block(hidden, time, visible)

        # Much of the velocity is x itself times a function of t, so that has a short cut.
        return self.audio_out(normalise(hidden[:, -FRAMES:])) + self.skip(time)[:, None] * x

    def decode(self, latents: Tensor) -> Tensor:
        return self.codec.decode(latents)
