"""What a flow script asks of its model while it samples: noise, a velocity, and times.

A flow model turns noise (at time t = 1) into a latent (at t = 0). Given a point x on the way and
its time, it predicts the velocity dx/dt, which points towards the noise. So here x is any point on
the way, and not only the finished latent as in flow_dpo.py.

Shapes: B clips, ... the model's latent shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Velocity = Callable[[Tensor, float], Tensor]  # (x, t) -> dx/dt, shaped like x


def draw_noise(model: Any, generators: Sequence[np.random.Generator]) -> Tensor:
    """One latent of standard normal noise from each generator: (B, *latent_shape)."""
    shape = tuple(model.latent_shape)
    noise = np.stack([generator.standard_normal(shape, np.float32) for generator in generators])
    return torch.from_numpy(noise).to(next(model.parameters()).device)


@torch.no_grad()
def encode_prompts(model: Any, prompts: list[str], unprompted: list[bool]) -> Any:
    """The prompts in the model's own form, its "condition". Some rows are to have no prompt."""
    if hasattr(model, "null_condition"):  # this model has its own way to say "no prompt"
        return model.null_condition(model.encode_text(prompts), unprompted)
    rows = zip(prompts, unprompted, strict=True)
    return model.encode_text(["" if is_unprompted else prompt for prompt, is_unprompted in rows])


def predict_velocity(model: Any, x: Tensor, t: Tensor, condition: Any) -> Tensor:
    """The velocity at points x (B, ...) and times t (B,), for prompts encoded as `condition`.

    It may multiply in bfloat16. The result is float32, as a loss subtracts nearly equal numbers.
    """
    is_bfloat16 = model.compute_dtype == torch.bfloat16
    with torch.autocast(x.device.type, torch.bfloat16, enabled=is_bfloat16):
        return model.velocity(x, t, condition).float()


def guided_velocity(model: Any, prompts: list[str], guidance: float) -> Velocity:
    """The velocity to follow for these prompts, with classifier-free guidance:

        v = unprompted + guidance * (prompted - unprompted)

    At 1 this is the model's own velocity. Above 1 it exaggerates the difference a prompt makes.
    """

    def predict(x: Tensor, t: float, condition: Any) -> Tensor:
        return predict_velocity(model, x, x.new_full((len(x),), t), condition)

    B = len(prompts)
    if guidance == 1:
        return functools.partial(predict, condition=encode_prompts(model, prompts, [False] * B))

    # One pass over a doubled batch gives both velocities.
    condition = encode_prompts(model, prompts + prompts, [False] * B + [True] * B)

    def velocity(x: Tensor, t: float) -> Tensor:
        prompted, unprompted = predict(torch.cat([x, x]), t, condition).chunk(2)
        return unprompted + guidance * (prompted - unprompted)

    return velocity


def time_grid(model: Any, steps: int) -> list[float]:
    """The steps + 1 times to stop at, from 1 down to 0: evenly spaced, or the model's own."""
    if hasattr(model, "time_grid"):
        return [float(t) for t in model.time_grid(steps)]
    return [1 - i / steps for i in range(steps + 1)]
