"""One command trains well, and a bad run says so."""

import importlib
import json
import shutil

import pytest
import torch
from helpers import ROOT, SCRIPTS, call, lines, logged, refusal, run, write_rows
from safetensors.torch import load_file
from test_released import copy_of
from test_rewards import reward_key

import grpo
import plainloop
import sft
from plainloop import common
from plainloop.plumbing.config import load_config
from plainloop.plumbing.health import Health

RATES = {"sft": (2e-5, 2e-4), "grpo": (1e-6, 2e-5)}
RATES |= dict.fromkeys(["lm_dpo", "kto"], (1e-6, 1e-5))
RATES |= dict.fromkeys(["distill", "reward_model"], (1e-5, 1e-4))
TICKETS = [{"text": f"the cat {i}", "team": "mat", "level": i % 3} for i in range(40)]


def report(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("script", RATES)
def test_a_real_models_defaults_follow_the_job(script, checkpoint, tmp_path):
    words = [f"model={checkpoint('llama')}", "data=rows.jsonl", f"out_dir={tmp_path}"]
    full, lora, shipped = (
        load_config(importlib.import_module(script).Config, more + words)
        for more in ([], ["lora_rank=8"], [f"{script}_hf"])
    )
    assert (full.lr, lora.lr, shipped.lr) == (*RATES[script], RATES[script][1])
    assert (full.lora_rank, full.export_dtype, shipped.task) == (0, "float32", "")
    for cfg in (full, shipped):
        assert cfg.epochs == (script not in ("grpo", "distill"))
        assert getattr(cfg, "max_length", None) is None and cfg.max_new_tokens >= 128


@pytest.mark.slow
def test_sft_then_grpo_with_no_config_keeps_the_adapter_and_the_prompt(
    checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    templates = {"prompt_template": "hello {text}", "completion_template": '{"a": "{team}{level}"}'}
    plainloop.run("sft", model=checkpoint("llama"), data=TICKETS, lora_rank=2, **templates)
    [first] = tmp_path.glob("runs/sft-*")
    shown = capsys.readouterr().out
    for told in ("cpu, dtype float32", "LoRA of rank 2", "lr 0.0002", "37 rows", "3 steps"):
        assert told in shown
    assert '[[{"a": "mat0"}<|end|>]]' in shown

    shutil.copytree(first / "final", "moved")  # it must not need its run folder

    def variety(texts):
        return [len(set(text)) for text in texts]

    keys = {"steps": 1, "max_new_tokens": 4, "out_dir": "two", "rewards": variety}
    result = plainloop.run("grpo", model="moved", data=TICKETS, **keys)
    shown = capsys.readouterr().out
    for told in ("keeping the prompt_template", "LoRA of rank 2", "lr 2e-05", "1 x variety"):
        assert told in shown
    assert lines(tmp_path / "two/samples.jsonl")[0]["prompt"].startswith("hello the cat")
    assert not {"accuracy", "pass@1"} & result["after"].keys()


def test_a_stored_runs_result_brings_its_prompt_keys_from_its_config(tmp_path):
    config = copy_of(ROOT / "tests/released/ea382a5/sft", tmp_path)
    config.write_text(config.read_text().replace("system_prompt: ''", "system_prompt: Be brief."))
    words = [f"model={config.parent}/final", f"out_dir={tmp_path}/next"]
    assert load_config(grpo.Config, words).system_prompt == "Be brief."


@pytest.mark.slow
def test_a_run_from_before_the_job_defaults_keeps_its_values(checkpoint, tmp_path):
    words = [f"model={checkpoint('llama')}", "task=spelling", f"out_dir={tmp_path}", "steps=1"]
    call("sft", *words, "lr=1e-5", "max_length=1024", "eval_every=0")
    record = json.loads((tmp_path / "run.json").read_text())
    del record["job_defaults"], record["keys"]["ignore_columns"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    cfg = load_config(sft.Config, words)
    assert (cfg.lr, cfg.max_length) == (1e-5, 1024)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.usefixtures("few_rows")
def test_best_holds_the_best_evaluations_weights(script, tmp_path, monkeypatch):
    scores = {0: 1.0, 2: 3.0, 4: 2.0}
    log = common.Run.log_evaluation

    def with_scripted_score(self, step, *args):
        monkeypatch.setattr(common, "score_of", lambda *_: scores[step])
        return log(self, step, *args)

    monkeypatch.setattr(common.Run, "log_evaluation", with_scripted_score)
    run(script, tmp_path / "two steps", "steps=2")
    folder = run(script, tmp_path / "run").folder
    assert report(folder)["best_step"] == 2
    names = [sorted(path.name for path in (folder / n).iterdir()) for n in ("best", "final")]
    assert names[0] == names[1]
    for mode in ("export", "eval", "sample"):
        call(script, folder, f"mode={mode}", "weights=best")
    expected = load_file(next(tmp_path.glob("two steps/final/*.safetensors")))
    torch.testing.assert_close(load_file(next(folder.glob("export/*.safetensors"))), expected)


def test_a_key_that_a_mode_would_ignore_is_refused(tmp_path):
    run("sft", tmp_path)
    for words in (["mode=export", "steps=2"], ["mode=eval", "lr=1"], ["mode=export", "top_p=0.5"]):
        assert f"would ignore {words[1][:2]}" in refusal(call, "sft", tmp_path, *words)
    assert "other modes" in refusal(call, "sft", tmp_path, "weights=best")
    run("sft", tmp_path, "mode=export")  # the command that trained it may be repeated


def test_the_verdict_says_when_the_model_got_better_or_worse(tmp_path, capsys):
    def rows(reply, first=0):
        made = [{"prompt": f"{reply[0]}{first + i}", "completion": reply} for i in range(12)]
        return write_rows(tmp_path / f"{reply}{first}.jsonl", made)

    words = [f"eval_data={rows('aaaaaaaaaaaa', 50)}", "steps=12", "eval_every=6", "warm_steps=0"]
    run("sft", tmp_path / "good", f"data={rows('aaaaaaaaaaaa')}", *words, "lr=0.02")
    assert "got better, beyond noise" in report(tmp_path / "good")["verdict"]
    run("sft", tmp_path / "bad", f"data={rows('bbbb')}", *words, f"model={tmp_path}/good/final")
    last = capsys.readouterr().out.splitlines()[-1]
    assert "got worse, beyond noise" in last and f"step 0, are in {tmp_path}/bad/best" in last


@pytest.mark.parametrize("lr", [3, 1e18])
def test_a_run_that_diverged_fails_and_writes_no_final(lr, tmp_path):
    assert "diverged" in refusal(run, "sft", tmp_path, f"lr={lr}", "steps=14", "warm_steps=60")
    assert not (tmp_path / "final").exists() and (tmp_path / "best").exists()
    assert "no final weights" in refusal(call, "sft", tmp_path, "mode=export")


def test_a_constant_reward_is_named_at_once_and_ends_the_run_early(tmp_path, capsys):
    words = [reward_key(tmp_path, "def f(texts): return [0] * len(texts)"), "eval_every=0"]
    words += ["steps=100", "warm_steps=60", "max_new_tokens=40"]
    assert "25 steps made no update" in refusal(run, "grpo", tmp_path / "run", *words)
    assert "step 1: rewards are tied" in capsys.readouterr().err


FINE = {"reward": 0.6, "tied_groups": 0.2, "distinct": 1, "length_capped": 0, "entropy": 1.0}
TIED = {"tied_groups": 1}


@pytest.mark.parametrize(
    ("later", "named"),
    [
        (TIED | {"reward": 0, "length_capped": 1}, "the updates did harm"),
        (TIED | {"reward": 1}, "solves these prompts"),
        (TIED | {"reward": 1, "accuracy": 0}, "yet the answers are wrong"),
        (TIED | {"distinct": 1 / 8}, "the same text"),
        (TIED | {"length_capped": 1}, "max_new_tokens=256"),
        (TIED, "Check the reward"),
        ({"entropy": 0.01}, "entropy has collapsed"),
    ],
)
def test_each_trouble_is_named_once_by_its_own_cause(later, named, capsys):
    health = Health({"updates": 1}, ["reward"], 1e-5, ROOT, grpo.Config())
    for step, metrics in enumerate([FINE, FINE, FINE | later, FINE | later], start=1):
        health.watch_step(step, metrics | {"grad_norm": 1}, [{"reward": 0}, {"reward": 1}])
    [warning] = capsys.readouterr().err.splitlines()
    assert "step 3" in warning and named in warning


@pytest.mark.slow
def test_tensorboard_gets_the_logged_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run("sft", tmp_path, "tensorboard=true")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx(logged(tmp_path, "loss"))


def test_a_run_that_is_best_at_its_last_step_says_to_train_on(tmp_path, capsys):
    run("sft", tmp_path, "warm_steps=0")
    assert json.loads((tmp_path / "report.json").read_text())["best_step"] == 4
    assert "more steps or epochs" in capsys.readouterr().out
