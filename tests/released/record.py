"""Record what a release offers, for test_released.py to hold later code to.

Run it from the root of a checkout of that release:  python PATH/TO/record.py FOLDER

It writes the defaults that each kind of command gets, and for each script a very small run that
stopped at step 2, with the results of going on to step 4.
"""

import dataclasses
import gc
import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

OWN_KEYS = {
    "sft": ["width=8", "lr=0.01"],
    "grpo": ["width=8", "lora_rank=2", "lora_dropout=0.1", "beta=0.1", "lr=0.01"],
    "lm_dpo": ["width=8", "lr=0.01"],
    "flow_dpo": ["lora_rank=1", "lora_targets=[qkv]", "eval_samples=1", "lr=0.01"],
    "flow_grpo": ["lora_rank=1", "lora_targets=[qkv]", "eval_samples=1", "lr=0.01"],
    "kto": ["width=8", "lr=0.01"],
    "reward_model": ["width=8", "lora_rank=2", "lr=0.01"],
    "distill": ["width=8", "lr=0.01"],
    "reinforce": ["width=8", "controller_width=4", "lr=0.01"],
}
ROWS = [{"prompt": f"a beep then a hum {i}", "answer": i} for i in range(5)]


def write_table(path, table):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def defaults(scratch):
    """{command: the config that it gets}, for a tiny model, a real one, and one under LoRA."""
    from plainloop.plumbing.config import load_config

    (scratch / "real").mkdir()
    (scratch / "real/config.json").write_text("{}")
    real = f"model={scratch}/real data=rows.jsonl"
    table = {}
    for script in OWN_KEYS:
        commands = ["seed=0"]
        commands += [] if "flow" in script else [real, f"{real} steps=5", f"model={scratch}/real"]
        commands += [] if "flow" in script or script == "reinforce" else [f"{real} lora_rank=8"]
        for command in commands:
            words = [*command.split(), f"out_dir={scratch}/unused"]
            keys = dataclasses.asdict(load_config(importlib.import_module(script).Config, words))
            keys = {key: value for key, value in keys.items() if key not in ("model", "out_dir")}
            table[f"{script} {command}".replace(str(scratch), "$SCRATCH")] = keys
    return table


def record_run(script, scratch, target):
    from helpers import call, run, write_rows

    folder = scratch / script
    words = [f"data={write_rows(scratch / 'rows.jsonl', ROWS)}", *OWN_KEYS[script]]
    run(script, folder, *words, "steps=2")
    gc.collect()
    call(script, folder / "config.yaml", "mode=eval")
    call(script, folder / "config.yaml", "mode=export")
    unneeded = shutil.ignore_patterns(".lock", "*-000*[0-9]", "export", "eval.json")  # wav folders
    shutil.copytree(folder, target / "run", ignore=unneeded)
    for path in (target / "run/config.yaml", target / "run/run.json"):
        text = path.read_text().replace(str(scratch), "$SCRATCH")  # the test fills these two in
        path.write_text(text.replace(str(Path.cwd()), "$ROOT"))
    shutil.copy(folder / "eval.json", target / "eval.json")

    from safetensors.torch import load_file

    exported = load_file(next(folder.glob("export/*.safetensors")))
    write_table(target / "export_norms.json", {k: v.norm().item() for k, v in exported.items()})
    call(script, folder / "config.yaml", "steps=4")
    shutil.copy(next(folder.glob("final/*.safetensors")), target / "resumed.safetensors")
    shutil.copy(folder / "report.json", target / "resumed_report.json")


if __name__ == "__main__":
    sys.path[:0] = [".", "tests"]
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_table(target / "defaults.json", defaults(Path(scratch)))
        for script in OWN_KEYS:
            record_run(script, Path(scratch), target / script)
        shutil.copy(Path(scratch, "rows.jsonl"), target)
