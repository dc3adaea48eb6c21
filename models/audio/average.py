"""A moving average of the weights (EMA), as flow and diffusion models are usually saved."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checkpoints, lora

MOST_DECAY = 0.9


class Average:
    """Follows the trainable weights, and is steadier than they are. It never changes them.

    It takes them in once in `every` steps. If that is 0 there is no average, and `model` gives the
    live model.
    """

    def __init__(self, model: Any, every: int) -> None:
        self.every = every
        self.live = checkpoints.trainable(model) if every else {}
        self.mean = {f"ema/{name}": p.detach().clone() for name, p in self.live.items()}
        self.twin = lora.frozen_copy(model, keep_adapter=True) if every else model

    @torch.no_grad()
    def fold(self, step: int, into: Sequence[Tensor]) -> None:
        """mean = decay * mean + (1 - decay) * weights"""
        # The decay is low at first, or the starting weights would linger.
        decay = min((1 + step) / (10 + step), MOST_DECAY)
        for mean, weight in zip(into, self.live.values(), strict=True):
            mean.lerp_(weight, 1 - decay)

    def update(self, step: int) -> None:
        if self.every and step % self.every == 0:
            self.fold(step, list(self.mean.values()))

    def model(self, step: int) -> Any:
        """The model to evaluate and to save."""
        if not self.every:
            return self.twin
        params = [self.twin.get_parameter(name.removeprefix("model/")) for name in self.live]
        for p, mean in zip(params, self.mean.values(), strict=True):
            p.copy_(mean)
        # Between two updates the twin takes in the newest weights too, so that no step is unused.
        if step % self.every != 0:
            self.fold(step, params)
        return self.twin
