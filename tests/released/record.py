"""Record what a release offers, for test_released.py to hold later code to.

Run it from the root of a checkout of that release:  python PATH/TO/record.py FOLDER

It writes the importable names with their parameters, the config keys with their defaults, and for
each script a very small run that stopped at step 2, with the results of going on to step 4.
"""

import ast
import dataclasses
import gc
import importlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

SCRIPTS = ["grpo", "lm_dpo", "flow_dpo", "reinforce"]
OWN_KEYS = {
    "grpo": ["width=8", "lora_rank=2", "lora_dropout=0.1", "beta=0.1", "lr=0.01"],
    "lm_dpo": ["width=8", "lr=0.01"],
    "flow_dpo": ["lora_rank=1", "lora_targets=[qkv]", "eval_samples=1", "lr=0.01"],
    "reinforce": ["width=8", "controller_width=4", "lr=0.01"],
}
ROWS = [{"prompt": f"a beep then a hum {i}", "answer": i} for i in range(5)]


def parameters(function):
    """[name, kind, default] for each parameter. A default is kept as its name or repr."""
    return [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else getattr(p.default, "__name__", repr(p.default)),
        ]
        for p in inspect.signature(function).parameters.values()
    ]


def defined_in(body):
    """The public names that these statements define."""
    names = []
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names += [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
    return [name for name in names if not name.startswith("_") or name == "__call__"]


def importable_names():
    """{"module:name": its parameters, or None if it is no function or class}"""
    found = {}
    for path in sorted(
        [*Path().glob("*.py"), *Path().glob("models/[a-z]*.py"), *Path().glob("tasks/[a-z]*.py")]
    ):
        if path.stem == "__main__":
            continue
        module = importlib.import_module(".".join(path.with_suffix("").parts))
        body = ast.parse(path.read_text()).body
        classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
        names = defined_in(body)
        if path.stem == "common":  # it also hands on what it imports from the project
            imports = [node for node in body if isinstance(node, ast.ImportFrom)]
            ours = [node for node in imports if node.module.startswith(("models", "tasks"))]
            names += [alias.name for node in ours for alias in node.names]
        for name in names:
            value = getattr(module, name)
            key = f"{module.__name__}:{name}"
            found[key] = parameters(value) if inspect.isfunction(value) else None
            if name not in classes:
                continue
            if "__init__" in vars(value) and not name.endswith("Config"):
                found[key] = parameters(value)
            for member in defined_in(classes[name].body):
                if inspect.isfunction(getattr(value, member, None)):
                    found[f"{key}.{member}"] = parameters(getattr(value, member))
                elif hasattr(value, member) and not name.endswith("Config"):
                    found[f"{key}.{member}"] = None
    return found


def write_table(path, table):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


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
    path = target / "run/config.yaml"  # the test fills these two places in
    text = path.read_text().replace(str(scratch), "$SCRATCH")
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
    write_table(target / "names.json", importable_names())
    configs = {script: importlib.import_module(script).Config() for script in SCRIPTS}
    write_table(target / "keys.json", {s: dataclasses.asdict(c) for s, c in configs.items()})
    with tempfile.TemporaryDirectory() as scratch:
        for script in SCRIPTS:
            record_run(script, Path(scratch), target / script)
        shutil.copy(Path(scratch, "rows.jsonl"), target)
