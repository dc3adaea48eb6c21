"""The libraries' global settings that a run changes, put back when it ends.

plainloop.run shares its process with a notebook or a program, which must find them as it left them.
"""

import csv
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def restoring_globals() -> Iterator[None]:
    with ExitStack() as undo:  # it makes these calls at the end, the last one first
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.manual_seed, torch.initial_seed())  # for a GPU that is not yet in use
        undo.callback(csv.field_size_limit, csv.field_size_limit())
        undo.callback(set_progress_bars, progress_bars())
        yield


# These two are optional and slow to import, so we look at them only if something else has done so.
HUB = "huggingface_hub.utils.tqdm"
TRANSFORMERS = "transformers.utils.logging"


def progress_bars() -> dict[str, bool]:
    """Whether each library shows its bars."""
    shown = {}
    if hub := sys.modules.get(HUB):
        shown[HUB] = not hub.are_progress_bars_disabled()
    if transformers := sys.modules.get(TRANSFORMERS):
        shown[TRANSFORMERS] = transformers.is_progress_bar_enabled()
    return shown


def set_progress_bars(shown: dict[str, bool]) -> None:
    """A library that is not in `shown` gets the setting that it would have had when imported."""
    hub = sys.modules.get(HUB)
    transformers = sys.modules.get(TRANSFORMERS)
    if not hub:
        return
    hub_shows = shown.get(HUB, not hub.HF_HUB_DISABLE_PROGRESS_BARS)
    transformers_shows = shown.get(TRANSFORMERS, hub_shows)

    # transformers goes first, since it sets the hub's too.
    if transformers and progress_bars()[TRANSFORMERS] != transformers_shows:
        if transformers_shows:
            transformers.enable_progress_bar()
        else:
            transformers.disable_progress_bar()
    if progress_bars()[HUB] != hub_shows:
        if hub_shows:
            hub.enable_progress_bars()
        else:
            hub.disable_progress_bars()
