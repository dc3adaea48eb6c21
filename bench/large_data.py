"""What many rows cost before step 1. It writes two tables of docs/speed.md.

python -m bench.large_data [--against FOLDER]
python -m bench.large_data --sources [CHATS]

--against runs another checkout's first start at the same time, on the other core.
--sources compares two files with one of their joint size, in about a minute.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.measure import ROOT, fill_in, table
from bench.workloads import MODEL, WORDS

SFT = ["sft.py", "sft_hf", f"model={MODEL}", "rows_per_step=1", "lr_decay=none", "eval_every=0"]

UNBUFFERED = {"PYTHONUNBUFFERED": "1"}
HEADER = ["Chats", "First start, s", "Resume, s", "Peak MiB at first", "On resuming"]


def write_chats(path: Path, count: int, sentences: int) -> Path:
    """Two questions and two replies. With 7 sentences in each, a chat has about 300 tokens."""
    draw = random.Random(0)
    with path.open("w") as file:
        for n in range(count):
            messages = []
            for role in ("user", "assistant") * 2:
                text = " ".join(draw.choice(words) for _ in range(sentences) for words in WORDS)
                messages.append({"role": role, "content": f"{n}. {text}"})
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def cost(
    files: list[Path], steps: int, checkout: Path = ROOT, ranks: int = 0
) -> tuple[float, float]:
    """Of starting or resuming a run, on Linux: (processor seconds to its next step, peak MiB)."""
    data = files[0]
    named = data if len(files) == 1 else json.dumps(list(map(str, files)))
    folder = data.with_name(f"{data.stem}-{checkout.name}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), *SFT]
    command += [f"data={named}", f"steps={steps}", f"out_dir={folder}"]
    cache = folder.with_name(f"{folder.name}-cache")  # so that checkouts share no work
    env = os.environ | {"OMP_NUM_THREADS": "1", "PLAINLOOP_CACHE": str(cache)}
    start = time.time()
    process = subprocess.Popen(command, cwd=checkout, env=env | UNBUFFERED, stdout=subprocess.PIPE)
    spent = 0.0
    for line in process.stdout or []:
        if line.startswith((b"starting", b"resuming")):  # the last that it says before the step
            stat = Path(f"/proc/{process.pid}/stat").read_text().split()
            spent = (int(stat[13]) + int(stat[14])) / os.sysconf("SC_CLK_TCK")
            # torchrun's own processor time is not its ranks', so there we go by the clock.
            spent = time.time() - start if ranks else spent
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    return spent, usage.ru_maxrss / 1024


def cells(first: tuple[float, float], again: tuple[float, float]) -> list[str]:
    return [f"{first[0]:.1f}", f"{again[0]:.1f}", f"{first[1]:.0f}", f"{again[1]:.0f}"]


def one_file_and_two(count: int) -> str:
    """The same chats, in one file and then in its two halves."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        whole = write_chats(Path(name, "whole.jsonl"), count, 7)
        lines = whole.read_text().splitlines(keepends=True)
        halves = [Path(name, "first.jsonl"), Path(name, "second.jsonl")]
        halves[0].write_text("".join(lines[: count // 2]))
        halves[1].write_text("".join(lines[count // 2 :]))
        for label, files in {"one file": [whole], "two files": halves}.items():
            rows.append([f"{count:,} in {label}", *cells(cost(files, 1), cost(files, 2))])
            print(rows[-1], flush=True)
    return table(HEADER, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--sources", type=int, nargs="?", const=20_000, metavar="CHATS")
    args = parser.parse_args()
    if args.sources:
        return fill_in(ROOT / "docs/speed.md", {"sources": one_file_and_two(args.sources)})
    rows = []
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as other_core:
        sizes = [(100_000, 7, 0), (10_000, 7, 0), (1_000_000, 1, 2)]
        for count, sentences, ranks in sizes:
            data = write_chats(Path(name, f"{count}.jsonl"), count, sentences)
            if args.against and count == 100_000:
                theirs = other_core.submit(cost, [data], 1, args.against)
            if args.against and ranks:
                theirs.result()  # both cores are needed
            first, again = cost([data], 1, ranks=ranks), cost([data], 2, ranks=ranks)
            label = f"{count:,}" + (f" short ones, on {ranks} ranks" if ranks else "")
            rows.append([label, *cells(first, again)])
            print(rows[-1], flush=True)
        if args.against:
            print("the other checkout (processor seconds, peak MiB):", theirs.result())
    fill_in(ROOT / "docs/speed.md", {"rows": table(HEADER, rows)})


if __name__ == "__main__":
    main()
