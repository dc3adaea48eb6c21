"""What users stored with a release opens in every later one.

tests/released/ holds a folder for each release, written by record.py. Never edit one.
"""

import json
import runpy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, call, logged
from safetensors.torch import load_file

from plainloop.models import sampler

STORED = sorted(path.parent for path in ROOT.glob("tests/released/*/*/run"))
FIRST = ROOT / "tests/released/ea543df"
every_run = pytest.mark.parametrize("stored", STORED, ids=lambda p: f"{p.parent.name}-{p.name}")
CHANGED_DEFAULTS = {"micro_batch", "sample_batch"}  # each is in CHANGELOG.md
OLDER_SAMPLER = ("ea543df", "ea382a5")


def test_every_kind_of_command_keeps_its_defaults(tmp_path):
    """Those of a real model, with and without LoRA, as well as a tiny model's."""
    now = runpy.run_path(str(ROOT / "tests/released/record.py"))["defaults"](tmp_path)
    for command, keys in json.loads(
        (ROOT / "tests/released/7ecea32/defaults.json").read_text()
    ).items():
        assert {key: now[command][key] for key in keys} == keys, command

    # The first two releases had one set of defaults, which a tiny model still gets.
    for release in OLDER_SAMPLER:
        released = json.loads((ROOT / f"tests/released/{release}/keys.json").read_text())
        for script, keys in released.items():
            today = now[f"{script} seed=0"]
            changed = {key for key in keys.keys() - {"model", "out_dir"} if today[key] != keys[key]}
            assert changed <= CHANGED_DEFAULTS


def use_older_random_numbers(monkeypatch):
    """Two releases drew a row's clocks from its generator, for 16 tokens at a time. With those
    numbers in place of the hash, all else must give the very results that they recorded.
    """
    generators, drawn, generate = [], {}, sampler.generate

    def numbered(rng):
        row = len(generators)
        generators.append(rng)
        return SimpleNamespace(integers=lambda _: row)

    def clocks(rows, t, size):
        for row in rows.tolist() if t % 16 == 0 else []:
            drawn[row] = generators[row].standard_exponential((16, 2, size), np.float32)
        return torch.tensor(np.stack([drawn[row][int(t) % 16] for row in rows.tolist()]))

    def generate_numbered(model, tokenizer, prompts, rngs, *rest, **options):
        return generate(model, tokenizer, prompts, list(map(numbered, rngs)), *rest, **options)

    monkeypatch.setattr(sampler, "clocks", clocks)
    monkeypatch.setattr(sampler, "generate", generate_numbered)


@pytest.fixture
def as_released(stored, monkeypatch):
    if stored.parent.name in OLDER_SAMPLER:
        use_older_random_numbers(monkeypatch)


def copy_of(stored, tmp_path):
    """A copy of the run folder that the release wrote. Returns its config."""
    shutil.copy(stored.parent / "rows.jsonl", tmp_path)
    config = shutil.copytree(stored / "run", tmp_path / stored.name) / "config.yaml"
    for path in (config, config.with_name("run.json")):
        text = path.read_text().replace("$SCRATCH", str(tmp_path))
        path.write_text(text.replace("$ROOT", str(ROOT)))
    return config


def assert_same_metrics(now, released):
    released.pop("margin_se", None)  # it took the two rows of one prompt for independent
    assert {key: now[key] for key in released} == pytest.approx(released, rel=1e-3, abs=1e-4)


@every_run
def test_a_stored_run_resumes_to_the_released_result(stored, as_released, tmp_path):
    folder = call(stored.name, copy_of(stored, tmp_path), "steps=4").folder
    assert logged(folder, "step") == [1, 2, 3, 4]
    # Another processor rounds differently. One step moves a weight by about 1e-2.
    torch.testing.assert_close(
        load_file(next(folder.glob("final/*.safetensors"))),
        load_file(stored / "resumed.safetensors"),
        atol=2e-4,
        rtol=0,
    )
    released = json.loads((stored / "resumed_report.json").read_text())
    report = json.loads((folder / "report.json").read_text())
    assert report["updates"] == released["updates"] == 4
    assert_same_metrics(report["before"], released["before"])
    assert_same_metrics(report["after"], released["after"])


@every_run
def test_a_stored_run_evaluates_and_exports(stored, as_released, tmp_path, capsys):
    config = copy_of(stored, tmp_path)
    for mode in ("eval", "sample", "export"):
        folder = call(stored.name, config, f"mode={mode}").folder
    assert "no finished run" not in capsys.readouterr().err
    assert_same_metrics(*(json.loads((f / "eval.json").read_text()) for f in (folder, stored)))
    exported = load_file(next(folder.glob("export/*.safetensors")))
    norms = json.loads((stored / "export_norms.json").read_text())
    assert {name: t.norm().item() for name, t in exported.items()} == pytest.approx(norms, rel=1e-5)
