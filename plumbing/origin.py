"""The weights that a run of a language model starts from, and holding the run to them.

A run saves only what it trained, and it reloads its starting point to resume, evaluate or export.
If that had changed in between, the result would silently be another model. So run.json records a
fingerprint of the weights, and for a hub model its commit. The weights may move, but not change.
If they are another run's result, it reads its own copy of them: see results.py.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plainloop.models import hub, tiny
from plainloop.models.messages import UserError
from plainloop.plumbing import results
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
        model = self.pinned(self.model)
        return hub.base_and_adapter(
            model, adapter, pin=lambda base: self.pinned(results.base_as_it_was(model, base))
        )

    def pinned(self, name: str, key: str = "model") -> str:
        """What `name` stood for when the run began: the run's own copy, or a commit."""
        name = self.folder.as_it_was(name)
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
        if not self.folder.has_run():
            self.check_base()

    def check_base(self) -> None:
        """If `model` is an adapter, is the base that it names still the one it was trained on?"""
        base, adapter = self.sources()
        if adapter and not self.adapter:
            results.refuse_changed_base(adapter, base)

    def trained_keys(self) -> dict[str, Any]:
        """If it is a result of ours, the keys that it was trained with."""
        base, adapter = self.sources()
        name = adapter or base
        if adapter:
            hub.find(adapter, "adapter")  # so that an error names this key
        keys = {} if name in tiny.DEFAULTS else results.trained_keys(name)
        if self.folder.has_chain_rules():
            return keys
        return {key: keys[key] for key in hub.PROMPT_KEYS if key in keys}  # as the stored run did

    def prompt_keys(self) -> dict[str, Any]:
        """Those of them that shaped its prompts, and were set."""
        keys = self.trained_keys()
        unset: tuple[Any, ...] = (None, "", {}, "auto")
        return {key: keys[key] for key in hub.PROMPT_KEYS if keys.get(key) not in unset}

    def quantize_keys(self) -> dict[str, Any]:
        """Those that quantised the base of a QLoRA adapter."""
        keys = self.trained_keys()
        return {key: keys[key] for key in hub.QUANTIZE_KEYS if key in keys}
