"""What many rows cost before step 1. It writes a table of docs/speed.md.

python -m bench.large_data [--against FOLDER]

--against runs another checkout's first start at the same time, on the other core.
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


def cost(data: Path, steps: int, checkout: Path = ROOT, ranks: int = 0) -> tuple[float, float]:
    """Of starting or resuming a run, on Linux: (processor seconds to its next step, peak MiB)."""
    folder = data.with_name(f"{data.stem}-{checkout.name}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(torchrun if ranks else []), *SFT]
    command += [f"data={data}", f"steps={steps}", f"out_dir={folder}"]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PLAINLOOP_CACHE": str(data.with_name("cache"))}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path)
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(1) as other_core:
        sizes = [(100_000, 7, 0), (10_000, 7, 0), (1_000_000, 1, 2)]
        for count, sentences, ranks in sizes:
            data = write_chats(Path(name, f"{count}.jsonl"), count, sentences)
            if args.against and count == 100_000:
                theirs = other_core.submit(cost, data, 1, args.against)
            if args.against and ranks:
                theirs.result()  # both cores are needed
            first, again = cost(data, 1, ranks=ranks), cost(data, 2, ranks=ranks)
            label = f"{count:,}" + (f" short ones, on {ranks} ranks" if ranks else "")
            rows.append(
                [label, f"{first[0]:.1f}", f"{again[0]:.1f}", f"{first[1]:.0f}", f"{again[1]:.0f}"]
            )
            print(rows[-1], flush=True)
        if args.against:
            print("the other checkout (processor seconds, peak MiB):", theirs.result())
    header = ["Chats", "First start, s", "Resume, s", "Peak MiB at first", "On resuming"]
    fill_in(ROOT / "docs/speed.md", {"rows": table(header, rows)})


if __name__ == "__main__":
    main()
