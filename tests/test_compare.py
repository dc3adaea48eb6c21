"""plainloop compare: what differs, and whether the difference is beyond noise."""

import json
import re
import shutil

import pytest
from helpers import ROOT, call, lines, refusal, run, write_rows
from test_released import FIRST, copy_of
from test_rewards import reward_key
from test_verdict import chats

from plainloop.models import loading
from plainloop.plumbing.compare import compare_runs
from plainloop.plumbing.verdict import Score, compare


@pytest.fixture
def compared(capsys, monkeypatch):
    def shown(*folders):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            patch.setattr(loading, "load_model", None)
            compare_runs(list(folders))
        return capsys.readouterr().out

    return shown


@pytest.fixture
def trained(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", chats(range(40)))

    def train(name, held, *words):
        held = write_rows(tmp_path / f"{name}.jsonl", held)
        return run("sft", tmp_path / name, f"data={data}", f"eval_data={held}", *words).folder

    return train


def test_the_same_rows_give_the_paired_difference(trained, compared):
    held = chats(range(100, 120))
    slow, fast = trained("a", held, "lr=1e-4"), trained("b", held[::-1], "lr=1e-2")
    shown = compared(slow, fast)
    assert re.search(r"lr +0.0001 +0.01", shown) and "seed" not in shown
    losses = [json.loads((f / "report.json").read_text())["after"]["loss"] for f in (slow, fast)]
    samples = [lines(folder / "samples.jsonl")[-20:] for folder in (slow, fast)]
    noise = compare(Score("loss", weight="tokens"), *samples).noise
    assert f"loss {losses[1] - losses[0]:+.3f} on the same 20 prompts (±{noise:.3f}" in shown
    assert "better, beyond noise" in shown and "worse, beyond noise" in compared(fast, slow)

    for folder in (slow, fast):
        call("sft", folder, "mode=eval")
    assert compared(slow, fast).count("better, beyond noise") == 2


def test_other_prompts_or_other_replies_are_said_to_differ(trained, compared):
    held = chats(range(100, 120))
    first = trained("a", held)
    for name, rows in [("b", held[1:]), ("c", [row | {"completion": "z"} for row in held])]:
        shown = compared(first, trained(name, rows))
        assert "held-out rows differ" in shown and "±" not in shown


@pytest.mark.usefixtures("few_rows")
def test_scores_of_different_rewards_are_not_compared(tmp_path, compared):
    folders = []
    for offset in (0, 1):
        key = reward_key(tmp_path, f"def f(texts): return [{offset} + len(t) for t in texts]")
        folders.append(run("grpo", tmp_path / str(offset), key, "steps=2").folder)
    assert "not scored in the same way" in compared(*folders)


def test_a_stored_run_shows_its_figures_and_another_folder_is_named(tmp_path, compared):
    stored = copy_of(FIRST / "grpo", tmp_path).parent
    assert re.search(r"reward +\d", compared(stored))
    assert "no run.json" in refusal(compare_runs, [stored, tmp_path])


@pytest.mark.usefixtures("few_rows")
def test_a_finished_run_keeps_the_fingerprint_of_the_reward_that_scored_it(tmp_path, compared):
    folders = []
    for offset in (0, 10):
        key = reward_key(tmp_path, f"def f(texts): return [{offset} + len(t) for t in texts]")
        folders.append(run("grpo", tmp_path / str(offset), key, "steps=2").folder)
    report = (folders[0] / "report.json").read_text()
    call("grpo", folders[0])
    assert (folders[0] / "report.json").read_text() == report
    assert "not scored in the same way" in compared(*folders)


def test_scores_of_the_lenient_answer_reward_get_no_fingerprint(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"p{i}", "answer": i} for i in range(9)])
    rewards = f"rewards={{answer: 1, {ROOT}/tests/rewards.py:varied: 1}}"
    folder = run("grpo", tmp_path / "run", f"data={rows}", rewards, "steps=2").folder
    assert "score" in json.loads((folder / "report.json").read_text())
    record = json.loads((folder / "run.json").read_text())
    del record["stated_answers"]
    (folder / "run.json").write_text(json.dumps(record))
    call("grpo", folder)
    assert "score" not in json.loads((folder / "report.json").read_text())


def test_scores_on_trained_rows_are_not_judged(trained, compared):
    held = chats(range(20))
    slow, fast = trained("a", held, "lr=1e-4"), trained("b", held, "lr=1e-2")
    for folder in (slow, fast):
        call("sft", folder, "mode=eval")
    shown = compared(slow, fast)
    assert "beyond noise" not in shown and shown.count("do not show which is better") == 2
    assert compared(slow).count("20 of the prompts that were scored were trained on") == 2


@pytest.mark.usefixtures("few_rows")
def test_a_key_that_was_typed_at_evaluation_is_shown(tmp_path, compared):
    first = run("grpo", tmp_path / "a", "steps=2").folder
    second = shutil.copytree(first, tmp_path / "b")
    for folder in (first, second):
        call("grpo", folder, "mode=eval")
    assert "no keys differ" in compared(first, second)
    call("grpo", second, "mode=eval", "max_new_tokens=2")
    assert re.search(r"max_new_tokens at mode=eval +8 +2\n", compared(first, second))


def test_figures_of_weights_that_have_been_trained_further_are_left_out(trained, compared):
    folder = trained("a", chats(range(100, 120)))
    call("sft", folder, "mode=eval")
    assert "a/final" in compared(folder)
    report = (folder / "report.json").read_text()
    call("sft", folder, "steps=6")
    shown = compared(folder)
    assert "a/final" not in shown and shown.count("at step 4, and has trained on to 6") == 1

    (folder / "report.json").write_text(report)  # as if it had been stopped on the way
    assert compared(folder).count("at step 4, and has trained on to 6") == 2

    call("sft", folder, "mode=eval", "weights=base")
    call("sft", folder, "steps=8")
    assert "left out" not in compared(folder)
