"""What each mode refuses: keys that it would ignore, and a run folder that lacks what it reads."""

from typing import Any

from plainloop.models.disk import read_json
from plainloop.models.messages import UserError, require, say
from plainloop.plumbing import results
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.settings import marked

SPLITTING_KEYS = "data eval_data eval_size eval_every prompt_template ignore_columns".split()
INSTEAD = {
    "model": "For a different model, name a new out_dir. weights=base reads the run's start",
    "data": "To score other rows, set eval_data",
    "temperature": "Held-out replies are sampled at eval_temperature",
}


def refuse_ignored(trained: RunConfig, cfg: RunConfig, overrides: dict[str, Any]) -> None:
    """A command may repeat the keys that the run was trained with, but not change one in vain."""
    read = marked(trained, "path") | {"mode", "out_dir", "device", "export_dtype"}
    if trained.mode != "export":
        read = read.union(*[marked(trained, mark) for mark in ("free", "sampling", "shaping")])
        read -= marked(trained, "training") | {"export_dtype"}
    if overrides.get("epochs"):
        read.add("steps")  # which training, too, would have replaced
    as_trained = vars(trained)
    differing = {key for key in overrides if overrides[key] != as_trained[key]}
    # These may have moved. But other weights, or other training rows, would not be what is read.
    fixed = {"model", "adapter", "weights", "chat_template"}
    if cfg.data and cfg.eval_data and "eval_data" not in overrides:
        fixed.add("data")
    if differing & fixed:
        read -= fixed & {change.split()[0] for change in cfg.run_folder.changed_keys()}
    samples_pairs = cfg.has_fixed_rows and cfg.mode == "eval"  # and those at `temperature`
    if cfg.eval_temperature is not None and not samples_pairs:
        read.discard("temperature")
    if ignored := differing - read:
        key = min(ignored)
        raise UserError(
            f"mode={trained.mode} would ignore {key}={overrides[key]}, since it reads "
            f"{trained.out_dir} as it was trained, with {key}={as_trained[key]}. "
            + INSTEAD.get(key, "Leave the key out; weights=best reads the best step")
        )


def check_best(cfg: RunConfig) -> None:
    """Whatever best/ a command reads, it is not handed a starting model unawares."""
    folder = cfg.run_folder
    if cfg.mode != "train" and cfg.result == "best":
        is_blank = cfg.gives_scores and folder.checkpoints() and not results.best_step(folder.path)
        if is_blank:
            raise UserError(
                f"weights=best: {cfg.out_dir} has no best weights, since no evaluation beat step 0"
            )
        if not folder.has_result():
            raise UserError(f"weights=best: {cfg.out_dir} has no best/, which an evaluation writes")
        results.check_best(folder.path)
    if not folder.has_run():
        for result in map(results.in_its_run, folder.named_folders()):
            if result and result.name == "best":
                results.check_best(result.parent)


def check_mode(cfg: RunConfig) -> None:
    """Can this mode be run on what out_dir holds?"""
    folder = cfg.run_folder
    if cfg.prompt and cfg.mode != "sample":
        raise UserError("prompt is for mode=sample")
    check_best(cfg)
    for name in folder.moved_on():
        say(f"{name} has changed since {cfg.out_dir} began, which keeps to its own copy")
    if cfg.mode == "train":
        folder.refuse_another_run()
        if cfg.result == "best":
            raise UserError("weights=best is for the other modes. To train on, set model=RUN/best")
        if cfg.result == "base":
            raise UserError("weights=base is for the other modes. A new out_dir starts from it")
        if cfg.wandb_project:
            require("wandb", "wandb", "wandb_project")
        if cfg.tensorboard:
            require("tensorboard", "tensorboard", "tensorboard=true")
        if cfg.optimizer == "adamw8bit":
            require("bitsandbytes", "bitsandbytes", "optimizer=adamw8bit")
    elif folder.has_run():
        changed = folder.changed_keys() if cfg.mode == "eval" else []
        splitting = set(SPLITTING_KEYS).intersection(changed)
        if splitting and cfg.data and not cfg.eval_data:
            raise UserError(
                f"another {min(splitting)} would hold out other rows than the run did; "
                "use eval_data to name the rows"
            )
        failure = read_json(folder / "report.json", optional=True).get("failed")
        if failure and cfg.mode == "export" and cfg.result == "final":
            raise UserError(f"{cfg.out_dir} has no final weights to export: {failure}")
        say(f"reading the run in {cfg.out_dir}")
    elif cfg.mode == "export" and cfg.result != "best":
        raise UserError(f"out_dir: {cfg.out_dir} holds no trained run to export")
