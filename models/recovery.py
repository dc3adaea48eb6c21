"""Running out of memory is not the end of a run: halve the forward passes, and do the work again.

How a step is cut into passes changes its gradient only by rounding. So the second attempt gives
the gradient that the first would have.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from . import fast_path, memory, ranks, sharding, sizes
from .decoder import LM

Function = TypeVar("Function", bound=Callable[..., Any])


def retried_if_out_of_memory(function: Function) -> Function:
    """For a function that runs a model, one of its arguments, in the passes of `micro_batches`.

    A failed attempt's gradient is dropped. Each rank recovers by itself, so the function must not
    talk to the others. With shard=true, where every pass does, they all start over together.
    """

    @functools.wraps(function)
    def until_it_fits(*args: Any) -> Any:
        model = next(arg for arg in args if isinstance(arg, LM))
        while True:
            model.sizes.now = sizes.Pass()
            was_compiling = fast_path.switches.compiles
            try:
                result = function(*args)
                if model.is_sharded:
                    ranks.check_in()  # another rank may have failed after the last exchange
                return result
            except ranks.AnotherRankStartsOver:
                pass
            except Exception as error:
                if not make_room(model, error) and not spare_the_compiler(error, was_compiling):
                    raise
                if model.is_sharded:
                    ranks.check_in(ranks.STARTING_OVER)
            sharding.start_over(model)
            fast_path.switches.latest_graph = None  # its memory is of no use to a pass
            memory.release(model.device)

    return until_it_fits  # type: ignore[return-value]


def make_room(model: LM, error: Exception) -> bool:
    """Was it for want of memory? Then the next attempt has smaller passes."""
    if not memory.is_out_of_memory(error):
        return False
    if not sharding.can_start_over(model):
        tokens = max(model.sizes.now.tokens // 2, 1)
        raise memory.DoesNotFit(f"out of memory. Set micro_tokens={tokens}") from None
    return sizes.shrink_pass(model)


def spare_the_compiler(error: Exception, was_compiling: bool) -> bool:
    """Was torch.compile at fault? Then the next attempt does without it."""
    if fast_path.switches.compiles and fast_path.is_compiler_error(error):
        fast_path.stop_compiling(error)
        return True
    # It gave up in mid-pass, so a block that ran compiled was recomputed as written.
    has_given_up = was_compiling and not fast_path.switches.compiles
    return has_given_up and type(error).__name__ == "CheckpointError"
