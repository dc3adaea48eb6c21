"""From encoded rows to the plain examples that a training loop takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from plainloop.common import Example
from plainloop.inputs.row import Row

T = TypeVar("T")


class OnDemand(Sequence[T]):
    """A list whose items are made when they are asked for. A large dataset stays on disk."""

    def __init__(self, length: int, make: Callable[[int], T]) -> None:
        self.length = length
        self.make = make

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, place: Any) -> Any:
        return self.make(range(self.length)[place])


def as_example(row: Row, weight: float = 1.0) -> Example:
    return Example(row.prompt_ids, row.replies, row, weight, row.loss_masks)


def examples_of(rows: Sequence[Row]) -> Sequence[Example]:
    return OnDemand(len(rows), lambda i: as_example(rows[i]))
