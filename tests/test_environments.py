"""Episodes of several turns, with a scripted model whose every turn is known."""

import json
import random

import pytest
import torch
from helpers import CPU, call, job_of, lines, logged, refusal, run, with_template, write_rows
from test_rewards import write

import grpo
from plainloop import common
from plainloop.models import loading, sampler
from plainloop.plumbing import plugins
from plainloop.plumbing.config import load_config
from plainloop.tasks import guess

COUNTER = '''
    class Counter:
        """As TRL's environment_factory wants it."""

        def reset(self, target, **kwargs):
            self.count = 0
            self.target = target
            return f" Count to {target}."

        def add(self, amount: int) -> int:
            """Add to the counter.

            Args:
                amount: How much.
            """
            self.count += amount
            return self.count

        def get_reward(self):
            return float(self.count == self.target)

    def count(environments, **kwargs):
        return [environment.count for environment in environments]
'''


def tool_call(amount):
    call = {"name": "add", "arguments": {"amount": amount}}
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


@pytest.fixture
def play(smol, tmp_path, monkeypatch):
    """play(a list of turns for each rollout) -> (setup, episodes, records)"""
    write(tmp_path, {"counter.py": COUNTER})
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go.", "target": 5}])

    def play(scripts, *overrides, template="qwen2_5"):
        words = [f"model={with_template(smol, template, tmp_path)}", f"data={data}", "task="]
        words += [f"environment={tmp_path}/counter.py:Counter", "eval_every=0", "max_new_tokens=64"]
        words += [f"rewards={{{tmp_path}/counter.py:count: 0}}", f"out_dir={tmp_path}/run"]
        cfg = load_config(grpo.Config, ["grpo_hf", *words, *overrides])
        setup = grpo.read_setup(cfg, job_of(cfg))
        turns = [list(script) for script in scripts]

        def scripted(prompts, rngs, cap):
            texts = [script.pop(0) for script in turns if script]
            assert len(texts) == len(prompts)  # all that go on are sampled together
            rows = [setup.tokenizer.encode(text + "<|im_end|>") for text in texts]
            return [
                sampler.completion(setup.tokenizer, [], ids, *[[0.0] * len(ids)] * 2)
                for ids in rows
            ]

        rngs = [common.rng(0, "test", i) for i in range(len(scripts))]
        rows = [setup.problems[0]] * len(scripts)
        episodes = setup.environment(scripted, rows, rngs)
        return setup, episodes, setup.reward(rows, episodes, (), 0)

    yield play
    plugins.forget()


@pytest.mark.slow
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3_instruct_2507"])
def test_a_tool_episode_has_the_templates_ids(template, play, tmp_path):
    from transformers import AutoTokenizer

    turns = [tool_call(2) + "\n" + tool_call(1), tool_call(2), "Done."]
    setup, [episode], [record] = play([turns], template=template)

    def calls(*amounts):
        made = [{"function": {"name": "add", "arguments": {"amount": n}}} for n in amounts]
        return {"role": "assistant", "content": "", "tool_calls": made}

    messages = [{"role": "user", "content": "Go. Count to 5."}, calls(2, 1)]
    messages += [{"role": "tool", "content": "2"}, {"role": "tool", "content": "3"}, calls(2)]
    messages += [{"role": "tool", "content": "5"}, {"role": "assistant", "content": "Done."}]
    theirs = AutoTokenizer.from_pretrained(tmp_path / template)
    tools = [setup.environment.example.add]
    expected = theirs.apply_chat_template(messages, tools=tools, return_dict=False)
    assert [*episode.prompt, *episode.ids] == expected[:-1]  # the template ends on a line break
    own = [token for token, sampled in zip(episode.ids, episode.sampled, strict=True) if sampled]
    assert theirs.decode(own) == "".join(turn + "<|im_end|>" for turn in turns)
    assert (record["reward"], record["turns"]) == (1, 3)


@pytest.mark.slow
def test_rollouts_share_no_state_and_mistakes_come_back_as_text(play):
    scripts = [
        [tool_call(5), "Done."],
        [tool_call(1), tool_call(1), tool_call(1)],  # max_turns ends it
        ["<tool_call>{oops</tool_call>", tool_call("x"), "I give up."],
        ['<tool_call>{"name": "reset", "arguments": {}}</tool_call>', "No."],
    ]
    _, episodes, records = play(scripts, "max_turns=3")
    assert [record["reward/count"] for record in records] == [5, 3, 0, 0]
    assert [record["reward"] for record in records] == [1, 0, 0, 0]
    assert "not valid JSON" in episodes[2].text and "unsupported operand" in episodes[2].text
    assert "Tool reset not found" in episodes[3].text


CHATTY = """
    class Chatty:
        def reset(self, **row):
            self.heard = ""
        def step(self, text):
            self.heard += text
            return STEP
        def get_reward(self):
            return len(set(self.heard))
"""


def chatty(tmp_path, step='"go on " * (len(text) + 1)'):
    write(tmp_path, {"chatty.py": CHATTY.replace("STEP", step)})
    task = "from plainloop.tasks.guess import demonstration, rows"
    write(tmp_path, {"task.py": task})
    words = [f"environment={tmp_path}/chatty.py:Chatty", f"task={tmp_path}/task.py"]
    return [*words, "rewards={}", "max_turns=3"]


def test_only_the_models_tokens_get_a_gradient_and_the_sampler_agrees(tmp_path, monkeypatch):
    seen = []
    split, loss = grpo.make_minibatches, grpo.grpo_loss

    def check_rollout(cfg, model, completions, *rest):
        for episode in completions.values():
            assert episode.turns == 3 and episode.sampled.count(False) > 12
            logp = model.logprobs([episode.prompt], [episode.ids])[0]
            own = torch.tensor(episode.sampled)
            torch.testing.assert_close(logp[own], torch.tensor(episode.logprobs)[own])
        return split(cfg, model, completions, *rest)

    def check_loss(logp, **arguments):
        logp.register_hook(lambda grad: seen.append(torch.equal(grad != 0, arguments["mask"])))
        return loss(logp, **arguments)

    monkeypatch.setattr(grpo, "make_minibatches", check_rollout)
    monkeypatch.setattr(grpo, "grpo_loss", check_loss)
    run("grpo", tmp_path / "run", *chatty(tmp_path), "steps=2", "beta=0", "eval_every=0")
    assert seen and all(seen)


def test_batching_changes_no_episode_and_an_observation_is_read_in_one_pass(tmp_path, monkeypatch):
    words = [*chatty(tmp_path, '"x" * 300'), "steps=1", "eval_every=0"]
    run("grpo", tmp_path / "alone", *words, "sample_batch=1")
    passes = []
    load = loading.load_model

    def counting(*args, **options):
        model = load(*args, **options)
        model.register_forward_hook(lambda *_: passes.append(1))
        return model

    monkeypatch.setattr(loading, "load_model", counting)
    run("grpo", tmp_path / "together", *words)
    assert len(passes) <= 3 * 8 + 8  # a pass for each sampled token, and a few for the loss
    alone, together = (lines(tmp_path / name / "samples.jsonl") for name in ("alone", "together"))
    assert [s["completion"] for s in alone] == [s["completion"] for s in together]


def test_the_context_ends_an_episode(tmp_path):
    run("grpo", tmp_path / "run", *chatty(tmp_path, '"x" * 5000'), "steps=1", "eval_every=0")
    assert logged(tmp_path / "run", "turns") == [1]
    assert logged(tmp_path / "run", "length_capped") == [1]


@pytest.mark.parametrize(("step", "said"), [("1 / 0", "step raised Zero"), ("7", "text or None")])
def test_an_environments_error_names_its_row(step, said, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}])
    message = refusal(run, "grpo", tmp_path / "run", *chatty(tmp_path, step), f"data={data}")
    assert "rows.jsonl, line 1" in message and said in message


def test_the_guessing_game_needs_its_feedback():
    for row in guess.rows("eval"):
        game = guess.Game()
        game.reset(**row)
        number = int(row["prompt"][:2]) + 3
        for jump in (2, 1, 0):
            number += {">": jump, "<": -jump, None: 0}[game.step(str(number))]
        assert game.won
    held_out = {row["prompt"] for row in guess.rows("eval")}
    taught = {guess.demonstration(random.Random(n))[0] for n in range(500)}
    assert not held_out & (taught | {row["prompt"] for row in guess.rows("train")})


def test_the_guessing_game_runs_in_every_mode(tmp_path):
    words = ["steps=2", "warm_steps=100", "width=32", "eval_size=7", f"out_dir={tmp_path}"]
    call("grpo", "grpo_guess", *words, f"device={CPU}")
    for mode in ("eval", "sample", "export"):
        call("grpo", tmp_path, f"mode={mode}")
    assert max(sample["turns"] for sample in lines(tmp_path / "eval_samples.jsonl")) == 3
