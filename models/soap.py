"""SOAP (Vyas et al. 2024, arXiv 2409.11321) in one file that needs only torch.

Adam scales each entry of a weight matrix by its own running variance, so it is blind to
correlations between entries. SOAP first rotates the gradient G into a basis where the entries are
far less correlated, takes Adam's step there, and rotates the step back:

    Q0, Q1 = the eigenvectors of running averages of G G^T and of G^T G
    step   = Q0 adam(Q0^T G Q1) Q1^T

Use it as any optimizer:

    optimizer = SOAP(param_groups(model), lr=3e-3)

Below, "side 0" is a matrix's rows, with the basis Q0, and "side 1" its columns, with Q1.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Tensor]  # what the optimizer remembers about one parameter


def param_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The trainable parameters. Embeddings get plain Adam: most rows have no gradient in a step."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    params = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in params if id(p) not in tables]},
        {"params": [p for p in params if id(p) in tables], "max_side": 0},
    ]


class SOAP(torch.optim.Optimizer):
    """`refresh_every` is the number of steps between updates of the bases.

    A side longer than `max_side`, such as a vocabulary, is not rotated: its basis would be huge.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        refresh_every: int = 10,
        max_side: int = 4096,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "refresh_every": refresh_every,
            "max_side": max_side,
        }
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, p.grad, self.state[p], group)

    def update(self, p: Tensor, grad: Tensor, state: State, group: dict[str, Any]) -> None:
        if state:
            rotated_adam_step(p, grad, state, group)
        else:  # the first gradient moves nothing: it only gives the first bases
            state["step"] = torch.tensor(0.0)
            state["mean"] = torch.zeros_like(p)
            state["variance"] = torch.zeros_like(p)

        if p.dim() == 2:  # anything else never gets a basis, and so gets plain Adam
            for side in (0, 1):
                if p.size(side) <= group["max_side"]:
                    track_basis(grad, side, state, group)


def rotated_adam_step(p: Tensor, grad: Tensor, state: State, group: dict[str, Any]) -> None:
    """AdamW, but with the division by the standard deviation done in the rotated basis."""
    beta1, beta2 = group["betas"]
    state["step"] += 1

    # Running averages. The mean is kept unrotated, so that a new basis does not disturb it.
    state["mean"].lerp_(grad, 1 - beta1)
    state["variance"].lerp_(rotate(grad, state).square(), 1 - beta2)
    direction = rotate(state["mean"], state) / (state["variance"].sqrt() + group["eps"])

    # Both averages began at zero, so they are too small at first. The step size corrects for that.
    n = int(state["step"])
    step_size = group["lr"] * (1 - beta2**n) ** 0.5 / (1 - beta1**n)
    p.sub_(rotate(direction, state, back=True), alpha=step_size)
    p.mul_(1 - group["lr"] * group["weight_decay"])


def rotate(x: Tensor, state: State, back: bool = False) -> Tensor:
    """Q0^T x Q1, or with `back` its inverse, Q0 x Q1^T. A side with no basis is left as it is."""
    if "basis0" in state:
        q0 = state["basis0"]
        x = q0 @ x if back else q0.T @ x
    if "basis1" in state:
        q1 = state["basis1"]
        x = x @ q1.T if back else x @ q1
    return x


def track_basis(grad: Tensor, side: int, state: State, group: dict[str, Any]) -> None:
    """Update one side's running average of G G^T or G^T G, and now and then its eigenvectors."""
    gram_key, basis_key = f"gram{side}", f"basis{side}"
    _, beta2 = group["betas"]
    outer = grad @ grad.T if side == 0 else grad.T @ grad
    if gram_key not in state:
        state[gram_key] = torch.zeros_like(outer)
    gram = state[gram_key].lerp_(outer, 1 - beta2)

    if basis_key not in state:
        # In float32 this can fail to converge. eigh puts the largest eigenvalue last, hence flip.
        vectors = torch.linalg.eigh(gram.cpu().double()).eigenvectors
        state[basis_key] = vectors.flip(1).to(gram).contiguous()
    elif int(state["step"]) % group["refresh_every"] == 0:
        # The basis moves slowly, so one round of power iteration is enough to follow it: multiply
        # the vectors by the matrix, then make them orthonormal again with a QR decomposition.
        basis = state[basis_key]
        pushed = gram @ basis

        # QR favours the first vectors, so sort them by eigenvalue. Their variances move with them.
        eigenvalues = (basis * pushed).sum(dim=0)
        order = eigenvalues.argsort(descending=True)
        state["variance"] = state["variance"].index_select(side, order)
        orthonormal = torch.linalg.qr(pushed[:, order].cpu()).Q
        state[basis_key] = orthonormal.to(gram).contiguous()
