"""What the modes other than training read and report. Skip this file on a first reading."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from plumbing import outputs, storage
from plumbing.config import RunConfig
from plumbing.messages import UserError, say, show_sample, show_table, warn
from plumbing.ranks import rank

SAMPLES_SHOWN = 8
WRITTEN_BY = {"eval": ["eval.json", "eval_samples.jsonl"], "sample": ["answers.jsonl"]}

latest: dict[str, Any] = {}  # the last report of this process, which plainloop.run returns


def remember(report: dict[str, Any]) -> None:
    latest.clear()
    latest.update(report)


def open_newest(cfg: RunConfig) -> tuple[Mapping[str, Tensor], dict[str, Any]]:
    """(tensors, state) of the newest checkpoint that is whole. Both are empty if there is none."""
    for path in reversed(cfg.checkpoints()):
        if found := storage.open_checkpoint(path):
            return found
        warn(f"{path} is damaged; trying the checkpoint before it")
    if cfg.has_run():
        raise UserError(
            f"{cfg.out_dir} has no whole checkpoint to go on from. To start again, change out_dir"
        )
    return {}, {}


def newest_checkpoint(cfg: RunConfig) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`open_newest`, with every tensor in memory."""
    tensors, state = open_newest(cfg)
    return dict(tensors), state


def load_unfinished(cfg: RunConfig, model: nn.Module) -> None:
    """For a run with no final/: load its last checkpoint if it has one, and say which it is."""
    if cfg.has_run():
        tensors, _ = open_newest(cfg)
        storage.restore(tensors, storage.trainable(model))
    weights = "last checkpoint" if cfg.has_run() else "untrained model"
    warn(f"{cfg.folder} holds no finished run, so this is the {weights}")


def report_eval(
    cfg: RunConfig, metrics: dict[str, float], samples: Sequence[dict[str, Any]] = ()
) -> None:
    """The result of mode=eval. The training run's own files are left alone."""
    remember(metrics)
    show_table({"now": metrics})
    if rank() == 0:
        storage.write_json(outputs.claim(cfg, "eval.json"), metrics)
        storage.write_lines(outputs.claim(cfg, "eval_samples.jsonl"), samples)
        say(f"wrote eval.json and eval_samples.jsonl in {cfg.folder}")


def answers_a_file(cfg: RunConfig) -> bool:
    """mode=sample answers every row of eval_data. Without one, it shows a few samples."""
    return bool(cfg.eval_data) and not cfg.prompt


def report_samples(cfg: RunConfig, samples: Sequence[dict[str, Any]]) -> None:
    """The result of mode=sample."""
    remember({"samples": list(samples)})
    for sample in samples[:SAMPLES_SHOWN]:
        show_sample(sample)
    if answers_a_file(cfg) and rank() == 0:
        storage.write_lines(outputs.claim(cfg, "answers.jsonl"), samples)
        say(f"wrote {len(samples)} answers to {cfg.folder / 'answers.jsonl'}")


def check_free(cfg: RunConfig) -> None:
    """Refuse now what would be refused after all the sampling."""
    if cfg.mode == "eval" or (cfg.mode == "sample" and answers_a_file(cfg)):
        outputs.check_free(cfg, WRITTEN_BY[cfg.mode])
