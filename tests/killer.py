"""python killer.py SCRIPT FOLDER [key=value ...]

For each n, SIGKILL a run at its nth write, and run it again.

The run that is killed is a forked process, which spares it the seconds that the imports take.
"""

import gc
import itertools
import os
import signal
import sys
from pathlib import Path

from helpers import run

script, folder, *words = sys.argv[1:]
run(script, Path(folder, "rehearsal"), *words)  # so that no attempt has anything left to import
gc.freeze()
os.fsync = lambda descriptor: None  # a kill loses nothing that the kernel has


def attempt(n):
    os.environ["PLAINLOOP_CACHE"] = f"{folder}/cache{n}"  # so that the warm start is hit too
    out_dir = Path(folder, f"run{n}")
    if not list(out_dir.glob("checkpoints/step-00000004*")):
        run(script, out_dir, *words, "steps=2")
    run(script, out_dir, *words)


def is_killed(n):
    """False once the run has fewer writes than that."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    writes = itertools.count()

    def count_a_write(path):
        # Most of a flow script's writes are wav files, which are all alike.
        if ".wav" not in str(path) or ("prompt0-sample0" in str(path)):
            if next(writes) == n:
                os.kill(os.getpid(), signal.SIGKILL)

    # A kill just before each rename meets every state that the folder can be left in.
    replace = Path.replace
    Path.replace = lambda source, target: count_a_write(target) or replace(source, target)
    attempt(n)
    os._exit(0)


for n in itertools.takewhile(is_killed, itertools.count()):
    attempt(n)
