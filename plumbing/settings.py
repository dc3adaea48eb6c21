"""From YAML text to the typed fields of a Config dataclass. Every refusal is a ValueError that names the key."""

import dataclasses
import difflib
import inspect
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import yaml

# A field's type says which values it takes: (base type, the rule in words, the rule).
Count = Annotated[int, "a whole number, 1 or more", lambda v: v >= 1]
Whole = Annotated[int, "a whole number, 0 or more", lambda v: v >= 0]
Positive = Annotated[float, "a number above 0", lambda v: v > 0]
NonNegative = Annotated[float, "a number, 0 or more", lambda v: v >= 0]
Fraction = Annotated[float, "a number from 0 up to, but not including, 1", lambda v: 0 <= v < 1]
Share = Annotated[float, "a number above 0 and at most 1", lambda v: 0 < v <= 1]

MAX_BYTES = 1 << 20
BUILT_IN_MODELS = ("transformer", "lstm", "flow", "speech")
PATH_KEYS = {"model", "adapter", "weights", "task", "data", "eval_data", "test_data", "distance"}
SAMPLING_KEYS = {
    "temperature",
    "top_p",
    "max_new_tokens",
    "guidance",
    "eval_data",
    "test_data",
    "eval_size",
}
SAMPLING_KEYS |= {
    "eval_samples",
    "eval_euler_steps",
    "dtype",
    "rewards",
    "token_budget",
    "seed",
    "pool_size",
    "system_prompt",
}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SYNONYMS = {
    "bf16": "bfloat16",
    "fp32": "float32",
    "yes": "true",
    "on": "true",
    "no": "false",
    "off": "false",
}


class TextLoader(yaml.BaseLoader):
    """Leaves every value as text for its field's type to read. YAML's own guesses make 1e-5 a string and 007 seven."""

    def construct_scalar(self, node: Any) -> Any:
        return (
            None
            if node.style is None and node.value in ("", "~", "null", "Null", "NULL")
            else node.value
        )

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise ValueError(
                    f"line {key.start_mark.line + 1}: the key {key.value} is given twice"
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        pasted = "\u00a0" in (text.decode(errors="replace") if isinstance(text, bytes) else text)
        raise ValueError(
            f"line {line}: not valid YAML: {error.problem}" + "; look for a no-break space" * pasted
        ) from None
    except yaml.YAMLError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def nearest(name: Any, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0.5)
    return f" (did you mean {close[0]}?)" if close else ""


def coerce(key: str, value: Any, kind: Any) -> Any:
    """`value` (text, None, or a list or mapping of them) as a `kind`."""
    origin, args = get_origin(kind), get_args(kind)

    def refuse(wanted: str) -> ValueError:
        shown = (
            repr(value)
            if isinstance(value, str)
            else "empty"
            if value is None
            else f"a {type(value).__name__}"
        )
        return ValueError(f"{key} must be {wanted}, not {shown}")

    if kind is Any:
        return yaml.safe_load(value) if isinstance(value, str) else value
    if type(None) in args:
        return None if value is None else coerce(key, value, args[0])
    if origin is Annotated:
        if not args[2](number := coerce(key, value, args[0])):
            raise refuse(args[1])
        return number
    if origin is list:
        items = value.split(",") if isinstance(value, str) else value or []
        if not isinstance(items, list):
            raise refuse("a list, like [a, b]")
        return [
            coerce(key, item.strip() if isinstance(item, str) else item, args[0]) for item in items
        ]
    if origin is dict:
        if not isinstance(value or {}, dict):
            raise refuse("a mapping, like {name: 1.0}")
        return {str(k): coerce(f"{key}: {k}", v, args[1]) for k, v in (value or {}).items()}
    if kind is str:
        if not isinstance(value or "", str):
            raise refuse("text (put it in quotes)")
        return value or ""
    word = value.strip().lower() if isinstance(value, str) else ""
    if origin is Literal:
        if SYNONYMS.get(word, word) not in args:
            raise refuse("one of " + ", ".join(args))
        return SYNONYMS.get(word, word)
    if kind is bool:
        if word not in BOOLEANS:
            raise refuse("true or false")
        return BOOLEANS[word]
    try:
        number = float(word)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (
        kind is int and not (number.is_integer() and abs(number) < 2**63)
    ):
        raise refuse("a whole number" if kind is int else "a finite number")
    return int(word) if kind is int and word.isdecimal() else kind(number)


def field_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def typed(cls: type, raw: dict[Any, Any]) -> dict[str, Any]:
    kinds = field_types(cls)
    for key in raw:
        if key not in kinds:
            raise ValueError(f"unknown key {key}{nearest(key, kinds)}; --help lists the keys")
    return {key: coerce(key, value, kinds[key]) for key, value in raw.items()}


def read_settings(cls: type, path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("a config may be at most 1 MiB")
        raw = (
            parse_yaml(path.read_bytes()) or {}
        )  # given bytes, PyYAML sees to a BOM, UTF-16 and CRLF
        if not isinstance(raw, dict):
            raise ValueError("expected lines of `key: value`")
        return typed(cls, raw)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_overrides(cls: type, words: list[str]) -> dict[str, Any]:
    kinds, raw = field_types(cls), {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or key in raw:
            raise ValueError(
                f"the key {key} is given twice" if equals else f"expected key=value, not {word!r}"
            )
        try:
            raw[key] = parse_yaml(text)
        except ValueError as error:
            if kinds.get(key) is not str:
                raise ValueError(f"{key}: {error}") from None
        # Text is taken as typed, since a prompt may hold a colon or a #, unless it is one quoted YAML string.
        if kinds.get(key) is str and not (
            key in raw and (raw[key] is None or re.fullmatch(r"""(["']).*\1""", text))
        ):
            raw[key] = text
    return typed(cls, raw)


def find_config(name: str) -> Path:
    """A path, or the name of a config that ships with the scripts."""
    shipped = Path(__file__).resolve().parents[1] / "configs"
    for path in (Path(name), Path(name, "config.yaml"), shipped / f"{name}.yaml"):
        if path.is_file():
            return path
    raise ValueError(
        f"there is no config {name}{nearest(Path(name).stem, (p.stem for p in shipped.glob('*.yaml')))}"
    )


def locate(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make paths absolute, so that a run's config.yaml works from anywhere. They are tried here, then in `folder`."""

    def find(key: str, text: str) -> str:
        name, function = re.findall(r"(?s)^(.*?)(:\w+)?$", text)[0]
        if (
            not name
            or text in BUILT_IN_MODELS
            or (key in ("task", "rewards", "distance") and not name.endswith(".py"))
        ):
            return text
        found = [path for path in (Path(name).expanduser(), folder / name) if os.path.exists(path)]
        return os.path.abspath(found[0]) + function if found else text

    located = {key: find(key, values[key]) for key in PATH_KEYS & values.keys()}
    rewards = (
        {"rewards": {find("rewards", k): v for k, v in values["rewards"].items()}}
        if "rewards" in values
        else {}
    )
    return values | located | rewards


def run_name(config: Path, changed: dict[str, Any]) -> str:
    """grpo_char.yaml with lr=0.01 -> grpo_char-lr=0.01"""
    words = [config.stem]
    for key, value in sorted(changed.items()):
        text = "+".join(
            Path(str(v)).name for v in (value if isinstance(value, dict | list) else [value])
        )
        words.append(
            key
            + "="
            + re.sub(r"[^\w.+-]+", "_", text.lower() if isinstance(value, bool) else text)[:40]
        )
    return "-".join(words)[:120]


def describe(cls: type) -> list[tuple[str, str, str]]:
    """(key, default, meaning) for every key. The meaning is the comment on the field's line."""
    source = "".join(
        inspect.getsource(c) for c in reversed(cls.__mro__) if dataclasses.is_dataclass(c)
    )
    meanings = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    for comment, key in re.findall(r"^((?:    # .*\n)+)    (\w+): ", source, re.MULTILINE):
        meanings.setdefault(
            key, " ".join(line.removeprefix("    # ") for line in comment.splitlines())
        )
    rows = []
    for key, value in vars(cls()).items():
        kind = field_types(cls)[key]
        choices = f" ({', '.join(get_args(kind))})" if get_origin(kind) is Literal else ""
        shown = (
            "null" if value is None else str(value).lower() if isinstance(value, bool) else value
        )
        rows.append(
            (
                key,
                repr(shown) if shown == "" or "\n" in str(shown) else str(shown),
                meanings.get(key, "") + choices,
            )
        )
    return rows
