"""Two ways to run the same code faster on a GPU. If either fails, the code runs as it is written.

`compiled` hands a function to torch.compile, which fuses its small operations into a few kernels.
That takes half a minute at first, and a C++ compiler.

`record` makes a CUDA graph. A decoding step is a thousand small operations, and a GPU does each
faster than Python can launch it. A graph records the launches once, and replays them all with one
call. It replays nothing else, so a step must obey two rules: write only into tensors that exist
already, and never ask the device for a value. Recording needs no compiler, and almost no time.
"""

import contextlib
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .memory import is_out_of_memory

Function = TypeVar("Function", bound=Callable[..., Any])
log = logging.getLogger("plainloop")


@dataclass
class Switches:
    compiles: bool = False
    records: bool = True
    # The models on which the sampler has compared these settings with the eager step.
    checked: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    latest_graph: Any = None  # a new graph takes over its memory; else each would take more
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)  # closed by `using`


switches = Switches()


@contextlib.contextmanager
def using(compiles: bool, records: bool) -> Iterator[None]:
    """Set the switches for the length of a run, or of a part of one."""
    before = dict(vars(switches))
    vars(switches).update(vars(Switches(records=records)))
    try:
        with switches.undo, warnings.catch_warnings():
            # The compiler remarks on its own choices, and a user can do nothing about them.
            warnings.filterwarnings("ignore", module=r"torch\._inductor")
            if compiles:
                start_compiling()
            yield
    finally:
        vars(switches).update(before)


def start_compiling() -> None:
    switches.compiles = True
    switches.checked.clear()
    # A function is compiled anew for the policy, the reference and the sampler, and once more when
    # it sees that the number of tokens varies. The usual limit is 8 versions.
    switches.undo.enter_context(torch._dynamo.config.patch(recompile_limit=64))


def stop_compiling(error: BaseException) -> None:
    switches.compiles = False
    log.warning(f"torch.compile failed, so the run goes on without it: {in_brief(error)}")


def stop_recording(error: BaseException) -> None:
    switches.records = False
    switches.latest_graph = None
    log.warning(f"recording a CUDA graph failed, so sampling goes on eagerly: {in_brief(error)}")


def stop_both(reason: str) -> None:
    switches.compiles = False
    switches.records = False
    switches.latest_graph = None
    log.warning(f"{reason}, so the run goes on eagerly")


def in_brief(error: BaseException) -> str:
    return " ".join(str(error).split("\n\n")[0].split())[:200] or type(error).__name__


# --------------------------------------------------------------------------------------------------
# torch.compile


def compiled(function: Function) -> Function:
    """Mark a function as worth compiling. It must change nothing, since it may be run again."""

    @functools.wraps(function)
    def either_way(*args: Any) -> Any:
        if not switches.compiles:
            return function(*args)
        try:
            return through_compiler(function)(*args)
        except Exception as error:
            # Activation checkpointing raises an error of its own when it has recomputed enough.
            if is_out_of_memory(error) or type(error).__module__ == "torch.utils.checkpoint":
                raise
            result = function(*args)  # if this fails too, the compiler was not at fault
            stop_compiling(error)
            return result

    return either_way  # type: ignore[return-value]


@functools.cache
def through_compiler(function: Function) -> Callable[..., Any]:
    return torch.compile(function)


def is_compiler_error(error: BaseException) -> bool:
    """A backward pass is compiled when it first runs, which is outside `compiled`."""
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


# --------------------------------------------------------------------------------------------------
# CUDA graphs


def record(step: Callable[[], None]) -> Callable[[], None]:
    """A function that launches what `step` does. Recording launches nothing."""
    # torch.cuda.graph() would do, but it hands all of PyTorch's idle memory back to the driver each
    # time, and the next training pass must then ask for it anew. Do that only if room is short.
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    if free < total / 4:
        torch.cuda.empty_cache()

    graph = torch.cuda.CUDAGraph()
    pool = switches.latest_graph.pool() if switches.latest_graph else None
    with torch.cuda.stream(side_stream(torch.cuda.current_device())):
        # "thread_local" lets other threads, such as NCCL's, go on using the GPU meanwhile.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    switches.latest_graph = graph
    return graph.replay


@functools.cache
def side_stream(device: int) -> Any:
    """The default stream cannot be recorded, and graphs share memory only within one stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def forbidding_syncs() -> Iterator[None]:
    """Asking the GPU for a value raises an error in here. While recording, it would upset CUDA."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")  # "is a prototype feature"
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
