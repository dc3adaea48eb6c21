"""Which run a command with no out_dir means. A run is its keys, its data and its first weights."""

import importlib
import json
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, arguments, call, logged, outcome, refusal, write_rows
from test_released import STORED, copy_of
from test_rewards import reward_key

import plainloop
import sft
from plainloop.models.messages import UserError
from plainloop.plumbing.config import load_config

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_rows")]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*words):
    return call("sft", *arguments("sft", "", *words)).folder


def stop_after_step_2(monkeypatch, *words):
    draw = sft.common.draw_rows

    def failing(n, count, seed, step):
        if step == 3:
            raise UserError("stopped")
        return draw(n, count, seed, step)

    with monkeypatch.context() as patch:
        patch.setattr(sft.common, "draw_rows", failing)
        assert refusal(train, *words) == "stopped"


def test_an_unfinished_run_is_resumed_and_a_finished_one_is_left_alone(monkeypatch, capsys):
    stop_after_step_2(monkeypatch)
    first = train()
    assert f"resuming {first} at step 2" in capsys.readouterr().out
    before = outcome(first)
    second = train()
    assert second.name == f"{first.name}-2" and outcome(first) == before == outcome(second)
    assert train("steps=6").name == f"{first.name}-3"
    assert logged(call("sft", first, "steps=6").folder, "step") == [1, 2, 3, 4, 5, 6]


def test_an_edit_that_no_fingerprint_could_see_is_never_passed_off(monkeypatch):
    first = train()
    loss = sft.sft_loss
    monkeypatch.setattr(sft, "sft_loss", lambda *args: 0.5 * loss(*args))
    second = train()
    assert logged(second, "loss")[0] == pytest.approx(0.5 * logged(first, "loss")[0])
    assert train("mode=eval") == second  # the other modes read the newest


def test_an_unfinished_run_is_not_taken_for_a_shorter_one_or_for_other_data(monkeypatch, tmp_path):
    rows = [{"prompt": f"q{i}", "completion": "a"} for i in range(20)]
    data = f"data={write_rows(tmp_path / 'rows.jsonl', rows)}"
    stop_after_step_2(monkeypatch, data)
    [stopped] = tmp_path.glob("runs/*")
    assert train(data, "steps=2").name != stopped.name
    write_rows(tmp_path / "rows.jsonl", rows[1:])
    assert train(data).name != stopped.name
    write_rows(tmp_path / "rows.jsonl", rows)
    assert train(data).name == stopped.name


def test_fewer_epochs_make_a_new_run(tmp_path):
    rows = [{"prompt": f"q{i}", "completion": "a"} for i in range(12)]
    words = [
        "sft_char",
        "width=16",
        "warm_steps=3",
        f"data={write_rows(tmp_path / 'r.jsonl', rows)}",
    ]
    long, short = (call("sft", *words, f"epochs={n}") for n in (9, 1))
    assert long.folder != short.folder and long.steps > short.steps


def test_an_edited_copy_of_a_script_goes_on_with_a_run_that_it_is_given(tmp_path):
    first = call("grpo", *arguments("grpo", "")).folder
    source = (ROOT / "grpo.py").read_text().replace("-torch.minimum(plain, clipped)", "-plain")
    (tmp_path / "mine.py").write_text(source)
    assert plainloop.run("mine.py", first, steps=5)["step"] == 5


def reward_plus(tmp_path, offset):
    source = (
        f"import zlib\ndef f(texts): return [{offset} + zlib.crc32(t.encode()) % 9 for t in texts]"
    )
    return reward_key(tmp_path, source)


def report(folder):
    return json.loads((folder / "report.json").read_text())


def test_an_edited_reward_leaves_a_finished_run_alone_until_it_goes_on(tmp_path):
    folder = call("grpo", *arguments("grpo", "run", reward_plus(tmp_path, 0))).folder
    before = outcome(folder)
    reward_plus(tmp_path, 50)
    assert report(call("grpo", folder).folder)["before"] == before["before"]
    assert not list(folder.glob("best-step-*"))

    call("grpo", folder, "steps=9", "eval_every=5")  # step 4 is not due, but has no score now
    assert report(folder)["before"]["reward"] == pytest.approx(before["before"]["reward"] + 50)
    assert logged(folder, "step", "eval") == [0, 2, 4, 0, 4, 5, 9]


def test_an_edit_that_breaks_the_reward_does_not_move_the_best_weights(tmp_path):
    folder = call("grpo", *arguments("grpo", "run", reward_plus(tmp_path, 0))).folder
    reward_plus(tmp_path, "1 / 0")
    assert "ZeroDivisionError" in refusal(call, "grpo", folder, "steps=6")
    assert (folder / "best").is_dir() and not list(folder.glob("best-step-*"))


def test_an_evaluation_that_is_made_up_for_is_saved(monkeypatch):
    evaluate, calls = sft.evaluate, []

    def failing_at_the_last(*args):
        calls.append(1)
        if len(calls) == 2:
            raise UserError("stopped")
        return evaluate(*args)

    monkeypatch.setattr(sft, "evaluate", failing_at_the_last)
    assert refusal(train, "steps=3", "eval_every=5") == "stopped"
    folder = train("steps=3", "eval_every=5")
    assert logged(call("sft", folder, "steps=5").folder, "step", "eval") == [0, 3, 5]


@pytest.mark.parametrize(("is_stored", "baselines"), [(False, 1), (True, 2)])
def test_a_run_that_the_lenient_answer_reward_scored_is_scored_again(
    is_stored, baselines, tmp_path
):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"p{i}", "answer": i} for i in range(9)])
    rewards = f"rewards={{answer: 1, {ROOT}/tests/rewards.py:varied: 1}}"
    folder = call("grpo", *arguments("grpo", "run", f"data={rows}", rewards)).folder
    if is_stored:
        record = json.loads((folder / "run.json").read_text())
        del record["stated_answers"]
        (folder / "run.json").write_text(json.dumps(record))
    for steps in (5, 6):
        call("grpo", folder, f"steps={steps}")
    assert logged(folder, "step", "eval").count(0) == baselines


def config_of(script, *words):
    return load_config(importlib.import_module(script).Config, list(map(str, words)))


def assert_only_its_script_takes(folder, owner):
    for script in set(SCRIPTS) - {owner}:
        for words in ([folder], [f"out_dir={folder}"], [f"out_dir={folder}", "mode=eval"]):
            assert "holds another script's run" in refusal(config_of, script, *words), script
    assert config_of(owner, folder).folder == folder


@pytest.mark.parametrize("script", SCRIPTS)
def test_no_script_takes_over_anothers_run(script, tmp_path):
    folder = call(script, *arguments(script, tmp_path / "run", "steps=1")).folder
    assert_only_its_script_takes(folder, script)


@pytest.mark.parametrize("stored", STORED, ids=lambda p: f"{p.parent.name}-{p.name}")
def test_no_script_takes_over_anothers_stored_run(stored, tmp_path):
    assert_only_its_script_takes(copy_of(stored, tmp_path).parent, stored.name)


def test_with_no_out_dir_another_scripts_run_does_not_match():
    pairs = [{"prompt": f"q{i}", "chosen": "a", "rejected": "b"} for i in range(20)]
    write_rows(Path("pairs.jsonl"), pairs)
    keys = {"task": "spelling", "warm_steps": 0, "data": "pairs.jsonl", "steps": 2, "lr": 0.001}
    Path("mine.yaml").write_text(json.dumps(keys))
    folder = call("lm_dpo", "mine.yaml").folder
    assert config_of("lm_dpo", "mine.yaml", "mode=eval").folder == folder
    assert config_of("kto", "mine.yaml", "mode=eval").out_dir == "runs/mine-2"
    (folder / "report.json").unlink()  # now it is unfinished
    assert config_of("lm_dpo", "mine.yaml").folder == folder
    assert config_of("sft", "mine.yaml").out_dir == "runs/mine-2"


def test_the_scores_of_two_models_keep_their_own_folders_and_names():
    for seed, name in enumerate("ab"):
        call("sft", *arguments("sft", name, f"seed={seed}", "steps=1"))
    write_rows(Path("rows.jsonl"), [{"prompt": "q", "completion": "a"}])

    def scored(name, *words):
        return call(
            "sft", f"model={name}/final", "eval_data=rows.jsonl", "mode=eval", *words
        ).folder

    def models_named(folder):
        record = json.loads((folder / "run.json").read_text())
        entries = json.loads((folder / "eval.json").read_text())
        return {Path(name).parent.name for name in (record["keys"]["model"], entries["weights"])}

    first, second = scored("a"), scored("b")
    assert (models_named(first), models_named(second)) == ({"a"}, {"b"})
    assert (scored("a"), scored("b")) == (first, second)
    assert config_of("sft", "model=b/final", "eval_data=rows.jsonl").folder == second
    call("sft", "a", "steps=2")
    assert scored("a") not in (first, second)
    assert models_named(scored("b", f"out_dir={first}")) == {"b"}


@pytest.mark.parametrize("text", ["", "lr: [", "just words"])
def test_a_damaged_config_of_a_run_is_named(text):
    folder = train("steps=1")
    (folder / "config.yaml").write_text(text)
    assert "config.yaml" in refusal(train, "steps=1", "mode=eval")
    assert "config.yaml" in refusal(call, "sft", folder, "mode=eval")
