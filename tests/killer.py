"""python killer.py SCRIPT FOLDER [key=value ...]: for each n, SIGKILL a run at its nth write and run it again.

Each attempt is a forked process, which spares it the seconds that importing torch takes.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401
from helpers import run

script, folder, *words = sys.argv[1:]


def attempt(n, kill_at):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.environ["PLAINLOOP_CACHE"], writes = (
        f"{folder}/cache{n}",
        itertools.count(),
    )  # so the warm start is hit too
    os.fsync = lambda _: next(writes) == kill_at and os.kill(os.getpid(), signal.SIGKILL)
    run(script, Path(folder, f"run{n}"), *words)
    os._exit(0)


for n in itertools.count(
    0, 3 if script == "flow_dpo" else 1
):  # most of flow_dpo's writes are wav files
    if (code := attempt(n, n)) == 0:
        break
    assert code == -signal.SIGKILL and attempt(n, -1) == 0
