"""A command that differs from the run's is followed or refused, and never ignored."""

import functools
import json

import pytest
from helpers import call, logged, refusal, run, write_rows
from rewards import varied
from test_rewards import reward_key

import plainloop
import sft

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_rows")]
REWARD = """
    import zlib
    def f(texts, trainer_state):
        assert {works}
        return [{more} + zlib.crc32(text.encode()) % 1000 / 1000 for text in texts]
"""


def report(folder):
    return json.loads((folder / "report.json").read_text())


def rows(path, word):
    made = [{"prompt": f"{word} {i}", "completion": "a", "system": "s"} for i in range(20)]
    return write_rows(path / f"{word}.jsonl", made)


def test_a_reward_that_is_mended_after_the_last_step_scores_the_start_again(tmp_path):
    log = f"open('{tmp_path}/run/metrics.jsonl').read()"
    words = [reward_key(tmp_path, REWARD.format(works=f"{log}.count('train') < 4", more=0))]
    assert "AssertionError" in refusal(run, "grpo", tmp_path / "run", *words)
    reward_key(tmp_path, REWARD.format(works=True, more=5))
    run("grpo", tmp_path / "run", *words)
    assert report(tmp_path / "run")["before"]["reward"] > 5


def test_best_is_what_the_report_says_after_an_edit_that_failed_is_undone(tmp_path):
    first = REWARD.format(works=True, more=0)
    words = [reward_key(tmp_path, first), "lr=1e-9", "save_every=1"]
    folder = run("grpo", tmp_path / "run", *words).folder
    assert report(folder)["best_step"] == 0
    reward_key(tmp_path, REWARD.format(works="trainer_state.global_step == 0", more=1))
    assert "AssertionError" in refusal(run, "grpo", folder, *words, "steps=6")
    reward_key(tmp_path, first)
    run("grpo", folder, *words, "steps=6")
    assert report(folder)["best_step"] == 4 and (folder / "best-step-0").is_dir()


def test_evaluation_may_be_switched_on_later(tmp_path):
    run("sft", tmp_path / "whole", "steps=6")
    run("sft", tmp_path / "run", "eval_every=0")
    run("sft", tmp_path / "run", "steps=6")
    for stage in ("before", "after"):
        assert report(tmp_path / "run")[stage] == report(tmp_path / "whole")[stage]
    assert logged(tmp_path / "run", "step", "eval") == [0, 4, 6]


@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0)])
def test_a_failed_attempt_leaves_nothing_in_best(first, second, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(sft, "sft_loss", None)
        run("sft", tmp_path, f"lora_rank={first}")
    run("sft", tmp_path, f"lora_rank={second}")
    best, final = ({path.name for path in (tmp_path / n).iterdir()} for n in ("best", "final"))
    assert best == final


@pytest.mark.parametrize("mode", ["eval", "sample", "export"])
@pytest.mark.parametrize("rank", [0, 2])
def test_another_model_is_not_passed_off_as_the_runs(mode, rank, tmp_path):
    other = run("sft", tmp_path / "other", "seed=1").folder / "final"
    run("sft", tmp_path / "run", f"lora_rank={rank}")
    message = refusal(call, "sft", tmp_path / "run", f"mode={mode}", f"model={other}")
    assert "would ignore model=" in message and "new out_dir" in message


def test_no_key_makes_eval_score_training_rows_or_ignore_new_ones(tmp_path):
    data, held_out, new = (rows(tmp_path, word) for word in ("train", "held", "new"))
    run("sft", tmp_path / "split", f"data={data}")
    run("sft", tmp_path / "given", f"data={data}", f"eval_data={held_out}")
    for name, word in [("split", "ignore_columns=[system]"), ("given", "eval_data=")]:
        assert "hold out other rows" in refusal(call, "sft", tmp_path / name, "mode=eval", word)
    assert "set eval_data" in refusal(call, "sft", tmp_path / "given", "mode=eval", f"data={new}")
    call("sft", tmp_path / "given", "mode=eval", "data=", "task=spelling")
    call("sft", tmp_path / "given", "mode=eval", f"data={data.rename(tmp_path / 'moved.jsonl')}")


def test_a_temperature_that_eval_temperature_would_hide_is_refused(tmp_path):
    run("grpo", tmp_path, "eval_temperature=0")
    assert "at eval_temperature" in refusal(call, "grpo", tmp_path, "mode=sample", "temperature=5")
    call("grpo", tmp_path, "mode=sample", "temperature=5", "eval_temperature=null")


def test_pairs_that_a_reward_with_no_source_made_can_be_resumed(tmp_path):
    keys = {"warm_steps": 3, "width": 16, "max_new_tokens": 4, "pool_size": 3, "eval_every": 0}
    keys |= {"rewards": functools.partial(varied), "quality_gate": None, "out_dir": tmp_path}
    for steps in (1, 2):
        assert plainloop.run("lm_dpo", "lm_dpo_plain", steps=steps, **keys)["step"] == steps
