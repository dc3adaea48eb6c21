"""The two promises: programs written against a release work, and what they stored opens.

tests/released/ holds a folder for each release, written by record.py. Never edit one.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import shutil

import pytest
import torch
from helpers import ROOT, call, logged
from released.record import parameters
from safetensors.torch import load_file

RELEASE = ROOT / "tests/released/ea543df"
KEYS = json.loads((RELEASE / "keys.json").read_text())
NAMES = json.loads((RELEASE / "names.json").read_text())
MODULES = sorted({name.split(":")[0] for name in NAMES})
every_script = pytest.mark.parametrize("script", KEYS)


@pytest.mark.parametrize("module", MODULES)
def test_released_names_import_and_take_the_same_arguments(module):
    for name, released in NAMES.items():
        if not name.startswith(module + ":"):
            continue
        path = name.split(":")[1].split(".")
        value = functools.reduce(getattr, path, importlib.import_module(module))
        if released is None:
            continue
        now = list(inspect.signature(value).parameters.values())
        kept = parameters(value)
        for place, (parameter, kind, default) in enumerate(released):
            same = (
                kept[place]
                if kind.startswith("POSITIONAL")
                else next(k for k in kept if k[1] == kind)
            )
            assert same[:2] == [parameter, kind], name
            assert default is None or same[2] == default, name
        added = [p for p in now if p.name not in [parameter for parameter, _, _ in released]]
        assert all(p.default is not p.empty or "VAR" in p.kind.name for p in added), name


@every_script
def test_released_keys_keep_their_defaults(script):
    now = dataclasses.asdict(importlib.import_module(script).Config())
    assert {key: now[key] for key in KEYS[script]} == KEYS[script]


def stored_run(script, tmp_path):
    """A copy of the run folder that the release wrote. Returns its config."""
    shutil.copy(RELEASE / "rows.jsonl", tmp_path)
    config = shutil.copytree(RELEASE / script / "run", tmp_path / script) / "config.yaml"
    config.write_text(
        config.read_text().replace("$SCRATCH", str(tmp_path)).replace("$ROOT", str(ROOT))
    )
    return config


def assert_same_metrics(now, released):
    assert {key: now[key] for key in released} == pytest.approx(released, rel=1e-3, abs=1e-4)


@every_script
def test_a_stored_run_resumes_to_the_released_result(script, tmp_path):
    folder = call(script, stored_run(script, tmp_path), "steps=4").folder
    assert logged(folder, "step") == [1, 2, 3, 4]
    # Another processor rounds differently. One step moves a weight by about 1e-2.
    torch.testing.assert_close(
        load_file(next(folder.glob("final/*.safetensors"))),
        load_file(RELEASE / script / "resumed.safetensors"),
        atol=2e-4,
        rtol=0,
    )
    released = json.loads((RELEASE / script / "resumed_report.json").read_text())
    report = json.loads((folder / "report.json").read_text())
    assert report["updates"] == released["updates"] == 4
    assert_same_metrics(report["before"], released["before"])
    assert_same_metrics(report["after"], released["after"])


@every_script
def test_a_stored_run_evaluates_and_exports(script, tmp_path, capsys):
    config = stored_run(script, tmp_path)
    for mode in ("eval", "sample", "export"):
        folder = call(script, config, f"mode={mode}").folder
    assert "no finished run" not in capsys.readouterr().err
    assert_same_metrics(
        *(json.loads((f / "eval.json").read_text()) for f in (folder, RELEASE / script))
    )
    exported = load_file(next(folder.glob("export/*.safetensors")))
    norms = json.loads((RELEASE / script / "export_norms.json").read_text())
    assert {name: t.norm().item() for name, t in exported.items()} == pytest.approx(norms, rel=1e-5)
