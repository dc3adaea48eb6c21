"""A tiny text-conditioned flow transformer. Words and audio frames attend to each other in one sequence.

It also shows what flow_dpo.py asks of any model: latent_shape, sample_rate, encode_text, velocity and decode.
Shapes: B clips, W words, D hidden width.
"""

import functools
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.codec import BANDS, FRAME_SECONDS, FRAMES, SOUNDS, Codec

WORDS = ["<start>", *SOUNDS, "then", "and"]
FILLERS = ("a", "an", "the", "from", "to")
SPAN = r"from (\d+(?:\.\d+)?) ?s? to (\d+(?:\.\d+)?) ?s?"


@functools.lru_cache(maxsize=4096)
def parse(prompt: str) -> tuple[list[tuple[str, float, float]], list[str]]:
    """((word, start, end) for what the model knows, the rest). A time span belongs to the sound named before it."""
    known: list[tuple[str, float, float]] = []
    unknown = []
    for match in re.finditer(SPAN + r"|\w+", prompt.lower()):
        if match[1] and known and known[-1][0] in SOUNDS:
            word, _, timed = known[-1]
            known[len(known) - (not timed) :] = [(word, float(match[1]), float(match[2]))]
            unknown += [f"{match[2]}s (past the clip's end)"] * (
                float(match[2]) > FRAMES * FRAME_SECONDS
            )
        elif match[0] in WORDS:
            known.append((match[0], 0.0, 0.0))
        elif match[0] not in FILLERS:
            unknown.append(match[0])
    return known, unknown


def coverage(starts: Tensor, ends: Tensor) -> Tensor:
    """How much of each frame lies between two times in seconds: (...) -> (..., frames)."""
    edges = torch.arange(FRAMES, device=starts.device)
    return (ends[..., None] / FRAME_SECONDS - edges).clamp(0, 1) - (
        starts[..., None] / FRAME_SECONDS - edges
    ).clamp(0, 1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(
            width, 4 * width
        )  # adaLN: the time sets the scale and shift of both norms
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor, time: Tensor, visible: Tensor) -> Tensor:
        scale1, shift1, scale2, shift2 = self.modulation(time)[:, None].chunk(4, dim=-1)
        y = torch.addcmul(shift1, F.layer_norm(x, x.shape[-1:]), 1 + scale1)
        q, k, v = (
            self.qkv(y).unflatten(-1, (3, 3, -1)).permute(2, 0, 3, 1, 4)
        )  # (B, 3 heads, W + frames, D / 3) each
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)
        )
        return x + self.down(
            F.silu(self.up(torch.addcmul(shift2, F.layer_norm(x, x.shape[-1:]), 1 + scale2)))
        )


class TinyFlow(nn.Module):
    latent_shape = (FRAMES, len(BANDS))

    def __init__(self, sample_rate: int = 16000, width: int = 48) -> None:
        super().__init__()
        self.sample_rate, self.codec = sample_rate, Codec(sample_rate)
        self.words, self.word_positions = nn.Embedding(len(WORDS), width), nn.Embedding(8, width)
        self.span_in, self.audio_in = nn.Linear(FRAMES, width), nn.Linear(len(BANDS), width)
        self.frame_positions = nn.Embedding(FRAMES, width)
        self.time_in = nn.Linear(16, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.audio_out = nn.Linear(width, len(BANDS))
        self.skip = nn.Linear(
            width, len(BANDS)
        )  # much of the velocity is x itself, times a function of t

    def unknown_words(self, prompt: str) -> list[str]:
        return parse(prompt)[1]

    def encode_text(self, prompts: list[str]) -> tuple[Tensor, Tensor]:
        """Word ids (B, W), with -1 for padding, and the frames that each word covers (B, W, frames)."""
        parsed = [
            [(0, 0.0, 0.0)] + [(WORDS.index(word), *span) for word, *span in parse(p)[0]]
            for p in prompts
        ]
        longest = max(map(len, parsed))
        table = torch.tensor(
            [row + [(-1, 0.0, 0.0)] * (longest - len(row)) for row in parsed],
            device=self.codec.std.device,
        )
        return table[..., 0].long(), coverage(table[..., 1], table[..., 2])

    def velocity(self, x: Tensor, t: Tensor, condition: tuple[Tensor, Tensor]) -> Tensor:
        ids, spans = condition
        positions = torch.arange(ids.size(1), device=x.device).clamp(max=7)
        text = self.words(ids.clamp(min=0)) + self.word_positions(positions) + self.span_in(spans)
        angles = t[:, None] * 1.6 ** torch.arange(8, device=x.device)
        time = F.silu(self.time_in(torch.cat([angles.sin(), angles.cos()], dim=1)))
        h = torch.cat(
            [text, self.audio_in(x) + self.frame_positions.weight], dim=1
        )  # (B, W + frames, D)
        visible = F.pad(ids >= 0, (0, FRAMES), value=True)[:, None, None]
        for block in self.blocks:
            h = block(h, time, visible)
        return (
            self.audio_out(F.layer_norm(h[:, -FRAMES:], h.shape[-1:]))
            + self.skip(time)[:, None] * x
        )

    def decode(self, latents: Tensor) -> Tensor:
        return self.codec.decode(latents)
