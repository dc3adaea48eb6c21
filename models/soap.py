"""SOAP (Vyas et al. 2024, arXiv 2409.11321) in one file that needs only torch.

Adam scales each entry of a weight matrix by its own running variance, so it is blind to correlations between entries.
SOAP first rotates the gradient G into the eigenvectors of running averages of G G^T and G^T G, where the entries are
far less correlated, takes Adam's step there, and rotates the step back.

    optimizer = SOAP(param_groups(model), lr=3e-3)
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The trainable parameters. Embeddings get plain Adam: most of their rows have no gradient in a step."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    params = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in params if id(p) not in tables]},
        {"params": [p for p in params if id(p) in tables], "max_side": 0},
    ]


def rotate(x: Tensor, state: dict[str, Tensor], back: bool = False) -> Tensor:
    """Q0^T x Q1, or the inverse. A side that has no basis is left as it is."""
    if "basis0" in state:
        x = (state["basis0"] if back else state["basis0"].T) @ x
    if "basis1" in state:
        x = x @ (state["basis1"].T if back else state["basis1"])
    return x


class SOAP(torch.optim.Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        refresh_every: int = 10,
        max_side: int = 4096,  # a longer side, such as a vocabulary, is not rotated: its basis would be too large
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"refresh_every": refresh_every, "max_side": max_side})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, p.grad, self.state[p], group)

    def update(
        self, p: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]
    ) -> None:
        beta1, beta2 = group["betas"]
        if not state:  # the first gradient only seeds the bases
            state.update(
                step=torch.tensor(0.0), mean=torch.zeros_like(p), variance=torch.zeros_like(p)
            )
        else:
            state["step"] += 1
            state["mean"].lerp_(
                grad, 1 - beta1
            )  # kept unrotated, so a new basis does not disturb it
            state["variance"].lerp_(rotate(grad, state).square(), 1 - beta2)
            direction = rotate(state["mean"], state) / (state["variance"].sqrt() + group["eps"])
            n = int(state["step"])
            p.sub_(
                rotate(direction, state, back=True),
                alpha=group["lr"] * (1 - beta2**n) ** 0.5 / (1 - beta1**n),
            )
            p.mul_(1 - group["lr"] * group["weight_decay"])

        for side in (0, 1) if p.dim() == 2 else ():
            if p.size(side) > group["max_side"]:
                continue
            outer = grad.T @ grad if side else grad @ grad.T
            gram = state.setdefault(f"gram{side}", torch.zeros_like(outer)).lerp_(outer, 1 - beta2)
            if f"basis{side}" not in state:
                vectors = torch.linalg.eigh(
                    gram.cpu().double()
                ).eigenvectors  # float32 can fail to converge
                state[f"basis{side}"] = vectors.flip(1).to(gram).contiguous()
            elif int(state["step"]) % group["refresh_every"] == 0:
                # One round of power iteration is enough to follow a basis that moves slowly. The vectors are sorted
                # by eigenvalue first, and their variances move with them.
                pushed = gram @ state[f"basis{side}"]
                order = (state[f"basis{side}"] * pushed).sum(dim=0).argsort(descending=True)
                state["variance"] = state["variance"].index_select(side, order)
                state[f"basis{side}"] = (
                    torch.linalg.qr(pushed[:, order].cpu()).Q.to(gram).contiguous()
                )
