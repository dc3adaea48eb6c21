"""This process among the others that torchrun started, and how they hear that one has failed.

A rank that waits for a message from one that has failed would wait for ever. So before they
exchange anything, the ranks `check_in`.
"""

import torch
import torch.distributed as dist

from .messages import UserError

# A rank that cannot come to the next `gather` or `check_in` sends one of these there instead.
STARTING_OVER = 1 << 61
FAILED = 1 << 62


class AnotherRankFailed(UserError):
    """This rank is fine. The one that is not says why."""

    def __init__(self) -> None:
        super().__init__("another rank has stopped")


class AnotherRankStartsOver(Exception):
    """It ran out of memory in a pass that the ranks make together, so all must make it again."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def check_in(number: int = 0) -> int:
    """Wait for the other ranks, and return the largest of their numbers if all is well."""
    if not dist.is_initialized():
        return number
    answer = largest(number)
    if answer == FAILED:
        raise AnotherRankFailed()
    if answer == STARTING_OVER and number != STARTING_OVER:
        raise AnotherRankStartsOver
    return answer


def largest(number: int) -> int:
    """The largest of the ranks' numbers."""
    tensor = torch.tensor(number)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)
