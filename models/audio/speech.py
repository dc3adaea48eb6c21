"""A tiny text-to-speech flow model that says two digits.

A clip lasts 1.024 seconds, and each digit has half of it. The model is never told who is speaking,
so the noise chooses the voice. Shapes: B clips, D hidden width.
"""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .sounds import TIME_FEATURES, Block, normalise, time_features

# --------------------------------------------------------------------------------------------------
# The codec. It has no network:
#
#     waveform -> log-mel frames -> patches of 4 frames -> their 24 main components -> latent
#
# Decoding runs back along that line. A spectrogram has lost its phases, so the last stage guesses
# them (Griffin-Lim).

SAMPLE_RATE = 16000
WINDOW = 512  # samples in one Fourier transform
HOP = 256  # samples between two frames
MELS = 40
LOWEST_HERTZ = 60
HIGHEST_HERTZ = 4000  # the recordings were made at 8 kHz, so there is nothing above this
PATCH = 4  # frames
COMPONENTS = 24
LOUDEST = 3.5  # a log-amplitude that no recording reaches
PHASE_ROUNDS = 8


def mel_filters() -> Tensor:
    """Overlapping triangles, evenly spaced in pitch as the ear hears it: (mels, bins)."""
    lowest, highest = (2595 * math.log10(1 + hz / 700) for hz in (LOWEST_HERTZ, HIGHEST_HERTZ))
    corners = 700 * (10 ** (torch.linspace(lowest, highest, MELS + 2) / 2595) - 1)
    left, peak, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
    hertz = torch.arange(WINDOW // 2 + 1) * SAMPLE_RATE / WINDOW
    rising = (hertz - left) / (peak - left)
    falling = (right - hertz) / (right - peak)
    return torch.minimum(rising, falling).clamp(min=0)


def spectrogram(waveforms: Tensor, hop: int) -> Tensor:
    """(B, samples) -> complex (B, bins, frames)."""
    window = torch.hann_window(WINDOW, device=waveforms.device)
    return torch.stft(waveforms, WINDOW, hop, window=window, return_complex=True)


def log_mels(waveforms: Tensor) -> Tensor:
    """The log-amplitude in each mel band: (B, samples) -> (B, samples / HOP, mels)."""
    filters = mel_filters()
    power = spectrogram(waveforms, HOP)[..., :-1].abs().square()
    band_power = (filters / filters.sum(dim=1, keepdim=True)) @ power
    return 0.5 * (band_power + 1e-4).log().transpose(1, 2)


def griffin_lim(magnitudes: Tensor, hop: int) -> Tensor:
    """Waveforms whose spectrograms are close to `magnitudes` (B, bins, frames).

    Make a waveform with guessed phases, and take its own phases as the next guess. The first guess
    is always the same, so a latent always gives the same clip.
    """
    window = torch.hann_window(WINDOW, device=magnitudes.device)
    always_the_same = torch.Generator().manual_seed(0)
    angles = 2 * math.pi * torch.rand(magnitudes.shape[1:], generator=always_the_same)
    phases = torch.polar(torch.ones_like(angles), angles).to(magnitudes.device)
    previous = torch.zeros_like(phases)
    for _ in range(PHASE_ROUNDS):
        waveforms = torch.istft(magnitudes * phases, WINDOW, hop, window=window)
        current = spectrogram(waveforms, hop)
        phases = torch.sgn(current - 0.5 * previous)  # momentum: it settles in fewer rounds
        previous = current
    return torch.istft(magnitudes * phases, WINDOW, hop, window=window)


class SpeechCodec(nn.Module):
    mean: Tensor
    basis: Tensor
    scale: Tensor
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(PATCH * MELS))
        self.register_buffer("basis", torch.zeros(PATCH * MELS, COMPONENTS))
        self.register_buffer("scale", torch.ones(COMPONENTS))
        self.register_buffer("filters", mel_filters(), persistent=False)

    def calibrate(self, mels: Tensor) -> None:
        """Find the principal components of the training clips' patches."""
        patches = mels.reshape(-1, PATCH * MELS)
        variances, directions = torch.linalg.eigh(patches.T.cov())  # the smallest comes first
        std = variances[-COMPONENTS:].flip(0).clamp(min=1e-6).sqrt()
        self.mean = patches.mean(dim=0)
        self.basis = directions[:, -COMPONENTS:].flip(1)
        # Dividing by the std would make faint detail count as much as loudness in the flow's loss.
        # With no division, it would not count at all. This is half way between the two.
        self.scale = (std * std.mean()).sqrt()

    def standardise(self, mels: Tensor) -> Tensor:
        """Log-mels (B, frames, mels) -> latents (B, frames / 4, components)."""
        patches = mels.reshape(len(mels), -1, PATCH * MELS)
        return (patches - self.mean) @ self.basis / self.scale

    def decode(self, latents: Tensor) -> Tensor:
        """Latents (B, patches, components) -> waveforms (B, samples)."""
        patches = (latents.float() * self.scale) @ self.basis.T + self.mean
        mels = patches.view(len(latents), -1, MELS).transpose(1, 2)  # (B, mels, frames)

        # Griffin-Lim needs frames that overlap more, so put a new one between each two.
        mels = F.pad(mels, (0, 1), mode="replicate")
        mels = F.interpolate(mels, 2 * mels.size(2) - 1, mode="linear", align_corners=True)
        magnitudes = self.filters.T @ mels.clamp(max=LOUDEST).exp()
        return griffin_lim(magnitudes, HOP // 2).clamp(-1, 1)


# --------------------------------------------------------------------------------------------------
# The model

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
NO_DIGIT = len(DIGITS)  # stands for both digits when there is no prompt
WORD_PATCHES = 8
WORD_SAMPLES = WORD_PATCHES * PATCH * HOP  # 0.512 seconds


def parse_digits(prompt: str) -> list[int]:
    """The two digits of a prompt: "seven two", "Seven, two." and "7 2" all give [7, 2]."""
    words = re.findall(r"[0-9]|\w+", prompt.lower())
    words = [DIGITS[int(word)] if word in tuple("0123456789") else word for word in words]
    if len(words) != 2 or any(word not in DIGITS for word in words):
        raise ValueError(f'the speech demo says two digits, as in "seven two", not {prompt!r}')
    return [DIGITS.index(word) for word in words]


class TinySpeech(nn.Module):
    latent_shape = (2 * WORD_PATCHES, COMPONENTS)
    sample_rate = SAMPLE_RATE

    def __init__(self, width: int = 60) -> None:
        super().__init__()
        self.codec = SpeechCodec()
        # A vector for each patch of each digit: what its start sounds like, its middle, and so on.
        self.words = nn.Embedding((len(DIGITS) + 1) * WORD_PATCHES, width)
        self.positions = nn.Embedding(2 * WORD_PATCHES, width)
        self.audio_in = nn.Linear(COMPONENTS, width)
        self.time_in = nn.Linear(TIME_FEATURES, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.audio_out = nn.Linear(width, COMPONENTS)
        self.skip = nn.Linear(width, COMPONENTS)
        nn.init.normal_(self.words.weight, std=0.5)
        nn.init.normal_(self.positions.weight, std=0.5)

    def unknown_words(self, prompt: str) -> list[str]:
        parse_digits(prompt)  # it refuses all but two digits
        return []

    def encode_text(self, prompts: list[str]) -> tuple[Tensor, Tensor]:
        """The first digit (B,) and the second (B,)."""
        pairs = [parse_digits(prompt) if prompt else [NO_DIGIT, NO_DIGIT] for prompt in prompts]
        first, second = torch.tensor(pairs, device=self.codec.mean.device).T
        return first, second

    def velocity(self, x: Tensor, t: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        """The prediction of noise - clip, from points x (B, patches, components) at times t."""
        digits = torch.stack(condition, dim=1)[..., None]  # (B, 2, 1)
        ids = digits * WORD_PATCHES + torch.arange(WORD_PATCHES, device=x.device)
        text = self.words(ids.flatten(1))  # (B, patches, D)
        time = F.silu(self.time_in(time_features(t)))

        hidden = self.audio_in(x) + text + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden, time, None)
        return self.audio_out(normalise(hidden)) + self.skip(time)[:, None] * x

    def decode(self, latents: Tensor) -> Tensor:
        return self.codec.decode(latents)
