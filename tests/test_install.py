"""The package away from the checkout, and without the optional packages."""

import os
import shutil
import sys

import pytest
from helpers import ROOT, SCRIPTS, VARIED, arguments, finish, logged

pytestmark = pytest.mark.slow
EXTRAS = ["transformers", "peft", "trl", "diffusers", "pyarrow", "matplotlib", "wandb"]


def without(modules, program):
    return [
        sys.executable,
        "-c",
        f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n{program}",
    ]


def test_it_trains_when_installed_from_a_git_url(tmp_path):
    """pip builds a wheel from the URL and installs that."""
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
    finish(
        [site / "bin/plainloop", "grpo", *arguments("grpo", "run")],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert (tmp_path / "run/final/model.safetensors").exists()
    assert (
        str(site)
        in finish(
            [sys.executable, "-c", "import plainloop.__main__ as m; print(m.__file__)"], cwd=site
        ).stdout
    )


def test_the_tiny_demos_need_no_extra(tmp_path):
    runs = {script: arguments(script, tmp_path / script) for script in SCRIPTS}
    program = f"import common\nfor s, a in {runs!r}.items(): m = __import__(s); m.main(common.load_config(m.Config, a))"
    finish(without([*EXTRAS, "tokenizers", "huggingface_hub"], program), cwd=ROOT)
    assert all((tmp_path / script / "final").is_dir() for script in SCRIPTS)


def test_smollm2_trains_without_transformers(smol, tmp_path):
    words = [
        "grpo_hf",
        f"out_dir={tmp_path}",
        "steps=1",
        "prompts_per_step=1",
        "max_new_tokens=4",
        "eval_every=0",
        VARIED,
    ]
    finish(
        without(
            EXTRAS, f"import common, grpo; grpo.main(common.load_config(grpo.Config, {words!r}))"
        ),
        cwd=ROOT,
    )
    assert (
        logged(tmp_path, "grad_norm")[0] > 0
        and (tmp_path / "final/adapter_model.safetensors").exists()
    )
