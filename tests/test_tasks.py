"""Rewards, tools and the built-in tasks."""

import random

import pytest
from helpers import data_of, laid_out, refusal

from plainloop.inputs.calls import Session
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models.sampler import Completion
from plainloop.models.tokenizer import CharTokenizer
from plainloop.plumbing.keys import RunConfig
from plainloop.plumbing.plugins import load_task
from plainloop.tasks import answers


@pytest.mark.parametrize(
    "piece",
    ["9", "{", "\\boxed{", "1,", "1.", " ", "(", "```bash\n", "> ", "answer is ", "<<", "'"]
    + ["=", "#", "#### a", "\\boxed{1}"],
)
def test_rewards_cope_with_100_kb_of_junk(piece):
    text, shell = piece * (100_000 // len(piece)), load_task("shell_edit")
    for reward in (answers.answer, answers.last_number):
        assert reward([text] * 3, ["5", "B", "word"]) == [0, 0, 0]
    assert (
        load_task("lookup").accuracy([text], ["5"], [True])
        == shell.submit([text], ["p"], [True], ["go"])
        == [0]
    )
    assert "a.py" not in shell.written_paths(text)


def test_the_calculator_is_a_bounded_parser():
    task = load_task("lookup")
    assert [task.calculator(x) for x in ("2+3*4", "(2+3)*-4", "7/2", "10-3-2")] == [
        "14",
        "-20",
        "7/2",
        "5",
    ]
    for bad in (
        "9**9**9",
        "__import__('os')",
        "1/0",
        "(" * 99,
        "1" * 100_000,
        "",
        "1+",
        "2 3",
        "(1",
    ):
        session = Session(task, tokenizer := CharTokenizer(task.SPECIAL_TOKENS))
        for token in tokenizer.encode(f"<calc>{bad}<stop>"):
            session.next(token)
        assert session.calls[0][2] in ("error: syntax", "error: zero", "error: too long")


@pytest.mark.parametrize(
    ("text", "finished", "expected"),
    [
        (
            "<think>x</think>```bash\nsed -i 's/a/b/' src/a.py\n```\n```bash\n git   push \n```",
            True,
            (1, 1, 1),
        ),
        ("```sh\ntee out < src/a.py\n```", True, (1, 0.4, 0)),
        ("```sh\ncat <<EOF | tee ./src/a.py\nhi\nEOF\n```", True, (1, 1, 0)),
        ("```bash\ncat > b.py <<EOF\necho > src/a.py\nEOF\n```", True, (1, 0.4, 0)),
        (
            "```bash\ncat src/a.py 2>&1 > /dev/null # > src/a.py\necho '> src/a.py'\n```",
            True,
            (1, 0, 0),
        ),
        ("<think>```bash\ngit push\n```</think>done", True, (1, 0, 0)),
        ("```bash\ngit push\n```", False, (0, 0, 0)),
        ("<think>```bash\ngit push\n```", True, (0, 0, 0)),
        ("```bash\ngit push\n```" + "and again " * 9, True, (0, 0, 0)),
        (" ", True, (0, 0, 0)),
    ],
)
def test_gate_edit_submit(text, finished, expected):
    rows = [
        Row({"prompt": "p", "submit_command": "git push", "gold_paths": "x.py, src/a.py"}, "here")
    ]
    score = Rewards(RunConfig(), load_task("shell_edit"), data_of(rows), rows).score_text(
        rows, [Completion([], [], [], text, finished)]
    )[0]
    assert (score["reward/gate"], score["reward/edit"], score["reward/submit"]) == expected
    assert score["accuracy"] == (expected == (1, 1, 1))


@pytest.mark.parametrize(
    "name", ["sums", "lookup", "shell_edit", "stories", "manners", "sounds", "mod10"]
)
def test_held_out_prompts_are_in_neither_training_nor_the_warm_start(name):
    task, draw = load_task(name), random.Random(0)
    held = {row["prompt"] for split in ("eval", "test") for row in task.rows(split)}
    taught = (
        [task.demonstration(draw)[0] for _ in range(2000)] if hasattr(task, "demonstration") else []
    )
    taught = [text[:-2] for text in taught] if name == "mod10" else taught
    assert len(held) > 20 and not held & {*taught, *(row["prompt"] for row in task.rows("train"))}


def score(tmp_path, source, rows, weights=None):
    (tmp_path / "r.py").write_text(source)
    rows = laid_out(rows)
    cfg = RunConfig(
        rewards={
            f"{tmp_path}/r.py:{name}": weight for name, weight in (weights or {"f": 1}).items()
        }
    )
    return Rewards(cfg, None, data_of(rows), rows).score_text(
        rows, [Completion([7, 8], [], [], "ok", True)] * len(rows), steps_done=4
    )


def test_rewards_written_for_trl_run_unchanged(tmp_path):
    source = """
def f(prompts, completions, completion_ids, testCases, trainer_state, log_metric, **kw):
    assert completions == ["ok", [{"role": "assistant", "content": "ok"}], "ok"]
    assert prompts[0] == "a"
    assert completion_ids == [[7, 8]] * 3 and trainer_state.global_step == 4
    assert kw["task"] == ["x", None, None]
    log_metric("mine", 3)
    return testCases
async def g(completions, **kwargs):
    return [None, 10, None]
"""
    rows = [
        {"prompt": "a", "task": "x", "testCases": 1},
        {"prompt": [{"role": "user", "content": "b"}], "testCases": 2},
    ]
    scores = score(tmp_path, source, [*rows, {"prompt": "c"}], {"f": 2, "g": 0.5})
    assert [s["reward"] for s in scores] == [2, 9, None] and scores[1] == {
        "reward": 9,
        "reward/f": 2,
        "reward/g": 10,
        "mine": 3,
    }


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(prompts): return [1, float('inf')]", "line 2: reward/f returned inf"),
        ("def f(prompts): return ['1', 1]", "line 1: reward/f returned '1'"),
        ("def f(prompts): return [1]", "reward/f returned [1] for 2"),
        (
            "def f(prompts): return [1 / (p == 'a') for p in prompts]",
            "line 2: reward/f raised ZeroDivisionError",
        ),
        ("def f(prompts, truth): return truth", "needs the column truth"),
        ("def ff(prompts): pass", "no function f (did you mean ff?)"),
        ("def f(:", "SyntaxError"),
    ],
)
def test_a_bad_reward_is_refused_by_name(source, message, tmp_path):
    assert message in refusal(score, tmp_path, source, [{"prompt": "a"}, {"prompt": "b"}])


def test_the_usual_column_names():
    user, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}
    for row, prompt in [
        ({" Question ": "q", "ANSWER": "4"}, "q"),
        ({"problem": "q", "solution": "4"}, "q"),
        ({"instruction": "q", "input": "more", "output": "4"}, "q\n\nmore"),
        ({"messages": [user, reply]}, [user]),
        ({"prompt": str([user]), "target": "4"}, [user]),
        ({"prompt": "q", "system": "s", "answer": "4"}, [{"role": "system", "content": "s"}, user]),
    ]:
        [parsed] = laid_out([row])
        assert (parsed["prompt"], parsed["answer"]) == (prompt, "4")


def test_gold_paths_may_be_a_list_that_was_saved_as_text():
    task = load_task("shell_edit")
    rows = [Row({"gold_paths": paths}, "") for paths in (["src/a.py"], '["src/a.py"]')]
    texts = [task.reply("echo ok > src/a.py")] * 2
    assert task.edit(texts, ["fix"] * 2, [True] * 2, None, rows) == [1, 1]
