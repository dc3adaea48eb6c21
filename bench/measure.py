"""Time trainers a step at a time, in turn, and note their peak memory.

A shared machine's speed can drift by half within minutes. Taking turns makes every trainer meet the
same drift.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# Without these, glibc returns every large tensor to the system and faults it in again, which would
# slow TRL unfairly.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_MMAP_MAX_": "0"}


def end_turn() -> None:
    """A trainer calls this after each step. It sleeps until `take_turns` wakes it."""
    os.kill(os.getpid(), signal.SIGSTOP)


class TrainerFailed(Exception):
    """It crashed, or ran out of time. The message ends with its last output."""


class Trainer:
    """A process that calls `end_turn` after each step, and writes metrics.jsonl in `folder`."""

    def __init__(self, folder: Path, arguments: list[str], seconds: float = 3600) -> None:
        self.folder = folder
        self.arguments = arguments  # Python's
        self.seconds = seconds  # the most for all its turns together
        self.log = folder.with_suffix(".log")
        self.process: subprocess.Popen[bytes] | None = None
        self.turns: list[float] = []  # the seconds of each. The first includes starting up
        self.steps: list[dict[str, float]] = []  # its metrics, once it has ended
        self.process_mib = 0.0

    def take_turn(self) -> None:
        start = time.time()
        pid = self.wake()
        left = self.seconds - sum(self.turns)
        alarm = threading.Timer(left, os.kill, [pid, signal.SIGKILL])
        alarm.start()
        try:
            _, status, usage = os.wait4(pid, os.WUNTRACED)
        finally:
            alarm.cancel()
        self.turns.append(time.time() - start)
        if os.WIFSTOPPED(status):
            return
        if status:
            code = os.waitstatus_to_exitcode(status)  # -9 often means that memory ran out
            how = "ran out of time" if self.turns[-1] >= left else f"ended with status {code}"
            raise TrainerFailed(f"{self.folder.name} {how}:\n{self.log.read_text()[-3000:]}")
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        self.steps = [json.loads(line) for line in lines]
        self.process_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def wake(self) -> int:
        """Start the process, or let it go on. Returns its id."""
        if self.process:
            os.kill(self.process.pid, signal.SIGCONT)
        else:
            with self.log.open("w") as out:
                command, env = [sys.executable, *self.arguments], os.environ | ALLOCATOR
                self.process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=out, stderr=out)
        return self.process.pid

    def median(self, key: str) -> float:
        """Over the steps after the first, which warms up."""
        return statistics.median(step.get(key, 0) for step in self.steps[1:] or self.steps)

    @property
    def peak_mib(self) -> float:
        """Of the GPU if one was used, else of the process."""
        return self.steps[-1].get("gpu_mib") or self.process_mib

    @property
    def startup_seconds(self) -> float:
        return self.turns[0] - self.steps[0]["step_seconds"]


def take_turns(trainers: list[Trainer]) -> None:
    """Run them all to their ends. One runs at a time."""
    try:
        while waiting := [trainer for trainer in trainers if not trainer.steps]:
            for trainer in waiting:
                trainer.take_turn()
    finally:
        for trainer in trainers:  # after a failure, leave nothing asleep
            if trainer.process:
                trainer.process.kill()


def table_line(cells: list[Any]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |\n"


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "".join(map(table_line, [header, ["---"] * len(header), *rows]))


def fill_in(page: Path, parts: dict[str, str]) -> None:
    """Put each part between its marks in a page: <!-- name --> and <!-- end -->."""
    text = page.read_text()
    for name, part in parts.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        if mark:
            text = before + mark + part + rest[rest.index("<!-- end -->") :]
    page.write_text(text)
