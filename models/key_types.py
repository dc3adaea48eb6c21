"""The types of config keys. A key is a field of a dataclass, and its comment is its --help."""

from typing import Annotated, TypeVar

T = TypeVar("T")
Names = str | list[str]  # one name or several. One is never in a list, and none is ""

# A field's type says which values it takes: (the rule in words, the rule).
Count = Annotated[int, ("a whole number, 1 or more", lambda v: v >= 1)]
Whole = Annotated[int, ("a whole number, 0 or more", lambda v: v >= 0)]
Positive = Annotated[float, ("a number above 0", lambda v: v > 0)]
NonNegative = Annotated[float, ("a number, 0 or more", lambda v: v >= 0)]
Fraction = Annotated[float, ("a number from 0 up to, but not including, 1", lambda v: 0 <= v < 1)]
Share = Annotated[float, ("a number above 0 and at most 1", lambda v: 0 < v <= 1)]

Steps = Annotated[
    int | float,
    ("a whole number, or a share from 0 to 1", lambda v: 0 <= v < 1 or v == abs(int(v))),
]

# It also says what kind of key it is. In training, a change to any key that is not "free" makes
# another run.
Free = Annotated[T, "free"]  # may change when a run is resumed
Training = Annotated[T, "free", "training"]  # the same, and the other modes have no use for it
Shaping = Annotated[T, "shaping"]  # decides a row's token ids, and so its place in the cache
Sampling = Annotated[T, "sampling"]  # in the other modes, another value still means the same run
File = Annotated[str, "path", "contents"]  # counts by its contents: it may move, but not change
Files = Annotated[Names, "path", "contents"]  # the same, for one source of rows or several
Weights = Annotated[str, "path"]  # a folder or a hub id
Template = Annotated[str, "path"]  # a .jinja file, a folder or a hub id
Code = Annotated[T, "path", "code"]  # may be file.py, file.py:name or package.module:name
