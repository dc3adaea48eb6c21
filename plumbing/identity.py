"""What makes a run this run, as run.json records it. Skip this file on a first reading.

"keys"       every key that may not change. A data file counts by its contents, and a Python
             file by its name alone, so that either may move
"code"       the contents of those Python files. A change to one is only warned of
"started"    the day on which the run began
"""

import functools
import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from types import CodeType
from typing import Any

from plumbing import plugins, released
from plumbing.messages import UserError, read_json
from plumbing.shards import files_named

FORMAT = 1  # of run.json and the checkpoints


def fingerprint(name: str) -> str:
    """A short name for the contents of a file, or of the files of a folder or a pattern."""
    if not name:
        return ""
    captions = sorted(Path(name).glob("*_metadata.*"))  # of a folder of audio, only these are read
    digest = hashlib.sha256()
    for file in captions or files_named(name):
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:16]


def function_fingerprint(function: Any) -> str:
    """For a function that was handed to plainloop.run: its code, and the constants that it uses."""
    return hashlib.sha256(repr(parts_of(function)).encode()).hexdigest()[:16]


def parts_of(function: Any) -> list[Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        arguments = dict(enumerate(function.args)) | function.keywords
        return [parts_of(function.func), constants(arguments)]
    if inspect.ismethod(function):
        return [parts_of(function.__func__), constants(getattr(function.__self__, "__dict__", {}))]
    if inspect.isclass(function):
        return [parts_of(own) for own in vars(function).values() if inspect.isfunction(own)]
    if not inspect.isfunction(function):  # an object with a __call__ method
        return [parts_of(type(function)), constants(getattr(function, "__dict__", {}))]

    outside = inspect.getclosurevars(function)
    names = code_parts(function.__code__)
    used_globals = {name: value for name, value in function.__globals__.items() if name in names}
    defaults = dict(enumerate(function.__defaults__ or ()))
    return [names, constants(outside.nonlocals), constants(used_globals), constants(defaults)]


def code_parts(code: CodeType) -> list[Any]:
    """Compiled code, since a notebook's function may have no source to read."""
    parts: list[Any] = [code.co_code, *code.co_names]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a comprehension, or an inner function
            parts += code_parts(constant)
        else:
            parts.append(sorted(map(repr, constant)) if type(constant) is frozenset else constant)
    return parts


def constants(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float | str)}


def numbered(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A mapping in which a repeated name gets a number: r.py, r.py#2."""
    names = [name for name, _ in pairs]
    mapping = {}
    for i, (name, value) in enumerate(pairs):
        earlier = names[:i].count(name)
        mapping[f"{name}#{earlier + 1}" if earlier else name] = value
    return mapping


def without_folder(name: str) -> str:
    is_file = name.endswith(".py") or name.rpartition(":")[0].endswith(".py")
    return Path(name).name if is_file else name


def keys_of(cfg: Any) -> dict[str, Any]:
    keys = {key: value for key, value in asdict(cfg).items() if key not in cfg.FREE}
    if cfg.data and not cfg.eval_data:
        keys.setdefault("eval_every", cfg.eval_every > 0)  # it decides whether rows are held out
    for key, value in keys.items():
        if key in cfg.CONTENTS or key in ("test_data", "weights"):
            keys[key] = fingerprint(value)
        elif key in cfg.CODE and isinstance(value, dict):
            keys[key] = numbered([(without_folder(name), item) for name, item in value.items()])
        elif key in cfg.CODE:
            keys[key] = without_folder(value)
    return json.loads(json.dumps(keys))


def code_of(cfg: Any) -> dict[str, str]:
    names: list[str] = []
    for key in sorted(cfg.CODE):
        value = getattr(cfg, key)
        names += value if isinstance(value, dict) else [value]
    files = dict.fromkeys(filter(None, map(plugins.file_named, names)))
    code = numbered([(file.name, fingerprint(str(file))) for file in files])
    for name in names:
        if name in plugins.given:
            code[name] = function_fingerprint(plugins.given[name])
    return code


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, or None if it has none, or another program's."""
    try:
        record = read_json(folder / "run.json")
    except UserError:
        return None
    if not isinstance(record.get("format"), int) or not record.keys() >= {"keys", "code"}:
        return None
    if record["format"] > FORMAT:
        raise UserError(f"{folder} has format {record['format']}: it needs a newer plainloop")
    return record


def changed_keys(cfg: Any, record: dict[str, Any]) -> list[str]:
    now = keys_of(cfg)
    # A key that is newer than the run had, in effect, its default.
    defaults = keys_of(type(cfg)()) if now.keys() - record["keys"].keys() else {}
    saved = {key: defaults[key] for key in now if key in defaults} | record["keys"]

    changed = []
    for key, value in saved.items():
        spellings = [now.get(key)]
        if "started" not in record and key not in cfg.CONTENTS:
            spellings.append(released.recorded_value(getattr(cfg, key, None)))
        if value not in spellings:
            changed.append(key)
    return changed


def changed_code(cfg: Any, record: dict[str, Any]) -> list[str]:
    now = code_of(cfg)
    changed = []
    for name, saved in record["code"].items():
        contents = [now[name]] if name in now else [saved]  # else it is a key that has changed
        if "started" not in record:  # version 0.1 kept one entry for all files of a name
            contents += [now[other] for other in now if other.startswith(f"{name}#")]
        if saved not in contents:
            changed.append(name)
    return changed
