"""The codec of the six-sound demo: from a latent to a waveform.

A latent has 16 frames of 12 channels. Each number is the level, in dB, of one tone or one band of
noise for a quarter of a second. So decoding is what a mixing desk does: play all 12, each at its
level. Shapes: B clips.
"""

import math

import torch
from torch import Tensor, nn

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
