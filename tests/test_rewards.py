"""Rewards and tools as their authors wrote them: for TRL, open-r1 and verl, async, or careless."""

import asyncio
import functools
import json
import sys
import textwrap

import pytest
import torch
from helpers import (
    CPU,
    REWARDED,
    call,
    data_of,
    idle_run,
    lines,
    logged,
    outcome,
    refusal,
    run,
    tool_session,
    write_rows,
)

import grpo
from plainloop import common
from plainloop.inputs import classifier
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.models import sampler
from plainloop.models.tokenizer import CharTokenizer
from plainloop.plumbing import plugins

QUICK = ["steps=2", "eval_every=0", "show_every=1"]


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


def reward_key(tmp_path, source, *names):
    write(tmp_path, {"r.py": source})
    return "rewards={" + ", ".join(f"{tmp_path}/r.py:{name}: 1" for name in names or "f") + "}"


@pytest.fixture(autouse=True)
def no_leftover_modules():
    yield
    plugins.forget()


def score(names, texts=("a", "bb"), row=None, **keys):
    rows = [Row(row or {"prompt": "p"}, f"line {n}") for n in range(len(texts))]
    cfg = grpo.Config(rewards=dict.fromkeys(names, 1.0), **keys)
    load = functools.partial(classifier.as_reward, keys=cfg, device=CPU, dtype=cfg.dtype)
    rewards = Rewards(cfg, None, data_of(rows), rows, load_classifier=load)
    return rewards.score_text(rows, [sampler.Completion([], [], [], text, True) for text in texts])


def test_async_parts_share_one_loop_and_run_together(tmp_path):
    source = """
        import asyncio
        limit = asyncio.Semaphore(1)
        meeting = asyncio.Queue()

        async def one():
            try:
                async with limit:
                    await asyncio.sleep(0)
                    return 1.0
            except Exception:
                return 0.0

        async def judge(texts):
            await asyncio.wait_for(meeting.get(), 5)  # only if `partner` runs meanwhile
            return await asyncio.gather(*(one() for _ in texts))

        async def partner(texts):
            meeting.put_nowait(1)
            return [0] * len(texts)
    """
    idle_run("grpo", tmp_path / "run", reward_key(tmp_path, source, "judge", "partner"))
    assert logged(tmp_path / "run", "reward") == [1, 1, 1, 1]


def test_async_rewards_work_inside_a_notebooks_loop(tmp_path):
    write(tmp_path, {"r.py": "async def f(texts): return [len(text) for text in texts]"})

    async def cell():
        return score([f"{tmp_path}/r.py:f"])

    assert [record["reward"] for record in asyncio.run(cell())] == [1, 2]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_exit_in_a_reward_is_an_error_that_names_it(prefix, tmp_path):
    key = reward_key(tmp_path, f"import sys\n{prefix}def f(texts):\n    sys.exit(0)")
    message = refusal(run, "grpo", tmp_path / "run", key)
    assert "reward/f raised SystemExit" in message and "r.py, line 3" in message


@pytest.mark.parametrize(
    ("tool", "told"),
    [(lambda _: sys.exit(3), "error: exit(3) was called"), (lambda _: "a\ud800b", "a?b")],
)
def test_a_tool_that_exits_or_returns_a_surrogate_gives_text(tool, told):
    tokenizer = CharTokenizer()
    session = tool_session({"<t>": tool}, "|", tokenizer)
    for token in tokenizer.encode("<t>x|"):
        session.next(token)
    assert tokenizer.decode(session.queue) == told + "|"


@pytest.mark.parametrize("script", ["grpo", "lm_dpo", "flow_dpo"])
def test_a_reward_cannot_change_the_run_through_its_arguments(script, tmp_path):
    source = """
        def f(prompts, rows, **rest):
            values = rest.get("completion_ids") or rest["waveforms"][:, 99:999].tolist()
            scores = [sum(value) for value in values]
            if VANDAL:
                for prompt, row, tags in zip(prompts, rows, rest["tags"]):
                    assert tags == ["x"] == row["tags"]
                    tags.append("y")
                    row["prompt"] = "changed"
                    if isinstance(prompt, list):
                        prompt.append({"role": "user", "content": "more"})
                for value in rest.get("completion_ids", []):
                    value.clear()
                rest.get("waveforms", rest["tags"]).__imul__(0)
            return scores
    """
    prompt = "a beep" if script == "flow_dpo" else [{"role": "user", "content": "hi"}]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "tags": ["x"]}])
    for vandal in ("True", "False"):
        key = reward_key(tmp_path, source.replace("VANDAL", vandal))
        run(script, tmp_path / vandal, key, f"data={data}", *QUICK)
    assert outcome(tmp_path / "True") == outcome(tmp_path / "False")
    for wav in (tmp_path / "False").rglob("*.wav"):
        assert (
            wav.read_bytes()
            == (tmp_path / "True" / wav.relative_to(tmp_path / "False")).read_bytes()
        )


@pytest.mark.slow
def test_trls_own_reward_by_module_name(tmp_path):
    name = "trl.rewards:think_format_reward"
    records = score([name], ["<think>a</think>b", "b"], reward_messages=True)
    assert [record["reward"] for record in records] == [1, 0]
    idle_run("grpo", tmp_path, f"rewards={{{name}: 1}}", "reward_messages=true", *QUICK)
    assert logged(tmp_path, "reward/think_format_reward") == [0, 0]


OPEN_R1 = {
    "src/my_r1/__init__.py": "",
    "src/my_r1/utils/__init__.py": "from .counting import size",
    "src/my_r1/utils/counting.py": "def size(text): return len(set(text))",
    "src/my_r1/rewards.py": """
        from .utils import size
        def variety(completions, solution, **kwargs):
            return [size(c[0]["content"]) + len(s) for c, s in zip(completions, solution)]
    """,
}


@pytest.mark.parametrize("name", ["my_r1/rewards.py:variety", "my_r1.rewards:variety"])
def test_a_package_with_relative_imports_on_a_csv(name, tmp_path, monkeypatch):
    write(tmp_path, OPEN_R1 | {"src/rows.csv": "problem,solution\nhi,abc\n"})
    monkeypatch.chdir(tmp_path / "src")
    words = ["data=rows.csv", f"rewards={{{name}: 1}}", *QUICK]
    assert "set reward_messages=true" in refusal(run, "grpo", tmp_path / "a", *words)
    run("grpo", tmp_path / "b", *words, "reward_messages=true")
    for sample in lines(tmp_path / "b/samples.jsonl"):
        assert sample["reward"] == len(set(sample["completion"])) + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", ["return value", "return {'score': value, 'acc': True, 'pred': solution_str}"]
)
@pytest.mark.parametrize("prefix", ["", "async "])
def test_verls_compute_score_on_its_parquet_rows(body, prefix, tmp_path, capsys):
    import pyarrow.parquet

    row = {
        "data_source": "mine",
        "prompt": [{"role": "user", "content": "hi"}],
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"index": 5},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    # verl's own folder of rewards has a file named math.py.
    source = f"""
        import math
        {prefix}def compute_score(data_source, solution_str, ground_truth, extra_info=None):
            value = len(set(solution_str)) + int(ground_truth) + extra_info["index"]
            value += math.floor(len(data_source))
            {body}
    """
    write(tmp_path, {"math.py": source})
    key = f"rewards={{{tmp_path}/math.py:compute_score: 1}}"
    run("grpo", tmp_path / "run", key, f"data={tmp_path}/train.parquet", *QUICK)
    assert "nothing reads" not in capsys.readouterr().err
    for sample in lines(tmp_path / "run/samples.jsonl"):
        assert sample["reward"] == len(set(sample["completion"])) + 72 + 5 + 4
        if "acc" in body:
            assert (sample["score/acc"], sample["score/pred"]) == (1, sample["completion"])


@pytest.mark.parametrize("script", REWARDED)
def test_score_by_group_makes_one_call_for_each_whole_group(script, tmp_path):
    source = """
        def f(prompts):
            assert len(set(prompts)) == 1
            return [len(prompts) + i / 100 for i in range(len(prompts))]
    """
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"a beep {i}"} for i in range(3)])
    size = "pool_size=3" if script == "lm_dpo" else "group_size=3"
    words = [f"data={data}", size, "score_by_group=true", *QUICK]
    if script != "reinforce":
        words.append("sample_batch=2")
    run(script, tmp_path / "run", reward_key(tmp_path, source), *words)
    if script == "lm_dpo":
        assert len(lines(tmp_path / "run/pairs.jsonl")) >= 3
    else:
        assert logged(tmp_path / "run", "reward") == pytest.approx([3.01, 3.01])


def test_a_file_runs_once_however_it_is_named(tmp_path, monkeypatch):
    write(
        tmp_path,
        {
            "shared_state.py": """
                with open(__file__ + ".log", "a") as log:
                    log.write("x")
                def f(texts): return [1] * len(texts)
                g = h = f
            """,
            "other.py": "from shared_state import f",
        },
    )
    (tmp_path / "link.py").symlink_to(tmp_path / "shared_state.py")
    monkeypatch.chdir(tmp_path)
    task = plugins.load_task("./shared_state.py")
    for name in ("other.py:f", "link.py:g", "shared_state:h", f"{tmp_path}/shared_state.py:f"):
        assert plugins.load_function(name, "rewards") is task.f
    assert (tmp_path / "shared_state.py.log").read_text() == "x"


def test_a_plug_in_gets_its_own_models_tasks_and_common(tmp_path):
    write(
        tmp_path,
        {
            "common.py": "ONE = 1",
            "models/judge.py": "import common\nTEN = 10 * common.ONE",
            "tasks/__init__.py": "HUNDRED = 100",
            "helper.py": "from common import ONE",
            "r.py": """
                import helper, models.judge
                from plainloop.models.messages import UserError
                def f(texts):
                    from tasks import HUNDRED
                    return [helper.ONE + models.judge.TEN + HUNDRED] * len(texts)
            """,
        },
    )
    assert score([f"{tmp_path}/r.py:f"])[0]["reward"] == 111


def test_two_folders_may_have_files_of_the_same_names(tmp_path):
    for name, value in (("a", 1), ("b", 10)):
        files = {
            "util.py": f"VALUE = {value}",
            "r.py": "import util\ndef f(texts): return [util.VALUE] * len(texts)",
        }
        write(tmp_path / name, files)
    assert score([f"{tmp_path}/a/r.py:f", f"{tmp_path}/b/r.py:f"])[0]["reward"] == 11


def test_a_folder_of_weights_named_models_hides_nothing(tmp_path):
    source = "from plainloop.models.lora import HEADS\ndef f(texts): return [1] * len(texts)"
    write(tmp_path, {"models/weights.txt": "", "r.py": source})
    assert score([f"{tmp_path}/r.py:f"])[0]["reward"] == 1


@pytest.mark.parametrize("script", REWARDED)
def test_the_users_code_loads_after_the_device_is_set(script, tmp_path, monkeypatch):
    module = __import__(script)
    monkeypatch.setattr(module, "init_distributed", lambda _: monkeypatch.setenv("DEVICE", "set"))
    source = "import os\nraise ValueError('the device is ' + os.environ.get('DEVICE', 'unset'))"
    assert "the device is set" in refusal(
        run, script, tmp_path / "run", reward_key(tmp_path, source)
    )


def test_reinforce_tells_rewards_its_real_length_and_logs_the_baseline_that_it_uses(tmp_path):
    source = "def f(texts, trainer_state): return [trainer_state.max_steps] * len(texts)"
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(i)} for i in range(6)])
    words = [f"data={data}", "epochs=1", "eval_every=0", "baseline=leave_one_out"]
    idle_run("reinforce", tmp_path / "run", reward_key(tmp_path, source), *words)
    assert logged(tmp_path / "run", "reward") == logged(tmp_path / "run", "baseline") == [3, 3, 3]


def test_task_args_reach_configure_with_their_types(tmp_path):
    source = """
        import json
        from plainloop.tasks.lookup import *
        def configure(**args):
            with open(__file__ + ".json", "w") as file:
                json.dump(args, file)
    """
    write(tmp_path, {"task.py": source})
    args = "{a: 1e-5, b: [2, no], c: '7', d: 007, e: {f: true, g: null}}"
    words = [f"task={tmp_path}/task.py", f"task_args={args}", *QUICK]
    expected = {"a": 1e-5, "b": [2, False], "c": "7", "d": "007", "e": {"f": True, "g": None}}
    run("grpo", tmp_path / "run", *words)
    assert json.loads((tmp_path / "task.py.json").read_text()) == expected
    assert call("grpo", tmp_path / "run", "steps=3").task_args == expected
    assert "configure(**args)" in refusal(run, "grpo", tmp_path / "other", "task_args={a: 1}")


def test_adams_settings_by_hand(tmp_path):
    cfg = grpo.Config(lr=1.0, adam_betas=[0.5, 0.75], adam_eps=1.0)
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    optimizer = common.make_optimizer(cfg, layer)
    for gradient in (3.0, 0.0):
        layer.weight.grad = torch.full((1, 1), gradient)
        optimizer.step()
    second = (0.75 / 0.75) / ((0.75 * 0.25 * 9 / (1 - 0.75**2)) ** 0.5 + 1)
    assert layer.weight.item() == pytest.approx(-3 / 4 - second)
    assert "two numbers" in refusal(run, "grpo", tmp_path, "adam_betas=[0.9]")


@pytest.mark.slow
def test_8_bit_adam_resumes_exactly(tmp_path):
    from safetensors.torch import load_file

    words = ["optimizer=adamw8bit", "width=32", "show_every=0"]
    run("sft", tmp_path / "whole", *words)
    run("sft", tmp_path / "parts", *words, "steps=2")
    cfg = run("sft", tmp_path / "parts", *words)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    saved = load_file(cfg.run_folder.checkpoints().popitem()[1])
    states = [
        saved[key].dtype for key in saved if saved[key].shape == (257, 32) and "state1" in key
    ]
    assert sorted(states, key=str) == [torch.float32, torch.uint8]  # the embedding's; the head's


def test_an_object_and_a_verl_function_with_defaults_are_rewards(tmp_path):
    source = """
        import dataclasses
        @dataclasses.dataclass
        class Judge:
            def __call__(self, texts): return [1] * len(texts)
        judge = Judge()
        def compute_score(solution_str=None, extra_info=None): return len(solution_str)
    """
    write(tmp_path, {"r.py": source})
    records = score([f"{tmp_path}/r.py:judge", f"{tmp_path}/r.py:compute_score"])
    assert [record["reward"] for record in records] == [2, 3]


def test_an_async_reward_runs_on_the_thread_that_loaded_it(tmp_path):
    source = """
        import sqlite3
        db = sqlite3.connect(":memory:")
        async def f(texts): return [db.execute("select 7").fetchone()[0]] * len(texts)
    """
    write(tmp_path, {"r.py": source})
    assert score([f"{tmp_path}/r.py:f"])[0]["reward"] == 7
