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


def take_turns(jobs: dict[Path, list[str]]) -> list[dict[str, Any]]:
    """`jobs` is {the folder of a metrics.jsonl: Python's arguments}. One runs at a time."""
    processes: dict[Path, subprocess.Popen[bytes]] = {}
    results: dict[Path, dict[str, Any]] = {folder: {} for folder in jobs}
    try:
        while waiting := [folder for folder in jobs if "steps" not in results[folder]]:
            for folder in waiting:
                start, log, result = time.time(), folder.with_suffix(".log"), results[folder]
                if folder in processes:
                    os.kill(processes[folder].pid, signal.SIGCONT)
                else:
                    with log.open("w") as out:
                        command, env = [sys.executable, *jobs[folder]], os.environ | ALLOCATOR
                        processes[folder] = subprocess.Popen(
                            command, cwd=ROOT, env=env, stdout=out, stderr=out
                        )
                _, status, usage = os.wait4(processes[folder].pid, os.WUNTRACED)
                result.setdefault("first_turn", time.time() - start)
                if os.WIFSTOPPED(status):
                    continue
                if status:
                    sys.exit(f"{' '.join(jobs[folder])} failed:\n{log.read_text()[-3000:]}")
                result["steps"] = [
                    json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()
                ]
                result["startup"] = result["first_turn"] - result["steps"][0]["step_seconds"]
                result["peak_mib"] = usage.ru_maxrss / (
                    2**20 if sys.platform == "darwin" else 2**10
                )
    finally:
        for process in processes.values():  # after a failure, leave nothing asleep
            process.kill()
    return list(results.values())


def script_job(arguments: list[str], folder: Path) -> dict[Path, list[str]]:
    """One of our scripts, with no evaluation."""
    return {
        folder: [
            "-m",
            "bench.our_side",
            *arguments,
            f"out_dir={folder}",
            "eval_every=0",
            "show_every=0",
        ]
    }


def median(result: dict[str, Any], key: str) -> float:
    """Over the steps after the first, which warms up."""
    return statistics.median(step.get(key, 0) for step in result["steps"][1:] or result["steps"])


def peak(result: dict[str, Any]) -> float:
    """MiB: of the GPU if one was used, else of the process."""
    return result["steps"][-1].get("gpu_mib") or result["peak_mib"]


def table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"


def fill_in(page: Path, parts: dict[str, str]) -> None:
    """Put each part between its marks in a page: <!-- name --> and <!-- end -->."""
    text = page.read_text()
    for name, part in parts.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        if mark:
            text = before + mark + part + rest[rest.index("<!-- end -->") :]
    page.write_text(text)
