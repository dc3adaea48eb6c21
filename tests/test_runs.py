"""The run folder, for every script: resuming, refusing, and surviving faults."""

import errno
import gc
import importlib
import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    REWARDED,
    ROOT,
    SCRIPTS,
    arguments,
    call,
    command,
    finish,
    lines,
    logged,
    outcome,
    refusal,
    run,
    write_rows,
)
from safetensors.torch import load_file

from plainloop.models import disk
from plainloop.models.messages import UserError
from plainloop.plumbing.run import ManagedRun

pytestmark = pytest.mark.slow

every_script = pytest.mark.parametrize("script", SCRIPTS)


@pytest.fixture
def data(tmp_path):
    rows = [{"prompt": f"a beep then a hum {i}", "answer": i} for i in range(5)]
    return f"data={write_rows(tmp_path / 'rows.jsonl', rows)}"


@every_script
def test_the_folder_holds_what_the_interface_names_and_every_mode_reads_it(
    script, data, tmp_path, capsys, monkeypatch
):
    run(script, tmp_path / "first", data, "save_every=1")
    folder = Path(shutil.move(tmp_path / "first", tmp_path / "moved"))
    monkeypatch.setenv("PLAINLOOP_CACHE", str(tmp_path / "empty"))
    assert logged(folder, "step") == [1, 2, 3, 4] and logged(folder, "step", "eval") == [0, 2, 4]
    assert (
        min(logged(folder, "grad_norm") + logged(folder, "step_seconds")) > 0
        and len(logged(folder, "loss")) == 4
    )
    assert len(list(folder.glob("checkpoints/*"))) in ((2, 3) if script == "reinforce" else (2,))
    assert all("prompt" in sample for sample in lines(folder / "samples.jsonl"))
    for mode in ("eval", "sample", "export"):
        call(script, folder / "config.yaml", f"mode={mode}")
    after = json.loads((folder / "report.json").read_text())["after"]
    scored = json.loads((folder / "eval.json").read_text())
    for name in ("weights", "step", "run_step", "data", "score", "keys"):
        del scored[name]
    assert scored == pytest.approx(after, abs=1e-5)
    assert (
        list(folder.glob("export/*.safetensors"))
        and "no finished run" not in capsys.readouterr().err
    )
    assert {path.name for path in tmp_path.glob("empty/*")} <= {
        "rows",
        "rows.lock",
    }  # no warm start


@every_script
def test_raising_steps_continues_and_other_changes_are_refused(script, data, tmp_path):
    run(script, tmp_path / "whole", data, "steps=6", "show_every=0")
    run(script, tmp_path / "run", data, "show_every=0")
    before = outcome(tmp_path / "run")
    assert "different seed, lr" in refusal(run, script, tmp_path / "run", data, "lr=0.5", "seed=1")
    assert "done 4 already" in refusal(run, script, tmp_path / "run", data, "steps=3")
    original = (tmp_path / "rows.jsonl").read_text()
    (tmp_path / "rows.jsonl").write_text(original.replace("hum", "hiss"))
    assert "different data" in refusal(run, script, tmp_path / "run", data)
    assert outcome(tmp_path / "run") == before
    (tmp_path / "elsewhere.jsonl").write_text(original)
    run(script, tmp_path / "run", f"data={tmp_path}/elsewhere.jsonl", "steps=6", "show_every=0")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@every_script
def test_mode_eval_scores_the_rows_that_were_asked_for_and_no_trained_ones(
    script, data, tmp_path, capsys
):
    config = run(script, tmp_path / "run", data).folder / "config.yaml"
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "a hiss", "answer": 1, "kind": "new"}])
    for word in (f"data={other}", "eval_size=4"):
        assert "use eval_data" in refusal(call, script, config, "mode=eval", word)
    call(script, config, "mode=eval", f"eval_data={other}")
    scored, after = (
        json.loads((tmp_path / "run" / name).read_text()) for name in ("eval.json", "report.json")
    )
    for name in ("weights", "step", "run_step", "data", "score", "keys"):
        del scored[name]
    assert scored != after["after"] and (script != "reinforce" or "accuracy/kind_new" in scored)


def test_a_continued_run_does_not_pass_off_its_earlier_results(tmp_path, monkeypatch, capsys):
    run("grpo", tmp_path)
    with (
        monkeypatch.context() as patch
    ):  # it stops after its last checkpoint, with no new report or final/
        patch.setattr(ManagedRun, "finish", lambda *_: {})
        run("grpo", tmp_path, "steps=6", "eval_every=0")
    call("grpo", tmp_path / "config.yaml", "mode=export")
    assert "last checkpoint" in capsys.readouterr().err
    run("grpo", tmp_path, "steps=6", "eval_every=0")
    assert (tmp_path / "export/model.safetensors").read_bytes() == outcome(tmp_path)[
        "model.safetensors"
    ]
    assert outcome(tmp_path)["after"] == {}


def test_another_value_gets_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = (
        "".join(word.replace("=", ": ", 1) + "\n" for word in arguments("grpo", "")[1:])
        + "task: lookup\n"
    )
    Path("x.yaml").write_text(settings)
    folders = [call("grpo", "x.yaml", *words).out_dir for words in ([], ["lr=0.1"], ["steps=5"])]
    assert folders == ["runs/x", "runs/x-lr=0.1", "runs/x-2"]
    assert (
        call("grpo", "x.yaml", "lr=0.1", "mode=sample", "temperature=0").folder.name == "x-lr=0.1"
    )
    Path("x.yaml").write_text(settings + "beta: 0.5")
    assert call("grpo", "x.yaml").out_dir == "runs/x-3"
    assert logged(Path("runs/x"), "step") == [1, 2, 3, 4]


def test_a_folder_of_other_files_or_of_a_live_run_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert (
        "not a plainloop run" in refusal(run, "grpo", tmp_path)
        and (tmp_path / "config.yaml").read_text() == "mine"
    )
    with disk.lock(tmp_path / "busy/.lock", wait=False):
        assert "another run" in refusal(run, "grpo", tmp_path / "busy")


@every_script
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:-3] + b"bad"],
    ids=["cut", "flipped"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(script, damage, data, tmp_path, capsys):
    newest = run(script, tmp_path / "run", data).run_folder.checkpoints().popitem()[1]
    before = outcome(tmp_path / "run")
    newest.write_bytes(damage(newest.read_bytes()))
    run(script, tmp_path / "run", data)
    shown = capsys.readouterr()
    assert (
        "is damaged" in shown.err
        and "at step 2 of 4" in shown.out
        and outcome(tmp_path / "run") == before
    )


@pytest.mark.parametrize("script", ["sft", "lm_dpo", "flow_dpo", "reinforce"])
def test_a_full_disk_at_each_write_loses_nothing(script, data, tmp_path, monkeypatch):
    words = [data, "eval_samples=1"] if script.startswith("flow") else [data]
    run(script, tmp_path / "whole", *words)
    for n in range(100):
        writes = iter(range(1000))

        def fsync(descriptor):
            if next(writes) == n:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                run(script, tmp_path / str(n), *words)
                break
            except (OSError, UserError) as error:
                assert "No space left" in str(error)
        gc.collect(1)
        assert not list((tmp_path / str(n)).rglob("*.new"))
        run(script, tmp_path / str(n), *words)
        assert outcome(tmp_path / str(n)) == outcome(tmp_path / "whole")
    assert 10 < n < 99


def weights(path):
    return {
        name: tensor
        for name, tensor in load_file(path).items()
        if name.startswith(("model/", "optimizer/"))
    }


@every_script
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_non_finite_gradient_never_reaches_the_weights(
    script, fault, data, tmp_path, monkeypatch, capsys
):
    module = importlib.import_module(script)
    good, sync = (
        weights(
            run(script, tmp_path / "run", data, "steps=2").run_folder.checkpoints().popitem()[1]
        ),
        module.sync_gradients,
    )
    monkeypatch.setattr(
        module, "sync_gradients", lambda params: sync(params) or params[0].grad.fill_(fault)
    )
    torch.testing.assert_close(
        weights(
            run(script, tmp_path / "run", data, "steps=3").run_folder.checkpoints().popitem()[1]
        ),
        good,
        rtol=0,
        atol=0,
    )
    assert (
        "step 3: the gradient is not finite" in capsys.readouterr().err
        and logged(tmp_path / "run", "grad_norm")[-1] is None
    )


@pytest.mark.parametrize("script", ["grpo", "flow_dpo", "flow_grpo", "reinforce"])
def test_a_step_with_no_signal_moves_nothing(script, tmp_path):
    (tmp_path / "r.py").write_text(
        "def f(prompts, trainer_state):\n"
        "    return [i * (trainer_state.global_step < 2) for i in range(len(prompts))]"
    )
    words = [f"rewards={{{tmp_path}/r.py:f: 1}}", "weight_decay=0.1"] + [
        "baseline=leave_one_out"
    ] * (script == "reinforce")
    early, late = list(run(script, tmp_path / "run", *words).run_folder.checkpoints().values())[-2:]
    assert any(name.startswith("optimizer/") for name in weights(early))
    torch.testing.assert_close(weights(early), weights(late), rtol=0, atol=0)


@pytest.mark.parametrize("script", REWARDED)
def test_a_run_that_never_had_a_signal_says_so_and_writes_no_final(script, data, tmp_path):
    words = [data, f"rewards={{{ROOT}/tests/rewards.py:constant: 1}}"] + [
        "baseline=leave_one_out"
    ] * (script == "reinforce")
    if script == "lm_dpo":
        assert "no signal" in refusal(run, script, tmp_path / "run", *words)
    else:
        assert "never a signal" in refusal(run, script, tmp_path / "run", *words)
    assert not (tmp_path / "run/final").exists()


def test_metrics_reach_wandb_offline(tmp_path, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run("grpo", tmp_path / "run", "wandb_project=test")
    wandb.teardown()
    recorded = next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    assert (
        b"eval/reward" in recorded
        and repr(logged(tmp_path / "run", "grad_norm")[-1]).encode() in recorded
    )


def test_any_run_folders_can_be_plotted(tmp_path):
    from plainloop.plumbing import plot

    run("grpo", tmp_path / "run")
    figure = plot.draw([tmp_path / "run"], ["reward"])
    assert list(figure.axes[0].lines[-1].get_ydata()) == logged(tmp_path / "run", "reward", "eval")


def test_a_plot_in_an_unknown_format_is_refused(tmp_path, monkeypatch):
    from plainloop.plumbing import plot

    write_rows(tmp_path / "metrics.jsonl", [{"step": 1, "split": "train", "loss": 1.0}])
    monkeypatch.setattr(sys, "argv", ["plot", str(tmp_path), "--out", f"{tmp_path}/x.html"])
    with pytest.raises(SystemExit, match="error: cannot write .*x.html.*png"):
        plot.main()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("shard", [False, True])
def test_no_gloo_thread_is_left_to_abort_the_exit(shard, data, tmp_path):
    (tmp_path / "job.py").write_text(
        f"import atexit, pathlib, sys; sys.path.insert(0, {str(ROOT)!r}); import grpo\n"
        "tasks = pathlib.Path('/proc/self/task')\n"
        "names = lambda: [path.read_text() for path in tasks.glob('*/comm')]\n"
        "atexit.register(lambda: print('threads:', names()))\n"
        "grpo.launch(grpo.main, grpo.Config)"
    )
    words = [data, f"shard={shard}", "beta=0.1", "steps=2"]
    job = [
        tmp_path / "job.py" if word == str(ROOT / "grpo.py") else word
        for word in command("grpo", tmp_path / "run", *words, ranks=1 + shard)
    ]
    assert "gloo" not in finish(job).stdout.split("threads:", 1)[1]


@pytest.mark.parametrize(
    ("script", "origin"), [("sft", "it was trained on"), ("grpo", "the model made")]
)
def test_a_shown_example_says_whose_text_it_is(script, origin, data, tmp_path, capsys):
    run(script, tmp_path / "run", data, "show_every=2")
    assert f"step 2, an example of what {origin}:" in capsys.readouterr().out
