"""A tiny text-to-speech flow model that says two digits.

A clip lasts 1.024 seconds, and each digit has half of it. The model is never told who is speaking,
so the noise chooses the voice. Shapes: B clips, D hidden width.
"""

import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plainloop.models.audio.sounds import TIME_FEATURES, Block, normalise, time_features
from plainloop.models.audio.speech_codec import COMPONENTS, HOP, PATCH, SAMPLE_RATE, SpeechCodec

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
