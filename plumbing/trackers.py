"""Weights & Biases and TensorBoard, which get a copy of each line of metrics.jsonl."""

import dataclasses
from typing import Any

from plainloop.common import Record
from plainloop.models.messages import require
from plainloop.plumbing.keys import RunConfig


class Trackers:
    """Those that the config asks for. Only the first rank makes this."""

    def __init__(self, cfg: RunConfig, wandb_id: str, steps_done: int) -> None:
        self.wandb: Any = None
        self.tensorboard: Any = None
        if cfg.wandb_project:
            self.wandb = require("wandb", "wandb").init(
                project=cfg.wandb_project,
                name=cfg.folder.name,
                id=wandb_id,
                resume="allow",
                dir=cfg.folder,
                config=dataclasses.asdict(cfg),
            )
            # W&B's own counter never goes back, so it would drop the steps that are done again.
            self.wandb.define_metric("*", step_metric="step")
        if cfg.tensorboard:
            writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
            first_redone = steps_done + 1 if steps_done else 0
            self.tensorboard = writer(cfg.folder / "tensorboard", purge_step=first_redone)

    def log(self, step: int, split: str, metrics: Record) -> None:
        named = {f"{split}/{key}": value for key, value in metrics.items() if value is not None}
        if self.wandb:
            self.wandb.log(named | {"step": step})
        if self.tensorboard:
            for name, value in named.items():
                self.tensorboard.add_scalar(name, value, step)

    def close(self, has_failed: bool) -> None:
        if self.wandb:
            self.wandb.finish(exit_code=int(has_failed))
        if self.tensorboard:
            self.tensorboard.close()
