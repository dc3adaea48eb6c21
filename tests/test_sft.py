"""sft.py against hand-worked numbers, transformers and TRL."""

import json

import pytest
import torch
from helpers import (
    arguments,
    assert_same_gradient,
    call,
    gradients,
    lines,
    logged,
    outcome,
    run,
    run_on,
    write_rows,
)
from safetensors.torch import load_file

import sft
from plainloop.tasks import spelling


def dialogue(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


# Unequal in length, so that a mean of means would differ from the mean over tokens.
DIALOGUES = [
    dialogue("hello", "the cat sat on the mat and said hello", "and the user?", "sat"),
    dialogue("the cat?", "no"),
    dialogue("a", "b c", "d", "e", "f", "the assistant said"),
    dialogue("the user said hello to the cat", "hello to the user"),
]
PLAIN = [
    {"prompt": "the cat", "completion": " sat on the mat and said hello"},
    {"prompt": "hello to the user and the", "completion": " cat"},
    {"prompt": "a", "completion": " b c"},
    {"prompt": "the", "completion": " user"},
]


def tokens_by_hand(tokenizer, row):
    """(ids, labels) under the template in conftest.py. -100 marks what is not taught."""
    ids = [tokenizer.bos_token_id]
    labels = [-100]
    for message in row["messages"]:
        pieces = [f"<|start|>{message['role']}\n", message["content"] + "<|end|>", "\n"]
        header, body, gap = (tokenizer.encode(p, add_special_tokens=False) for p in pieces)
        taught = body if message["role"] == "assistant" else [-100] * len(body)
        ids += header + body + gap
        labels += [-100] * len(header) + taught + [-100] * len(gap)
    return ids, labels


def test_the_row_that_the_docstring_works_by_hand():
    """The right token is the first of three, and the first position is not taught."""
    logits = torch.tensor([[[0.1, 0.6, 0.3], [0.2, 0.7, 0.1], [0.5, 0.25, 0.25]]]).log()
    logits.requires_grad_()
    logp = logits.log_softmax(dim=-1)[:, :, 0]
    loss = sft.sft_loss(logp, torch.tensor([[False, True, True]]), count=2)
    loss.backward()
    assert loss.item() == pytest.approx(1.15, abs=0.005)
    expected = [0, 0, 0, -0.4, 0.35, 0.05, -0.25, 0.125, 0.125]
    assert logits.grad.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_it_learns_the_replies_that_it_is_shown_and_not_their_prompts(tmp_path):
    def rows(letter, other, numbers):
        return [{"prompt": f"{other * 6}{n}", "completion": letter * 4} for n in numbers]

    held_out = write_rows(tmp_path / "held_out.jsonl", rows("a", "b", range(20, 24)))
    words = [f"eval_data={held_out}", "steps=25", "lr=0.02", "eval_every=25", "warm_steps=0"]
    for letter, other in ("ab", "ba"):
        data = write_rows(tmp_path / f"{letter}.jsonl", rows(letter, other, range(20)))
        run("sft", tmp_path / letter, f"data={data}", *words, "save_every=0")
    assert logged(tmp_path / "a", "loss", "eval")[0] > 4
    assert logged(tmp_path / "a", "loss", "eval")[1] < 1
    assert logged(tmp_path / "a", "token_accuracy", "eval")[1] >= 0.8
    # This run read "aaaaaa" in every prompt, and must not have learned to write it.
    assert logged(tmp_path / "b", "loss", "eval")[1] > 4


def test_epochs_set_the_steps_and_a_continued_run_is_the_same_run(tmp_path):
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', PLAIN)}", "eval_every=0"]
    words += ["rows_per_step=3", "lora_rank=2", "lora_dropout=0.2", "show_every=1"]
    run("sft", tmp_path / "whole", *words, "epochs=2")
    assert logged(tmp_path / "whole", "step") == [1, 2, 3]
    run("sft", tmp_path / "parts", *words, "steps=1")
    run("sft", tmp_path / "parts", *words, "steps=3")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_eval_and_sample_write_a_line_for_every_row(tmp_path):
    rows = [{"prompt": f"Spell out {n}:", "completion": "many"} for n in range(1000, 1011)]
    held_out = f"eval_data={write_rows(tmp_path / 'rows.jsonl', rows)}"
    folder = run("sft", tmp_path / "run").folder
    call("sft", folder, "mode=eval", held_out)
    call("sft", folder, "mode=sample", held_out, "max_new_tokens=3")
    for name in ("eval_samples.jsonl", "answers.jsonl"):
        assert [line["prompt"] for line in lines(folder / name)] == [row["prompt"] for row in rows]
    assert all(len(line["completion"]) <= 3 for line in lines(folder / "answers.jsonl"))


def test_numbers_in_words():
    assert [spelling.in_words(n) for n in (0, 13, 40, 99, 300, 417)] == [
        *("zero", "thirteen", "forty", "ninety-nine"),
        *("three hundred", "four hundred and seventeen"),
    ]
    train, held_out = ({row["answer"] for row in spelling.rows(s)} for s in ("train", "eval"))
    assert len(train | held_out) == 1000 and held_out and not train & held_out


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_held_out_metrics_are_those_of_transformers(architecture, checkpoint, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    data = write_rows(tmp_path / "rows.jsonl", DIALOGUES)
    words = [f"model={checkpoint(architecture)}", f"data={data}", f"eval_data={data}"]
    words += ["lora_rank=0", "steps=10", "lr=0.02", "rows_per_step=4", "micro_batch=3"]
    folder = call("sft", "sft_hf", *words, f"out_dir={tmp_path}/run", "device=cpu").folder

    tokenizer = AutoTokenizer.from_pretrained(folder / "final")
    model = AutoModelForCausalLM.from_pretrained(folder / "final")
    losses = []
    right = []
    for row in DIALOGUES:
        ids, labels = map(torch.tensor, tokens_by_hand(tokenizer, row))
        result = model(ids[None], labels=labels[None])
        right.append((result.logits[0, :-1].argmax(dim=-1) == labels[1:])[labels[1:] != -100])
        losses.append(result.loss.item() * len(right[-1]))
    every = torch.cat(right).float()
    after = json.loads((folder / "report.json").read_text())["after"]
    assert 0 < every.mean() < 1
    assert after["token_accuracy"] == pytest.approx(every.mean().item())
    assert after["loss"] == pytest.approx(sum(losses) / len(every), rel=1e-4)
    assert after["exact_match"] == sum(bool(row.all()) for row in right) / len(right)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [PLAIN, DIALOGUES], ids=["plain", "dialogues"])
def test_loss_and_lora_gradient_are_trls(rows, checkpoint, tmp_path, monkeypatch):
    from test_trl import SETTINGS, trl_step
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    folder = checkpoint("llama")
    their_rows = rows  # TRL makes its own tokens and mask from a prompt and a completion
    if rows is DIALOGUES:  # but for these it needs marks that most templates lack
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokens = [tokens_by_hand(tokenizer, row) for row in rows]
        their_rows = [{"input_ids": ids, "labels": labels} for ids, labels in tokens]
    config = SFTConfig(tmp_path, per_device_train_batch_size=4, **SETTINGS)
    expected, loss = trl_step(SFTTrainer, config, folder, their_rows, tmp_path)

    words = [f"model={folder}", f"adapter={tmp_path}/adapter", "lora_rank=4", "task="]
    words += [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "chat=false", "eval_every=0"]
    words += ["rows_per_step=4", "micro_batch=3", "steps=1", "max_grad_norm=1e9"]
    alone = gradients(monkeypatch, "sft", *arguments("sft", tmp_path / "alone", *words))[0]
    assert_same_gradient(alone, expected)
    assert logged(tmp_path / "alone", "loss") == pytest.approx([loss], rel=1e-5)

    if rows is DIALOGUES:
        run_on(3, "sft", tmp_path / "ranks", *words)
        # After one step, Adam's running mean is a tenth of the gradient.
        saved = load_file(next((tmp_path / "ranks/checkpoints").glob("*.safetensors")))
        summed = {name: 10 * saved[f"optimizer/{i}/exp_avg"] for i, name in enumerate(alone)}
        assert_same_gradient(summed, expected)
        assert logged(tmp_path / "ranks", "loss") == pytest.approx([loss], rel=1e-5)


@pytest.mark.slow
def test_each_stage_starts_from_the_one_before_and_transformers_loads_the_last(
    checkpoint, tmp_path
):
    from helpers import VARIED
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    pairs = [{"prompt": "hello", "chosen": "the cat", "rejected": "the mat"}]
    stages = {
        "sft": (DIALOGUES, "rows_per_step=2"),
        "lm_dpo": (pairs, "pairs_per_step=1"),
        "grpo": ([{"prompt": "hello"}], VARIED),
    }
    lr = 0.01
    model = checkpoint("llama")
    adapters = []
    for script, (rows, word) in stages.items():
        words = [f"model={model}", f"data={write_rows(tmp_path / f'{script}.jsonl', rows)}", word]
        words += [
            "max_new_tokens=16",
            "steps=1",
            f"lr={lr}",
            "lr_warmup=0",
            "eval_every=0",
            "device=cpu",
        ]
        model = (
            call(script, f"{script}_hf", *words, f"out_dir={tmp_path / script}").folder / "final"
        )
        weights = load_file(model / "adapter_model.safetensors")
        adapters.append(torch.cat([weights[k].flatten() for k in sorted(weights) if "lora_B" in k]))
    # Adam's first step moves each weight by lr, so only three in a row can reach three times that.
    assert [b.abs().max().item() for b in adapters] == pytest.approx([lr, 2 * lr, 3 * lr], rel=1e-2)

    call("grpo", tmp_path / "grpo", "mode=export")
    ids = torch.tensor([[1, 40, 50, 60]])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "grpo/export")
    adapted = AutoPeftModelForCausalLM.from_pretrained(model)
    torch.testing.assert_close(exported(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
