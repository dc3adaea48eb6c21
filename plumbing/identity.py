"""What run.json says of a config: the keys that make the run, and the code that scores it."""

import dataclasses
import hashlib
import inspect
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plainloop.inputs.locations import fingerprint, is_captioned
from plainloop.models.disk import digest
from plainloop.plumbing import plugins, run_template
from plainloop.plumbing.settings import marked

if TYPE_CHECKING:
    from plainloop.plumbing.keys import RunConfig


def keys_of(cfg: "RunConfig") -> dict[str, Any]:
    """Every key that may not change. A data file counts by its contents, and code by its name."""
    free = marked(cfg, "free")
    keys = {key: value for key, value in dataclasses.asdict(cfg).items() if key not in free}
    if cfg.data and not cfg.eval_data:
        keys.setdefault("eval_every", cfg.eval_every > 0)  # it decides whether rows are held out
    for key in marked(cfg, "contents"):
        if isinstance(keys[key], list):
            keys[key] = [contents_of(cfg, name) for name in keys[key]]
        else:
            keys[key] = contents_of(cfg, keys[key])
    if "chat_template" in keys:
        keys["chat_template"] = run_template.as_key(keys["chat_template"], cfg.run_folder)
    for key in marked(cfg, "code"):
        if isinstance(keys[key], dict):
            keys[key] = numbered([(without_folder(name), item) for name, item in keys[key].items()])
        else:
            keys[key] = without_folder(keys[key])
    return json.loads(json.dumps(keys))


def code_of(cfg: "RunConfig") -> dict[str, str]:
    """Fingerprints of the rewards, the task and the environment that the config names.

    They are no part of what makes a run. But if one changes, scores from before are not comparable.
    """
    names: list[str] = []
    for key in sorted(marked(cfg, "code")):
        value = vars(cfg)[key]
        names += value if isinstance(value, dict) else [value]
    files = dict.fromkeys(filter(None, map(plugins.file_named, names)))
    code = numbered([(file.name, fingerprint(file)) for file in files])
    for name in filter(os.path.isabs, cfg.rewards):  # a classifier's weights count as its code
        folder = cfg.run_folder.as_it_was(name.partition("#")[0])
        if weights := sorted(Path(folder).glob("*.safetensors")):
            code[name] = digest(weights).hex()[:16]
    for name, function in plugins.given.items():  # handed to plainloop.run
        with suppress(OSError, TypeError):  # it may have no source
            source = inspect.getsource(function).encode()
            code[f"the source of {name}"] = hashlib.sha256(source).hexdigest()[:16]
    return code


def contents_of(cfg: "RunConfig", name: str) -> str:
    captions = sorted(Path(name).glob("*_metadata.*")) if name else []
    reads_captions = cfg.makes_audio and is_captioned(name)
    # Stored runs of any script may have counted only these.
    if captions and (reads_captions or not cfg.run_folder.has_job_defaults()):
        return digest(captions).hex()[:16]
    is_stored = name.startswith("hub:") and not cfg.run_folder.has_row_rules()
    return fingerprint(cfg.run_folder.as_it_was(name), with_hidden=is_stored)


def numbered(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A mapping in which a repeated name gets a number: r.py, r.py#2."""
    mapping = {}
    for i, (name, value) in enumerate(pairs):
        earlier = [other for other, _ in pairs[:i]].count(name)
        mapping[f"{name}#{earlier + 1}" if earlier else name] = value
    return mapping


def without_folder(name: str) -> str:
    return Path(name).name if re.search(r"\.py(:\w+)?$", name) else name
