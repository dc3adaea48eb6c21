"""Which weights a run starts from, and holding the run to them. Skip this file on a first reading.

A run saves only what it trained, and it reloads its starting point to resume, evaluate or export.
If that has changed in between, the result is silently another model. So run.json records a
fingerprint of the weights, and for a hub model its commit. The weights may move, but not change.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from models import hf
from plumbing.config import RunConfig
from plumbing.messages import UserError, read_json, warn

TINY_KINDS = ("transformer", "lstm")

# For "model" (the base) and "adapter": its "name", its "commit" if any, and its "weights".
Bases = dict[str, dict[str, str]]


@dataclass
class OriginConfig(RunConfig):
    """The keys that name a language model."""

    # transformer or lstm (tiny, made on the spot), a folder, or a hub id, perhaps as NAME@REVISION
    model: str = "transformer"
    # a peft LoRA adapter to start from; it brings its own rank, alpha and targets
    adapter: str = ""

    PATHS: ClassVar = RunConfig.PATHS | {"model", "adapter"}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"bases": describe(self)}

    def changes(self, *parts: str) -> list[str]:
        """`model` and `adapter` count by the weights that they name, not by their text."""
        changed = super().changes(*parts)
        if "keys" not in parts or not self.has_run():
            return changed
        saved = recorded(self)
        if not saved:
            return [key for key in changed if not moved_unrecorded(self, key)]
        by_text = [key for key in changed if key not in saved.keys() | describe(self).keys()]
        return by_text + other_weights(self)


def sources(cfg: OriginConfig) -> tuple[str, str]:
    """(base model, adapter). `model` may itself be an adapter, which then names the base."""
    adapter = pinned(cfg, cfg.adapter, "adapter")
    if cfg.model in TINY_KINDS:
        kept = cfg.folder / "base"  # a run keeps its warm start, so that it outlives the cache
        if cfg.has_run() and kept.is_dir():
            return str(kept), adapter
        return cfg.model, adapter

    is_misspelt = cfg.model.lower().strip(".") in TINY_KINDS and not Path(cfg.model).exists()
    if not cfg.model or is_misspelt:
        raise UserError(f"model must be transformer, lstm, a folder or a hub id, not {cfg.model!r}")

    model = pinned(cfg, cfg.model, "model")
    folder = hf.find(model)
    is_adapter = (folder / "adapter_config.json").exists() and not (folder / "config.json").exists()
    if not is_adapter:
        return model, adapter
    if adapter:
        raise UserError(f"model: {cfg.model} is an adapter already, so leave `adapter` empty")
    return pinned(cfg, base_of(folder), "model"), model


def base_of(adapter: Path) -> str:
    """The model that an adapter says it belongs on."""
    config = read_json(adapter / "adapter_config.json")
    base = config.get("base_model_name_or_path") or ""
    if base.startswith(".."):
        base = str((adapter / base).resolve())
    if Path(base).is_absolute() and not Path(base).is_dir() or not base:
        raise UserError(
            f"model: there is no folder {base!r}, which the adapter {adapter} names as its base. "
            f"Say where the base is: model=BASE adapter={adapter}"
        )
    if config.get("revision") and not Path(base).is_dir():
        return hf.at_revision(base, config["revision"])
    return base


def pinned(cfg: OriginConfig, name: str, key: str) -> str:
    """`name`, at the commit that it stood for when the run in out_dir began."""
    for base in recorded(cfg).values():
        if base["name"] != name or Path(name).is_dir():
            continue
        if base["commit"]:
            return hf.at_revision(name, base["commit"])
        raise UserError(f"{key}: there is no folder {name}. If it has moved, add {key}=NEW_PATH")
    return name


def recorded(cfg: RunConfig) -> Bases:
    """What the run in out_dir began from. Empty for a new run, and for one of version 0.1."""
    return recorded_in(cfg.folder) if cfg.has_run() else {}


def recorded_in(folder: Path) -> Bases:
    path = folder / "run.json"
    return read_json(path).get("bases", {}) if path.exists() else {}


def describe(cfg: OriginConfig) -> Bases:
    """What `cfg` names now. A tiny model has no entry, since the run folder holds its weights."""
    base, adapter = sources(cfg)
    bases = {}
    if cfg.model not in TINY_KINDS:
        files = hf.weight_files(hf.find(base, weights=True))
        bases["model"] = entry(cfg, base, files)
    if adapter:
        bases["adapter"] = entry(cfg, adapter, [adapter_file(adapter)])
    return bases


def entry(cfg: OriginConfig, name: str, files: list[Path]) -> dict[str, str]:
    """One entry of `Bases`. The name is the one that was given, before `pinned` added a commit."""
    for base in recorded(cfg).values():
        if name == hf.at_revision(base["name"], base["commit"]):
            return base  # a commit cannot change, so its files need not be read again
    return {"name": name, "commit": hf.commit(name), "weights": hf.fingerprint(files)}


def adapter_file(adapter: str) -> Path:
    path = hf.find(adapter, "adapter", weights=True) / "adapter_model.safetensors"
    if not path.is_file():
        raise UserError(
            f"adapter: {adapter} has no {path.name}. Pickled weights (.bin, .pt) are never loaded"
        )
    return path


def other_weights(cfg: OriginConfig) -> list[str]:
    """In words, which of the base and the adapter are not those that the run began from."""
    saved = recorded(cfg)
    now = describe(cfg)
    found = []
    for role in sorted(saved.keys() | now.keys()):
        if role not in saved or role not in now:
            found.append(role)
        elif saved[role]["weights"] != now[role]["weights"]:
            found.append(f"{role} (the weights in {now[role]['name']} are not those it began from)")
    return found


def moved_unrecorded(cfg: OriginConfig, key: str) -> bool:
    """A run of version 0.1 has no fingerprint. If its folder is gone, take the user's word."""
    if key not in ("model", "adapter") or not getattr(cfg, key):
        return False
    old = Path(read_json(cfg.folder / "run.json")["keys"].get(key, ""))
    if not old.is_absolute() or old.exists():
        return False
    warn(f"{old} is gone, and this run has no record of its weights: trusting that {key} has them")
    return True


def check(cfg: OriginConfig) -> None:
    """Refuse to load other weights than the run began from, in any mode."""
    if recorded(cfg):
        if found := other_weights(cfg):
            raise UserError(f"{cfg.out_dir} holds a run with a different {', '.join(found)}")
        return

    # With model=RUN/final, that earlier run knows which base its adapter was trained on.
    base, adapter = sources(cfg)
    if adapter and not cfg.adapter:
        earlier = recorded_in(Path(adapter).parent).get("model")
        if earlier and earlier["weights"] != describe(cfg)["model"]["weights"]:
            raise UserError(
                f"model: the weights in {base} have changed since {adapter} was trained on them. "
                f"Name the base that you mean: model=BASE adapter={adapter}"
            )
