"""mode=eval rewards=...: what the model writes, and what the rewards make of it."""

import json
import statistics

import pytest
from helpers import call, lines, refusal, run, run_on, write_rows
from test_rewards import reward_key

from plainloop.plumbing.compare import compare_runs

PROMPTS = [f"the cat {'sat ' * (n % 4)}on mat {n}" for n in range(12)]
LENGTH = "def f(texts): return [len(text) for text in texts]"
# For each script: a training row's other columns, and a metric of its own.
OWN = {
    "sft": ({"completion": "hello"}, "loss"),
    "lm_dpo": ({"chosen": "hello", "rejected": "no"}, "preference_accuracy"),
    "kto": ({"chosen": "hello", "rejected": "no"}, "margin"),
    "distill": ({}, "teacher_kl"),
    "grpo": ({}, "reward"),
}


def result(folder):
    return json.loads((folder / "eval.json").read_text()), lines(folder / "eval_samples.jsonl")


def greedy(folder, prompts, new_tokens):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    replies = []
    for prompt in prompts:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
        new = ids[0, inputs.input_ids.size(1) :].tolist()
        replies.append(tokenizer.decode([i for i in new if i not in model.config.eos_token_id]))
    return replies


@pytest.fixture
def evaluate(checkpoint, tmp_path):
    """Score the untrained checkpoint on some rows. Returns eval.json and the samples."""

    def scored(script, rows, *words, out_dir="run"):
        held = write_rows(tmp_path / "held.jsonl", rows)
        base = checkpoint("llama")
        words += (f"model={base}", f"eval_data={held}", "max_new_tokens=6", "temperature=0")
        words += (f"teacher={base}",) if script == "distill" else ()
        call(script, *words, "mode=eval", "device=cpu", f"out_dir={tmp_path / out_dir}")
        return result(tmp_path / out_dir)

    return scored


def test_every_script_scores_transformers_greedy_replies(evaluate, checkpoint, tmp_path, capsys):
    wanted = greedy(checkpoint("llama"), PROMPTS, 6)
    lengths = list(map(len, wanted))
    for script, (columns, own) in OWN.items():
        rows = [{"prompt": prompt} | columns for prompt in PROMPTS]
        scored, samples = evaluate(script, rows, reward_key(tmp_path, LENGTH), out_dir=script)
        assert [one["completion"] for one in samples] == wanted, script
        assert [one["reward/f"] for one in samples] == lengths
        assert scored["reward"] == scored["reward/f"] == pytest.approx(statistics.mean(lengths))
        assert scored["reward_se"] == pytest.approx(statistics.stdev(lengths) / 12**0.5)
        assert own in scored and scored["score"]["metric"] == "reward"

    capsys.readouterr()
    compare_runs([tmp_path / script for script in OWN])
    assert capsys.readouterr().out.count("reward +0.000 on the same 12 prompts") == 4


@pytest.mark.parametrize("script", ["sft", "lm_dpo", "kto"])
def test_rows_may_be_prompts_alone(script, evaluate, checkpoint, tmp_path):
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS[:3]]
    words = [reward_key(tmp_path, LENGTH), *([] if script == "sft" else ["pool_size=1"])]
    for rows in ([{"prompt": one} for one in PROMPTS[:3]], [{"messages": one} for one in chats]):
        scored, samples = evaluate(script, rows, *words)
        assert [one["completion"] for one in samples] == greedy(checkpoint("llama"), chats, 6)
        assert "loss" not in scored and scored["score"]["metric"] == "reward"
    if script == "sft":  # the cache must not hand those rows to a command that needs replies
        assert "no reply to teach" in refusal(evaluate, script, rows)


def said(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.mark.parametrize(
    ("script", "row"),
    [
        ("sft", {"prompt": "a", "completion": "7"}),
        ("sft", {"prompt": "a", "completion": "It is seven", "target": "7"}),
        ("sft", {"prompt": "a", "reward_model": {"ground_truth": "7"}}),
        ("sft", {"messages": said("a", "b", "c", "7")}),
        ("lm_dpo", {"prompt": "a", "chosen": "b", "rejected": "c", "final_answer": "7"}),
        ("kto", {"prompt": "a", "completion": "b", "label": False, "answer": "7"}),
    ],
)
def test_a_reward_gets_the_rows_answer(script, row, evaluate, tmp_path, capsys):
    source = "async def f(answer): return list(map(float, answer))\n"
    source += "def g(solution_str, ground_truth): return 10 * float(ground_truth)"
    key = reward_key(tmp_path, source, "f", "g").replace("}", ", answer: 0}")
    scored, samples = evaluate(script, [row, row], key)
    assert (scored["reward"], scored["reward/answer"], len(samples)) == (77, 0, 1)
    assert "nothing reads" not in capsys.readouterr().err


def test_each_source_has_its_own_answers(checkpoint, tmp_path):
    from transformers import AutoTokenizer

    base = checkpoint("llama")
    [three] = AutoTokenizer.from_pretrained(base).encode("3", add_special_tokens=False)
    rows = [{"prompt": "a", "completion": "x", "target": "1"}, {"prompt": "b", "completion": "2"}]
    rows += [{"input_ids": [9, 8, three], "labels": [-100, -100, three]}, {"query": "c"}]
    files = [str(write_rows(tmp_path / f"{n}.jsonl", [row])) for n, row in enumerate(rows)]
    key = reward_key(tmp_path, "def f(answer): return [one and float(one) for one in answer]")
    words = [f"model={base}", f"eval_data=[{', '.join(files)}]", key, "max_new_tokens=2"]
    call("sft", *words, "mode=eval", "device=cpu", f"out_dir={tmp_path}/run")
    scored, samples = result(tmp_path / "run")
    assert [one["reward"] for one in samples] == [1, 2, 3, None]
    assert scored["reward"] == 2 and "loss" in scored


def test_a_conversation_is_answered_at_its_last_reply(evaluate, checkpoint, tmp_path):
    chat = said("the cat", "sat", "on the", "mat")
    key = reward_key(tmp_path, f"def f(messages): return [one == {chat} for one in messages]")
    _, [sample] = evaluate("sft", [{"messages": chat}], key)
    assert [sample["completion"]] == greedy(checkpoint("llama"), [chat[:-1]], 6)
    assert sample["reward"] == 1


def test_a_label_is_no_answer_and_a_refusal_keeps_the_last_result(evaluate, tmp_path):
    rows = [{"prompt": "a", "completion": "b", "label": True}]
    before = evaluate("kto", rows, reward_key(tmp_path, LENGTH))
    assert "needs the column answer" in refusal(evaluate, "kto", rows, "rewards=answer")
    broken = reward_key(tmp_path, "def f(texts): return 1 / 0")
    assert "held.jsonl, line 1" in refusal(evaluate, "kto", rows, broken)
    assert "max_new_tokens=6" in refusal(
        evaluate, "sft", [{"prompt": "z" * 125}], reward_key(tmp_path, LENGTH)
    )
    assert result(tmp_path / "run") == before


@pytest.mark.parametrize("script", ["sft", "lm_dpo"])
def test_a_run_is_scored_on_the_rows_that_it_held_out(script, tmp_path):
    columns, own = OWN[script]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"q{n}"} | columns for n in range(60)])
    folder = run(script, tmp_path / "run", f"data={data}", "eval_size=9", "steps=2").folder
    call(script, folder, "mode=eval")
    plain, held = result(folder)
    assert "reward" not in plain  # although lm_dpo's config names rewards

    key = reward_key(tmp_path, LENGTH)
    call(script, folder, "mode=eval", key)
    scored, samples = result(folder)
    assert [one["prompt"] for one in samples] == [one["prompt"] for one in held]
    assert scored[own] == plain[own]

    data.unlink()
    others = write_rows(tmp_path / "others.jsonl", [{"prompt": "new"}])
    call(script, folder, "mode=eval", key, f"eval_data={others}")
    assert {one["prompt"] for one in result(folder)[1]} == {"new"}


@pytest.mark.slow
def test_three_ranks_score_two_prompts_as_one_does(tmp_path):
    held = write_rows(tmp_path / "held.jsonl", [{"prompt": p, "completion": "a"} for p in "xy"])
    words = ["mode=eval", f"eval_data={held}", reward_key(tmp_path, LENGTH), "temperature=1"]
    run("sft", tmp_path / "one", *words)
    run_on(3, "sft", tmp_path / "three", *words)
    one, three = (result(tmp_path / name)[1] for name in ("one", "three"))
    assert three == [pytest.approx(sample, abs=1e-4) for sample in one]
