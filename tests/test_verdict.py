"""The verdict is right as often as it says, and never rests on rows that were trained on."""

import json
import random

import numpy as np
import pytest
from helpers import SCRIPTS, arguments, call, chats_of, lines, logged, run, write_rows
from test_released import ROOT, copy_of

import kto
import sft
from bench import verdicts
from plainloop.plumbing.config import load_config
from plainloop.plumbing.verdict import Score, compare, outcome

MARGIN = Score("margin", field="gain", between="is_good", scale=0.1)


def report(folder):
    return json.loads((folder / "report.json").read_text())


def chats(numbers):
    return [{"prompt": f"q{n}", "completion": "ab"[n % 2] * (1 + n % 3)} for n in numbers]


def prompts(rows):
    return {row["prompt"] for row in rows}


@pytest.mark.parametrize("case", verdicts.CASES)
def test_few_verdicts_are_false_and_a_true_change_is_called(case):
    """`bench.verdicts` has enough runs to hold the share to 3 to 7%. This catches a gross fault."""
    wrong, error = verdicts.called(*verdicts.CASES[case], 50, 0.0, runs=200)
    found, _ = verdicts.called(*verdicts.CASES[case], 50, 4 * error, runs=50)
    assert 0.01 <= wrong <= 0.1 and found >= 0.8


def test_on_many_plain_prompts_the_interval_is_the_textbooks():
    changes = np.random.default_rng(0).normal(size=400)
    before = [{"prompt": i, "reward": i} for i in range(400)]
    after = [{"prompt": i, "reward": i + change} for i, change in enumerate(changes)]
    change = compare(Score("reward"), before, after)
    assert change.noise == pytest.approx(1.966 * changes.std(ddof=1) / 20, rel=0.06)
    random.Random(0).shuffle(after)
    assert compare(Score("reward"), before, after) == change
    assert compare(Score("reward"), before * 5, after * 5).noise == pytest.approx(change.noise)


def test_large_gains_that_a_pair_shares_are_no_noise_to_ktos_margin():
    draw = np.random.default_rng(0)
    after = []
    for prompt, shared in enumerate(50 * draw.normal(size=60)):
        for is_good, gain in [(True, 10), (False, -100)]:
            after.append(
                {"prompt": prompt, "is_good": is_good, "gain": gain + shared + draw.normal()}
            )
    change = compare(MARGIN, [one | {"gain": 0} for one in after], after)
    assert change.after == pytest.approx(11, abs=0.1) and 0.02 < change.noise < 0.06

    means = kto.margins(kto.Config(), after)
    error = kto.margin_error(kto.Config(), after, means)["margin_se"]
    assert error == pytest.approx(0.1 * (2 / 60) ** 0.5, rel=0.2)
    assert "margin" not in kto.margins(kto.Config(), after[::2])


@pytest.mark.parametrize(("count", "improved"), [(9, 9), (50, 2)])
def test_too_few_prompts_or_too_few_changes_are_said_to_be_so(count, improved):
    before = [{"prompt": i, "reward": 0} for i in range(count)]
    after = [{"prompt": i, "reward": float(i < improved)} for i in range(count)]
    assert "too few held-out prompts" in outcome("reward", compare(Score("reward"), before, after))


@pytest.mark.slow
@pytest.mark.usefixtures("few_rows")
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_interval_is_of_the_score_that_the_script_reports(script, tmp_path):
    ended = report(run(script, tmp_path, "eval_size=16", "steps=2").folder)
    assert "does not add up" not in ended["verdict"] and "best/ was chosen" in ended["best_note"]
    if interval := ended.get("interval"):
        metric = interval["metric"]
        change = ended["after"][metric] - ended["before"][metric]
        assert interval["change"] == pytest.approx(change, abs=1e-5)
    else:
        assert "too few" in ended["verdict"]


@pytest.mark.slow
@pytest.mark.parametrize("script", ["lm_dpo", "kto"])
def test_so_it_is_on_given_pairs(script, tmp_path):
    rows = [
        {"prompt": f"q{n % 15}", "chosen": "a" * (1 + n % 4), "rejected": "b"} for n in range(25)
    ]
    held = write_rows(tmp_path / "held.jsonl", rows)
    data = write_rows(tmp_path / "rows.jsonl", [row | {"prompt": "other"} for row in rows])
    ended = report(run(script, tmp_path / "run", f"data={data}", f"eval_data={held}").folder)
    assert ended["interval"]["prompts"] == 15 and "got better" in ended["verdict"]


def test_rows_that_were_trained_on_never_earn_got_better(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", chats(range(40)))
    inside = write_rows(tmp_path / "inside.jsonl", chats(range(20)))
    ended = report(run("sft", tmp_path / "a", f"data={data}", f"eval_data={inside}").folder)
    assert ended["after"]["loss"] < ended["before"]["loss"] and "better" not in ended["verdict"]
    assert "20 of" in ended["trained_on"] and "interval" not in ended

    partly = write_rows(tmp_path / "partly.jsonl", chats(range(30, 55)))
    folder = run("sft", tmp_path / "b", f"data={data}", f"eval_data={partly}").folder
    assert report(folder)["interval"]["prompts"] == 15
    data.unlink()  # scoring eval_data takes no training rows
    call("sft", folder, "mode=eval")
    assert (
        json.loads((folder / "eval.json").read_text())["loss"] == logged(folder, "loss", "eval")[-1]
    )


def split(tmp_path, rows, *words):
    data = write_rows(tmp_path / "other.jsonl", rows)
    words = arguments("sft", tmp_path / "new", f"data={data}", "eval_size=256", *words)
    return chats_of(load_config(sft.Config, words))


def test_whether_a_prompt_is_held_out_depends_on_that_prompt(tmp_path):
    held = prompts(split(tmp_path, chats(range(200))).held_out)
    assert 10 <= len(held) <= 32
    grown = prompts(split(tmp_path, chats(reversed(range(300)))).held_out)
    assert held == grown & prompts(chats(range(200))) and len(grown) > len(held)

    turns = [
        [("user", row["prompt"]), ("assistant", row["completion"])] for row in chats(range(200))
    ]
    as_chats = [{"messages": [{"role": r, "content": c} for r, c in own]} for own in turns]
    assert {row["prompt"][0]["content"] for row in split(tmp_path, as_chats).held_out} == held


def test_a_later_stage_holds_out_nothing_that_an_earlier_one_trained_on(tmp_path):
    """The first stage holds out only two of its tenth, and trains on the rest."""
    data = write_rows(tmp_path / "rows.jsonl", chats(range(200)))
    first = run("sft", tmp_path / "first", f"data={data}", "eval_size=2")
    trained = prompts(chats_of(first).train)
    second = run(
        "sft",
        tmp_path / "second",
        f"model={first.folder}/final",
        "steps=1",
        f"data={write_rows(tmp_path / 'b.jsonl', chats(range(900, 920)))}",
    )
    for stage in (first, second):
        later = split(tmp_path, chats(range(300)), f"model={stage.folder}/final")
        assert len(later.held_out) > 5 and trained.isdisjoint(prompts(later.held_out))


def test_a_run_chained_from_a_stored_one_holds_out_what_that_did(tmp_path):
    folder = copy_of(ROOT / "tests/released/7ecea32/sft", tmp_path).parent
    stored = chats_of(load_config(sft.Config, [str(folder)]))
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    later = split(tmp_path, rows, f"model={folder}/final")
    assert prompts(later.held_out) == prompts(stored.held_out)


def test_a_chats_later_turns_count_as_trained_on(tmp_path):
    def saved_after_each_reply(n):
        turns = [{"role": role, "content": f"{role} {n}"} for role in ["user", "assistant"] * 2]
        return [{"messages": turns[:2]}, {"messages": turns}]

    data = write_rows(tmp_path / "rows.jsonl", sum(map(saved_after_each_reply, range(20)), []))
    folder = run("sft", tmp_path / "run", f"data={data}", "steps=1").folder
    later = write_rows(tmp_path / "later.jsonl", [saved_after_each_reply(n)[1] for n in range(20)])
    call("sft", folder, "mode=eval", f"eval_data={later}")
    assert len(lines(folder / "eval_samples.jsonl")) <= 2


def test_a_chats_earlier_turns_count_as_trained_on(tmp_path):
    def chat(row):
        texts = [row["prompt"], row["completion"], "thanks", "welcome"]
        roles = ["user", "assistant"] * 2
        return {"messages": [{"role": r, "content": c} for r, c in zip(roles, texts, strict=True)]}

    long_chats = list(map(chat, chats(range(40))))
    first_turns = write_rows(tmp_path / "first.jsonl", chats(range(50)))
    data = split(tmp_path, long_chats, f"eval_data={first_turns}")
    assert prompts(data.held_out) == prompts(chats(range(40, 50)))

    # The same in a later stage, and with the chats in the second of two sources.
    others = write_rows(tmp_path / "others.jsonl", chats(range(900, 905)))
    both = f"data=[{others},{write_rows(tmp_path / 'long.jsonl', long_chats)}]"
    folder = run("sft", tmp_path / "run", both, "steps=1", f"eval_data={first_turns}").folder
    later = split(tmp_path, chats(range(50)), f"model={folder}/final")
    assert set() < prompts(later.held_out) <= prompts(chats(range(40, 50)))


def test_rows_that_share_a_prompt_are_held_out_together(tmp_path):
    data = split(tmp_path, chats(n % 50 for n in range(200)))
    assert len(data.held_out) == 4 * len(prompts(data.held_out)) > 0
    assert prompts(data.train).isdisjoint(prompts(data.held_out))
