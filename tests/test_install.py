"""The package away from the checkout, and without the optional packages."""

import os
import shutil
import sys

import pytest
from helpers import ROOT, SCRIPTS, arguments, finish, logged

pytestmark = pytest.mark.slow
EXTRAS = ["transformers", "peft", "trl", "diffusers", "pyarrow", "matplotlib", "wandb"]


def without(modules, program):
    return [
        sys.executable,
        "-c",
        f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n{program}",
    ]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The package, installed from a git URL. pip builds a wheel from that, and installs it."""
    tmp_path = tmp_path_factory.mktemp("installed")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"),
    )
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "x"],
    ):
        finish(["git", *words], cwd=source)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    finish([*pip, "--target", site, f"git+file://{source}"])
    shutil.rmtree(source)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"plainloop", "bin"}
    return site


def test_the_command_runs_an_edited_copy_and_plots(site, tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    (tmp_path / "common.py").write_text("raise ValueError('this is not the one')")
    edited = (ROOT / "grpo.py").read_text().replace('{"loss": loss,', '{"mine": 7, "loss": loss,')
    (tmp_path / "my_grpo.py").write_text(edited)
    finish([site / "bin/plainloop", "my_grpo.py", *arguments("grpo", "run")], **options)
    assert logged(tmp_path / "run", "mine") == [7] * 4
    finish([sys.executable, "-m", "plainloop", "grpo", "run", "mode=export"], **options)
    assert (tmp_path / "run/export/model.safetensors").exists()
    finish([site / "bin/plainloop", "plot", "run", "--keys", "mine"], **options)
    assert (tmp_path / "runs/plot.png").read_bytes().startswith(b"\x89PNG")


FROM_PYTHON = """
import json, pathlib, signal, sys
import common, models  # this project's own
import plainloop
from plainloop.grpo import grpo_loss
from plainloop.models.lora import add_lora

assert plainloop.__file__.startswith(SITE) and grpo_loss.__module__ == "plainloop.grpo"
keys = dict(steps=2, width=16, layers=1, warm_steps=5, eval_size=4, max_new_tokens=4)
handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

def variety(texts):
    return [len(set(text)) for text in texts]

report = plainloop.run("grpo", "grpo_char", rewards={variety: 2}, out_dir="a", **keys)
assert report == json.loads(pathlib.Path("a/report.json").read_text())
assert report["after"]["reward"] == 2 * report["after"]["reward/variety"] > 0
assert plainloop.run("grpo", "a", rewards={variety: 2}, steps=3)["step"] == 3
assert len(plainloop.run("grpo", "a", mode="sample", prompt="1 + 1: {x}")["samples"]) == 1

for value in (1, 2):  # a file that is edited between two runs, and its neighbour
    pathlib.Path("helper.py").write_text(f"VALUE = {value}")
    source = "import helper, models\\ndef f(texts): return [helper.VALUE * models.X] * len(texts)"
    pathlib.Path("r.py").write_text(source)
    metrics = plainloop.run("grpo", "a", mode="eval", rewards={"r.py:f": 1})
    assert metrics["reward"] == 10 * value

try:
    plainloop.run("grpo", "grpo_char", rewards=lambda texts: 1 / 0, out_dir="b", **keys)
except plainloop.UserError as error:
    kept = error  # as a notebook keeps it, with the frames that held the lock
assert "ZeroDivisionError" in str(kept)
plainloop.run("grpo", "grpo_char", rewards=[variety], out_dir="b", **keys)
for script in ("sft", "lm_dpo", "flow_dpo", "flow_grpo", "reinforce"):
    __import__(f"plainloop.{script}")
assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
assert sys.modules["models"] is models and sys.modules["common"] is common
assert not {"plumbing", "tasks", "inputs"} & set(sys.modules)
"""


def test_from_python_in_a_project_that_has_its_own_models_and_common(site, tmp_path):
    (tmp_path / "common.py").touch()
    (tmp_path / "models.py").write_text("X = 10")
    program = FROM_PYTHON.replace("SITE", repr(str(site)))
    env = os.environ | {"PYTHONPATH": str(site)}
    finish([sys.executable, "-c", program], cwd=tmp_path, env=env)


def test_the_tiny_demos_need_no_extra(tmp_path):
    runs = {script: arguments(script, tmp_path / script) for script in SCRIPTS}
    program = f"from plainloop.plumbing.config import load_config\nfor s, a in {runs!r}.items():\n"
    program += "    m = __import__(s); m.main(load_config(m.Config, a))"
    finish(without([*EXTRAS, "tokenizers", "huggingface_hub"], program), cwd=ROOT)
    assert all((tmp_path / script / "final").is_dir() for script in SCRIPTS)
