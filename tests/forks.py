"""Processes that are forked from one that has imported torch, which spares each of them seconds.

They are still processes of their own, and ranks still talk over gloo. Tests of how a job starts or
exits run Python and torchrun afresh.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

SERVER = multiprocessing.get_context("forkserver")
# Every optimizer imports the first of these.
SERVER.set_forkserver_preload(["torch._dynamo", "torch.distributed.nn", "torch.distributed.run"])
TORCHRUN = ["-m", "torch.distributed.run", "--start-method=fork", "--run-path"]


def become(words, environment, logs):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, log in enumerate(logs, start=1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    gc.freeze()  # or it would walk, and so copy, all that has been imported
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__")
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def forked(*commands, code=0):
    """Run `python WORDS` for each list of words, side by side. Returns their stdout and stderr."""
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        logs = [out.name, err.name]
        jobs = [(list(map(str, words)), dict(os.environ), logs) for words in commands]
        processes = [SERVER.Process(target=become, args=job) for job in jobs]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(400)
            codes = {process.exitcode for process in processes}
        finally:
            for process in filter(SERVER.Process.is_alive, processes):
                process.terminate()
        stdout, stderr = (Path(log).read_text() for log in logs)
    assert codes == {code}, stdout[-2000:] + stderr[-4000:]
    return SimpleNamespace(stdout=stdout, stderr=stderr)
