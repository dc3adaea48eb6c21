"""plainloop compare: what differs, and whether the difference is beyond noise."""

import json
import re

import pytest
from helpers import call, lines, refusal, run, write_rows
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
