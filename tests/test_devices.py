"""Every script on a pretend GPU. This finds a tensor on the wrong device, and nothing else."""

import importlib
import re
import sys

import pytest
import torch
from helpers import ROOT, SCRIPTS, arguments, call, logged, refusal, run, write_rows
from pretend import pretend

from plainloop.plumbing import plugins
from plainloop.plumbing.config import load_config
from plainloop.plumbing.launch import run_main

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"a beep then a hum {i}", "answer": i} for i in range(5)]
    return f"data={write_rows(tmp_path / 'rows.jsonl', rows)}"


def on_device(kind, script, tmp_path, *words):
    """Train, resume and use every mode. The run on the CPU also makes the warm start."""
    run(script, tmp_path / "cpu", "steps=2", *words)
    with pretend(kind):
        run(script, tmp_path / "run", "steps=1", f"device={kind}", *words)
        run(script, tmp_path / "run", "steps=2", f"device={kind}", *words)
        for mode in ("eval", "sample", "export"):
            call(script, tmp_path / "run", f"mode={mode}")
    return [logged(tmp_path / name, "grad_norm")[0] for name in ("run", "cpu")]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_keeps_its_tensors_on_the_device(script, kind, data, tmp_path):
    ours, expected = on_device(kind, script, tmp_path, data)
    assert ours == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("grpo", "lora_dropout=0.1 beta=0.1 explore=true top_p=0.9 max_new_tokens=20"),
        ("grpo", "task=guess max_turns=2 optimizer=soap"),
        ("flow_dpo", "overlap_rewards=true sample_batch=2"),
        ("flow_grpo", "updates_per_rollout=2"),
    ],
)
@pytest.mark.usefixtures("few_rows")
def test_options_in_bfloat16(script, words, tmp_path):
    words = [*words.split(), "dtype=bfloat16", "lora_rank=2"]
    assert on_device("cuda", script, tmp_path, *words)[0] > 0


@pytest.mark.parametrize("name", ["qwen3", "sliding"])
def test_a_t4_trains_a_checkpoint_in_float32_on_either_path(
    name, checkpoint, tmp_path, monkeypatch
):
    # transformers' threads cannot see the pretence, so it loads onto the CPU and we move the model.
    monkeypatch.setattr("transformers.modeling_utils.check_and_set_device_map", lambda _: None)
    words = [f"model={checkpoint(name)}", "task=sums", "lora_rank=2", "beta=0.1", "warm_steps=null"]
    ours, expected = on_device("cuda", "grpo", tmp_path, *words, "max_new_tokens=12")
    assert ours == pytest.approx(expected, rel=1e-4) and ours > 0


def test_a_gpu_that_torch_has_no_kernels_for_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    with pretend("cuda", capability=(7, 0)):
        assert "no kernels for the Tesla V100" in refusal(run, "sft", tmp_path, "device=cuda")


MOVES = [
    (script, match.span())
    for script in SCRIPTS
    for match in re.finditer(r"\.to\((\w+\.)?device\)", (ROOT / f"{script}.py").read_text())
]


@pytest.mark.parametrize(("script", "span"), MOVES)
def test_taking_away_any_move_to_the_device_is_noticed(script, span, data, tmp_path):
    run(script, tmp_path / "cpu", data, "steps=1", "eval_every=0")
    source = (ROOT / f"{script}.py").read_text()
    (tmp_path / "mutant.py").write_text(source[: span[0]] + source[span[1] :])
    mutant = plugins.load_file(str(tmp_path / "mutant.py"), "script")
    cfg = load_config(mutant.Config, arguments(script, tmp_path / "run", data, "device=cuda"))
    with pretend("cuda"), pytest.raises(RuntimeError, match="device mismatch"):
        run_main(mutant.main, cfg)
    plugins.forget()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("name", ["gpu_check", "gpu_bench"])
def test_what_needs_a_gpu_says_why_it_skips(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    importlib.import_module(f"bench.{name}").main()
    assert "skipped: " in capsys.readouterr().out
