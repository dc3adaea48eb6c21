"""The weights that a run of a language model starts from, and holding the run to them.

A run saves only what it trained, and it reloads its starting point to resume, evaluate or export.
If that had changed in between, the result would silently be another model. So run.json records a
fingerprint of the weights, and for a hub model its commit. The weights may move, but not change.
"""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from plainloop.models import hub, tiny
from plainloop.models.disk import read_json
from plainloop.models.messages import UserError
from plainloop.plumbing.folder import RunFolder


@dataclass
class Origin:
    """A model as the config names it: the one to train, or a teacher."""

    model: str
    adapter: str
    folder: RunFolder
    kept_as: str = "base"  # where in the run folder a tiny model's warm start is kept

    @property
    def is_tiny(self) -> bool:
        return self.model in tiny.DEFAULTS

    def sources(self) -> tuple[str, str]:
        """(base model, adapter), as the run began from them. A tiny base may be yet to make."""
        adapter = self.pinned(self.adapter, "adapter")
        if self.is_tiny:
            kept = self.folder / self.kept_as
            return (str(kept) if self.folder.has_run() and kept.is_dir() else self.model), adapter
        if not self.model:
            raise UserError("model must be transformer, lstm, a folder or a hub id")
        return hub.base_and_adapter(self.pinned(self.model), adapter, pin=self.pinned)

    def pinned(self, name: str, key: str = "model") -> str:
        """`name`, at the commit that it stood for when the run began."""
        for base in self.folder.record().get("bases", {}).values():
            if isinstance(base, dict) and base["name"] == name and not Path(name).is_dir():
                if base["commit"]:
                    return hub.at_revision(name, base["commit"])
                raise UserError(
                    f"{key}: there is no folder {name}. If it has moved, add {key}=NEW_PATH"
                )
        return name

    def fingerprints(self) -> dict[str, Any]:
        """run.json's "bases". A tiny model has no entry, since the run folder holds its weights."""
        base, adapter = self.sources()
        recorded = self.folder.record().get("bases", {})
        bases = {}
        for key, name in {"model": "" if self.is_tiny else base, "adapter": adapter}.items():
            saved = recorded.get(key)
            if isinstance(saved, dict) and name == hub.at_revision(saved["name"], saved["commit"]):
                bases[key] = saved  # a commit cannot change, so its files need not be read again
            elif name:
                weights = hub.weights_fingerprint(hub.weight_files(name, key))
                bases[key] = {"name": name, "commit": hub.commit(name), "weights": weights}
        return bases

    def check_weights(self) -> None:
        """Refuse to load other weights than the run began from."""
        self.folder.refuse_other_weights()

        # With model=RUN/final, that earlier run knows which base its adapter was trained on.
        earlier = read_json(Path(self.model).parent / "run.json", optional=True).get("bases", {})
        if "model" in earlier and Path(self.model, "adapter_config.json").exists():
            if earlier["model"]["weights"] != self.fingerprints()["model"]["weights"]:
                raise UserError(
                    f"model: the base's weights have changed since {self.model} was trained on "
                    f"them. Name the base that you mean: model=BASE adapter={self.model}"
                )

    def prompt_keys(self) -> dict[str, Any]:
        """If it is a result of ours, the keys that shaped the prompts which it was trained on."""
        base, adapter = self.sources()
        name = adapter or base
        if name in tiny.DEFAULTS:
            return {}
        keys = hub.prompt_keys(name)
        run = Path(name).parent
        if not keys and Path(name).name in ("final", "export") and (run / "run.json").exists():
            with contextlib.suppress(OSError):  # a stored run may have them only in its config
                keys = yaml.safe_load((run / "config.yaml").read_bytes())
        unset: tuple[Any, ...] = (None, "", {}, "auto")
        return {key: keys[key] for key in hub.PROMPT_KEYS if keys.get(key) not in unset}
