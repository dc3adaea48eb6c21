"""A tiny audio codec. A latent is 16 frames of 12 channels, each the level in dB of one tone or band of noise."""

import math

import torch
from torch import Tensor, nn

FRAMES, FRAME_SECONDS = 16, 0.25
SILENCE = -60.0  # dB
SOUNDS = {  # two channels each, as (lowest Hz, highest Hz); a tone has both the same
    "hum": [(120, 120), (240, 240)],
    "wind": [(360, 500), (560, 700)],
    "beep": [(880, 880), (1100, 1100)],
    "chime": [(1400, 1400), (1864, 1864)],
    "whistle": [(2400, 2400), (2880, 2880)],
    "hiss": [(3600, 5000), (5400, 7400)],
}
BANDS = [band for bands in SOUNDS.values() for band in bands]


def band_bins(margin: int = 0) -> Tensor:
    """(channels, bins): which bins of a frame's Fourier transform, up to 8 kHz, belong to each channel."""
    hertz, bands = torch.arange(2001) / FRAME_SECONDS, torch.tensor(BANDS)
    return ((hertz >= bands[:, :1] - margin) & (hertz <= bands[:, 1:] + margin)).float()


class Codec(nn.Module):
    mean: Tensor
    std: Tensor
    carriers: Tensor

    def __init__(self, sample_rate: int) -> None:
        super().__init__()
        # The flow mixes latents with unit noise, so each channel is standardised. The warm start sets these.
        self.register_buffer("mean", torch.zeros(len(BANDS)))
        self.register_buffer("std", torch.ones(len(BANDS)))
        # One frame of each channel's sound, at unit power. It holds whole cycles, so frames join without a click.
        bins, self.fade = band_bins(), sample_rate // 100
        phases = 2 * math.pi * torch.rand(bins.shape, generator=torch.Generator().manual_seed(0))
        carriers = torch.fft.irfft(torch.polar(bins, phases), n=int(sample_rate * FRAME_SECONDS))
        self.register_buffer(
            "carriers", carriers / carriers.std(dim=1, keepdim=True), persistent=False
        )

    def standardise(self, levels: Tensor) -> Tensor:
        return (levels - self.mean) / self.std

    def decode(self, latents: Tensor) -> Tensor:
        """Standardised latents (B, frames, channels) -> waveforms (B, samples)."""
        gains = 10 ** ((latents.float() * self.std + self.mean).clamp(max=0) / 20)
        frames = gains @ self.carriers  # (B, frames, samples in a frame)
        before = torch.cat([gains[:, :1], gains[:, :-1]], dim=1) @ self.carriers[:, : self.fade]
        ramp = torch.linspace(
            0, 1, self.fade, device=gains.device
        )  # glide from the last frame's levels, over 10 ms
        frames[..., : self.fade] = before.lerp(frames[..., : self.fade], ramp)
        return frames.flatten(1).clamp_(-1, 1)
