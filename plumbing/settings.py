"""From YAML text to the typed fields of a Config dataclass.

Every value is first read as text, and then by the type of its field. A refusal is a ValueError that
names the key.
"""

import dataclasses
import inspect
import math
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml

from plainloop.models.key_types import Names
from plainloop.models.messages import nearest
from plainloop.plumbing.other_names import our_name_for

MOST_ALIASES = 16  # each may double the size of what it stands in
NULLS = ("", "~", "null", "Null", "NULL")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SYNONYMS = {"bf16": "bfloat16", "fp32": "float32"}
SYNONYMS |= {word: str(meaning).lower() for word, meaning in BOOLEANS.items()}
IN_QUOTES = re.compile(r""" "([^"\\]|\\[\\"nt])*" | '([^']|'')*' """, re.VERBOSE)
PLAIN_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*|\d*\.\d+)([eE][-+]?\d+)?")  # 007 is not one


def field_types(cls: Any) -> dict[str, Any]:
    return {field.name: field.type for field in dataclasses.fields(cls)}


def marked(cls: Any, mark: str) -> set[str]:
    """The keys of a Config whose types have this mark, such as "free"."""
    kinds = field_types(cls).items()
    return {key for key, kind in kinds if mark in getattr(kind, "__metadata__", ())}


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
        if sum(isinstance(part, yaml.AliasToken) for part in yaml.scan(text)) > MOST_ALIASES:
            raise ValueError(f"it has more than {MOST_ALIASES} YAML aliases, such as *name")
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise ValueError("not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None


def without_dashes(words: Sequence[str]) -> list[str]:
    """--lora-rank 8 and --lora-rank=8 are lora_rank=8. An option with no value is true."""
    plain = []
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        if word.startswith("--"):
            key, equals, value = word.removeprefix("--").partition("=")
            if not equals:
                has_value = waiting and not waiting[0].startswith("--")
                value = waiting.pop(0) if has_value else "true"
            word = f"{key.replace('-', '_')}={value}"
        plain.append(word)
    return plain


def parse_words(cls: type, words: list[str]) -> dict[str, Any]:
    """key=value words, as `parse_yaml` would give them from a file."""
    kinds = field_types(cls)
    raw = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            advice = "; put quotes around a list that has spaces" if word.endswith("]") else ""
            raise ValueError(f"expected key=value, not {word!r}{advice}")
        if key in raw:
            raise ValueError(f"the key {key} is given twice")
        # A prompt may hold a colon or a #, so text is taken as typed, unless it is one YAML string.
        kind = getattr(kinds.get(key), "__origin__", kinds.get(key))
        is_text = kind is str or (kind == Names and not lists_names(text))
        is_yaml = text in NULLS or IN_QUOTES.fullmatch(text)
        try:
            raw[key] = text if is_text and not is_yaml else parse_yaml(text)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return raw


def lists_names(text: str) -> bool:
    """[a.csv,b.csv] is a list, unless a file has that very name."""
    return text.startswith("[") and text.endswith("]") and not os.path.exists(text)


def from_python(value: Any) -> Any:
    """A Python value as `parse_yaml` would have given it, so that it meets the same checks."""
    if isinstance(value, dict):
        return {str(key): from_python(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [from_python(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return Quoted(value)
    return None if value is None else str(value)


# --------------------------------------------------------------------------------------------------
# Text -> the field's type


def typed(cls: type, raw: Any) -> dict[str, Any]:
    kinds = field_types(cls)
    if not isinstance(raw, dict):
        raise ValueError("expected lines of `key: value`")
    for key in raw:
        if key not in kinds:
            shown = str(key).replace("\u00a0", "<no-break space>")  # pasted from a web page
            hint = our_name_for(key, kinds) or nearest(key, kinds)
            raise ValueError(f"unknown key {shown}{hint}; --help lists the keys")
    return {str(key): coerce(key, value, kinds[key]) for key, value in raw.items()}


def coerce(key: str, value: Any, kind: Any) -> Any:
    """`value`, which is text, None, or a list or mapping of them, as a `kind`."""

    def check(is_fine: bool, wanted: str) -> None:
        if not is_fine:
            shown = repr(value) if isinstance(value, str) else f"a {type(value).__name__}"
            raise ValueError(f"{key} must be {wanted}, not {'empty' if value is None else shown}")

    origin = get_origin(kind)  # list, for list[str]
    args = get_args(kind)  # (str,)
    if origin is Annotated:
        result = coerce(key, value, args[0])
        for wanted, rule in [mark for mark in args if isinstance(mark, tuple)]:
            check(rule(result), wanted)
        return result
    if kind is Any:
        return by_its_looks(value)
    if kind == Names:
        names = [coerce(key, one, str) for one in (value if isinstance(value, list) else [value])]
        if len(names) > 1 and "" in names:
            raise ValueError(f"{key}: name {names.index('') + 1} of the list is empty")
        return names if len(names) > 1 else "".join(names)
    if kind == int | float:
        number = coerce(key, value, float)
        return int(number) if number.is_integer() else number
    if type(None) in args:
        return None if value is None else coerce(key, value, args[0])
    if origin is list:
        items = re.split(r"\s*,\s*", value) if isinstance(value, str) else value or []
        check(isinstance(items, list), "a list, like [a, b]")
        return [coerce(key, item, args[0]) for item in items]
    if kind == dict[str, float] and not isinstance(value, dict):  # names alone each weigh 1
        return dict.fromkeys(coerce(key, value, list[str]), 1.0)
    if origin is dict:
        check(isinstance(value or {}, dict), "a mapping, like {name: 1.0}")
        return {str(name): coerce(f"{key}: {name}", value[name], args[1]) for name in value or {}}
    if kind is str:
        check(isinstance(value or "", str), "text (put it in quotes)")
        return str(value or "")

    word = value.strip().lower() if isinstance(value, str) else ""
    if origin is Literal:
        word = SYNONYMS.get(word, word)
        check(word in args, "one of " + ", ".join(args))
        return word
    if kind is bool:
        check(word in BOOLEANS, "true or false")
        return BOOLEANS[word]

    number = as_float(word)
    if kind is float:
        check(math.isfinite(number), "a finite number")
        return number
    check(number.is_integer() and abs(number) < 2**63, "a whole number")
    return int(word) if word.isdecimal() else int(number)  # a float would round a long seed


def as_float(value: Any) -> float:
    """NaN if it is no number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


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


# --------------------------------------------------------------------------------------------------
# --help


def describe(cls: type) -> list[tuple[str, str, str]]:
    """(key, default, meaning) for every key. The meaning is the comment beside or above it."""
    meanings = {}
    for base in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        fields = re.findall(r"^((?:    # .*\n)*)    (\w+): (.*)", inspect.getsource(base), re.M)
        for above, key, rest in fields:
            meanings[key] = " ".join(re.findall(r"  # (.*)", above + rest))
            if choices := re.search(r"Literal\[(.*?)\]", rest):
                meanings[key] += " (" + choices[1].replace('"', "") + ")"

    if lr_with_lora := getattr(cls, "lr_with_lora", 0):
        meanings["lr"] += f"; with LoRA, the default is {lr_with_lora:g}"

    rows = []
    for key, default in vars(cls()).items():
        shown = {"None": "null", "True": "true", "False": "false", "": "''"}
        rows.append((key, shown.get(str(default), str(default)), meanings[key]))
    return rows
