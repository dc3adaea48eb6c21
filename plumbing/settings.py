"""From YAML text to the typed fields of a Config dataclass. Skip this file on a first reading.

Every value is first read as text, and then by the type of its field. A refusal is a ValueError that
names the key.
"""

import dataclasses
import difflib
import inspect
import math
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import yaml

from plumbing.released import PATH_KEYS, SAMPLING_KEYS  # noqa: F401
from plumbing.shards import files_named

# A field's type says which values it takes: (base type, the rule in words, the rule).
Count = Annotated[int, "a whole number, 1 or more", lambda v: v >= 1]
Whole = Annotated[int, "a whole number, 0 or more", lambda v: v >= 0]
Positive = Annotated[float, "a number above 0", lambda v: v > 0]
NonNegative = Annotated[float, "a number, 0 or more", lambda v: v >= 0]
Fraction = Annotated[float, "a number from 0 up to, but not including, 1", lambda v: 0 <= v < 1]
Share = Annotated[float, "a number above 0 and at most 1", lambda v: 0 < v <= 1]

MAX_BYTES = 1 << 20
BUILT_IN_MODELS = ("transformer", "lstm", "flow", "speech")
NULLS = ("", "~", "null", "Null", "NULL")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SYNONYMS = {"bf16": "bfloat16", "fp32": "float32"}
SYNONYMS |= {word: str(meaning).lower() for word, meaning in BOOLEANS.items()}
PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|\d*\.\d+)([eE][-+]?\d+)?")  # 007 is not one


# --------------------------------------------------------------------------------------------------
# YAML -> text, in lists and mappings


class Quoted(str):
    """Text that stood in quotes. Where a field takes any type, "true" is then no boolean."""


class TextLoader(yaml.BaseLoader):
    """Leaves every value as text. YAML's own guesses make 1e-5 a string, and 007 seven."""

    def construct_scalar(self, node: Any) -> Any:
        if node.style is not None:
            return Quoted(node.value)
        return None if node.value in NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"line {line}: the key {key.value} is given twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes) -> Any:
    """Given bytes, PyYAML sees to a byte order mark, UTF-16 and Windows line ends."""
    try:
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"line {line}: not valid YAML: {error.problem}"
        decoded = text.decode(errors="replace") if isinstance(text, bytes) else text
        if "\u00a0" in decoded:  # it comes with text that was pasted from a web page
            message += "; look for a no-break space"
        raise ValueError(message) from None
    except yaml.YAMLError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def as_parsed(value: Any) -> Any:
    """A Python value as `parse_yaml` would have given it, so that it meets the same checks."""
    if isinstance(value, dict):
        return {str(key): as_parsed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_parsed(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return Quoted(value)
    return None if value is None else str(value)


# --------------------------------------------------------------------------------------------------
# Text -> the field's type


def nearest(name: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0.5)
    return f" (did you mean {close[0]}?)" if close else ""


def refusal(key: str, value: Any, wanted: str) -> ValueError:
    if value is None:
        shown = "empty"
    elif isinstance(value, str):
        shown = repr(value)
    else:
        shown = f"a {type(value).__name__}"
    return ValueError(f"{key} must be {wanted}, not {shown}")


def coerce(key: str, value: Any, kind: Any) -> Any:
    """`value`, which is text, None, or a list or mapping of them, as a `kind`."""
    origin = get_origin(kind)  # list, for list[str]
    args = get_args(kind)  # (str,)
    if kind is Any:
        return by_its_looks(value)
    if type(None) in args:
        return None if value is None else coerce(key, value, args[0])
    if origin is Annotated:
        base, rule_in_words, rule = args
        number = coerce(key, value, base)
        if not rule(number):
            raise refusal(key, value, rule_in_words)
        return number
    if origin is list:
        return as_list(key, value, args[0])
    if origin is dict:
        return as_mapping(key, value, args[1])
    if kind is str:
        if not isinstance(value or "", str):
            raise refusal(key, value, "text (put it in quotes)")
        return str(value or "")

    word = value.strip().lower() if isinstance(value, str) else ""
    if origin is Literal:
        word = SYNONYMS.get(word, word)
        if word not in args:
            raise refusal(key, value, "one of " + ", ".join(args))
        return word
    if kind is bool:
        if word not in BOOLEANS:
            raise refusal(key, value, "true or false")
        return BOOLEANS[word]
    return as_number(key, value, kind)


def as_list(key: str, value: Any, item_kind: Any) -> list[Any]:
    items = value.split(",") if isinstance(value, str) else value or []
    if not isinstance(items, list):
        raise refusal(key, value, "a list, like [a, b]")
    items = [item.strip() if isinstance(item, str) else item for item in items]
    return [coerce(key, item, item_kind) for item in items]


def as_mapping(key: str, value: Any, item_kind: Any) -> dict[str, Any]:
    mapping = value or {}
    if not isinstance(mapping, dict):
        raise refusal(key, value, "a mapping, like {name: 1.0}")
    return {str(name): coerce(f"{key}: {name}", item, item_kind) for name, item in mapping.items()}


def as_number(key: str, value: Any, kind: Any) -> Any:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if kind is not int:
        if not math.isfinite(number):
            raise refusal(key, value, "a finite number")
        return number
    if not number.is_integer() or abs(number) >= 2**63:
        raise refusal(key, value, "a whole number")
    return int(value) if value.isdecimal() else int(number)  # a float would round a long seed


def by_its_looks(value: Any) -> Any:
    """For a field that takes any type, such as an entry of task_args."""
    if isinstance(value, dict):
        return {str(name): by_its_looks(item) for name, item in value.items()}
    if isinstance(value, list):
        return [by_its_looks(item) for item in value]
    if value is None:
        return None
    if isinstance(value, Quoted):
        return str(value)
    if PLAIN_NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return BOOLEANS.get(value.lower(), value)


def field_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def typed(cls: type, raw: dict[Any, Any]) -> dict[str, Any]:
    kinds = field_types(cls)
    for key in raw:
        if key not in kinds:
            raise ValueError(f"unknown key {key}{nearest(key, kinds)}; --help lists the keys")
    return {str(key): coerce(key, value, kinds[key]) for key, value in raw.items()}


# --------------------------------------------------------------------------------------------------
# A config file, and the words after it on the command line


def find_config(name: str) -> Path:
    """A file, a run folder, or the name of a config that ships with the scripts."""
    shipped = Path(__file__).resolve().parents[1] / "configs"
    for path in (Path(name), Path(name, "config.yaml"), shipped / f"{name}.yaml"):
        if path.is_file():
            return path
    known = [path.stem for path in shipped.glob("*.yaml")]
    raise ValueError(f"there is no config {name}{nearest(Path(name).stem, known)}")


def read_settings(cls: type, path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("a config may be at most 1 MiB")
        raw = parse_yaml(path.read_bytes()) or {}
        if not isinstance(raw, dict):
            raise ValueError("expected lines of `key: value`")
        return typed(cls, raw)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_overrides(cls: type, words: list[str]) -> dict[str, Any]:
    kinds = field_types(cls)
    raw = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"expected key=value, not {word!r}")
        if key in raw:
            raise ValueError(f"the key {key} is given twice")
        try:
            raw[key] = typed_text(text) if kinds.get(key) is str else parse_yaml(text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return typed(cls, raw)


def typed_text(text: str) -> str:
    """A prompt may hold a colon or a #, so text is taken as typed, unless it is one YAML string."""
    if text in NULLS:
        return ""
    if re.fullmatch(r"""(["']).*\1""", text):
        try:
            return parse_yaml(text)
        except ValueError:
            return text
    return text


def locate(
    values: dict[str, Any],
    folder: Path,
    paths: Collection[str] = PATH_KEYS - {"task", "distance"},
    code: Collection[str] = ("task", "rewards", "distance"),
) -> dict[str, Any]:
    """Make paths absolute, so that a run's config.yaml works from anywhere."""
    located = dict(values)
    for key, value in values.items():
        if key in paths and value not in BUILT_IN_MODELS:
            located[key] = absolute(value, folder)
        elif key in code and isinstance(value, dict):
            located[key] = {absolute_code(name, folder): item for name, item in value.items()}
        elif key in code:
            located[key] = absolute_code(value, folder)
    return located


def absolute(text: str, folder: Path) -> str:
    """A path is tried from here, and then from `folder`. If it is in neither, it stays as it is."""
    for path in (os.path.expanduser(text), os.path.join(folder, text)):
        if text and (os.path.exists(path) or files_named(path)):
            return os.path.abspath(path)
    return text


def absolute_code(text: str, folder: Path) -> str:
    """file.py or file.py:name. The name of a module or of a built-in is no path."""
    match = re.fullmatch(r"(?s)(.*\.py)(:\w+)?", text)
    if match is None:
        return text
    return absolute(match[1], folder) + (match[2] or "")


def run_name(config: Path, changed: dict[str, Any]) -> str:
    """grpo_char.yaml with lr=0.01 -> grpo_char-lr=0.01"""
    words = [config.stem]
    for key, value in sorted(changed.items()):
        parts = value if isinstance(value, dict | list) else [value]
        text = "+".join(Path(str(part)).name for part in parts)
        if isinstance(value, bool):
            text = text.lower()
        safe = re.sub(r"[^\w.+-]+", "_", text)
        words.append(f"{key}={safe[:40]}")
    return "-".join(words)[:120]


# --------------------------------------------------------------------------------------------------
# --help


def describe(cls: type) -> list[tuple[str, str, str]]:
    """(key, default, meaning) for every key. The meaning is the comment beside or above it."""
    classes = [base for base in reversed(cls.__mro__) if dataclasses.is_dataclass(base)]
    source = "".join(inspect.getsource(base) for base in classes)
    meanings = {}
    for comment, key in re.findall(r"^((?: +# .*\n)+) +(\w+): ", source, re.MULTILINE):
        meanings[key] = " ".join(line.strip().removeprefix("# ") for line in comment.splitlines())
    meanings |= dict(re.findall(r"^ +(\w+): .*?  # (.*)$", source, re.MULTILINE))

    defaults = cls()
    rows = []
    for key, kind in field_types(cls).items():
        meaning = meanings.get(key, "")
        if get_origin(kind) is Literal:
            meaning += f" ({', '.join(get_args(kind))})"
        rows.append((key, as_typed(getattr(defaults, key)), meaning))
    return rows


def as_typed(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    return repr(value) if value == "" or "\n" in str(value) else str(value)
