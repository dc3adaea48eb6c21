"""reward_model.py against TRL and transformers, and classifiers as rewards."""

import pytest
import torch
from conftest import downloaded
from helpers import (
    assert_same_gradient,
    call,
    gradients,
    lines,
    logged,
    randomise,
    refusal,
    run,
    write_rows,
)
from safetensors.torch import load_file, save_file
from test_rewards import score
from test_structure import pasted
from test_trl import SETTINGS

from plainloop.tasks import sentiment

TEXTS = [("the cat", "sat on the mat", "said no"), ("hello", "the user", "bye"), ("a", "b", "c d")]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in TEXTS]


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def test_the_pair_that_the_docstring_works_by_hand():
    scores = torch.tensor([[1.5, 0.5]], requires_grad=True)
    loss = pasted("reward_model")(scores)
    loss.backward()
    assert [loss.item(), *scores.grad[0].tolist()] == pytest.approx([0.31, -0.27, 0.27], abs=0.005)


@pytest.mark.slow
def test_loss_and_gradient_are_trls(checkpoint, tmp_path, monkeypatch):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import RewardConfig, RewardTrainer

    expected = {}

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            for name, p in model.named_parameters():
                if p.requires_grad:
                    name = name.removeprefix("base_model.model.").removesuffix(".default.weight")
                    expected[name.replace("modules_to_save", "weight")] = p.grad.clone()

    sides = ("chosen", "rejected")
    rows = [{side: chat(pair["prompt"], pair[side]) for side in sides} for pair in PAIRS]
    keys = {"per_device_train_batch_size": 3, "center_rewards_coefficient": 0.1}
    trainer = RewardTrainer(
        str(checkpoint("llama")),
        args=RewardConfig(tmp_path, model_init_kwargs={"dtype": "float32"}, **keys, **SETTINGS),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS"),
        callbacks=[Record()],
    )
    randomise(trainer.model, 0.05, only="lora_B").save_pretrained(tmp_path / "adapter")
    loss = trainer.train().training_loss

    words = [f"model={checkpoint('llama')}", f"adapter={tmp_path}/adapter", "center_weight=0.1"]
    words += [f"data={write_rows(tmp_path / 'rows.jsonl', PAIRS)}", "pairs_per_step=3", "steps=1"]
    words += ["eval_every=0", "micro_batch=2", f"out_dir={tmp_path}/run"]
    assert_same_gradient(gradients(monkeypatch, "reward_model", *words)[0], expected)
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(loss, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "rank"), [("llama", 2), ("qwen3", 0), ("gpt2", 2), ("moe", 0)])
def test_the_result_scores_alike_in_transformers_in_peft_and_as_a_reward(
    family, rank, checkpoint, tmp_path
):
    from peft import AutoPeftModelForSequenceClassification
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    data = write_rows(tmp_path / "rows.jsonl", PAIRS)
    words = [f"model={checkpoint(family)}", f"data={data}", f"eval_data={data}", "lr=0.003"]
    folder = call(
        "reward_model", *words, "steps=3", f"lora_rank={rank}", f"out_dir={tmp_path}/a"
    ).folder
    for mode in ("export", "eval", "sample"):
        call("reward_model", folder, f"mode={mode}")
    ours = [[s["chosen_score"], s["rejected_score"]] for s in lines(folder / "eval_samples.jsonl")]
    assert all(chosen > rejected for chosen, rejected in ours)
    ours = torch.tensor(ours)

    def agree(scores):
        torch.testing.assert_close(torch.as_tensor(scores).view(-1, 2), ours, atol=1e-4, rtol=0)

    agree([line["scores"] for line in lines(folder / "answers.jsonl")])
    tokenizer = AutoTokenizer.from_pretrained(folder / "export")
    chats = [chat(prompt, reply) for prompt, *replies in TEXTS for reply in replies]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    agree(AutoModelForSequenceClassification.from_pretrained(folder / "export")(**batch).logits)
    if rank:
        options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
        adapted = AutoPeftModelForSequenceClassification.from_pretrained(
            folder / "final", **options
        )
        agree(adapted(**batch).logits)

    def as_reward(name):
        groups = [score([str(folder / name)], replies, {"prompt": p}) for p, *replies in TEXTS]
        return [record["reward"] for group in groups for record in group]

    agree(as_reward("final"))
    (folder / "export/plainloop.json").unlink()  # now it is anybody's classifier
    agree(as_reward("export"))
    assert "classifier" in refusal(
        call, "grpo", "grpo_hf", f"model={folder}/final", f"out_dir={tmp_path}/b"
    )


def test_grpo_follows_a_tiny_reward_model(tmp_path):
    pairs = [{"prompt": f"{i}+1=", "chosen": str(i), "rejected": "<calc>"} for i in range(40)]
    data = write_rows(tmp_path / "rows.jsonl", pairs)
    folder = run(
        "reward_model", tmp_path / "judge", f"data={data}", "lora_rank=2", "lr=0.02"
    ).folder
    assert logged(folder, "preference_accuracy", "eval")[::2] == [0.5, 1]
    words = [f"rewards={{{folder}/final: 1}}", "steps=24", "lr=0.03", "eval_size=32"]
    run("grpo", tmp_path / "policy", *words, "group_size=32", "max_new_tokens=2", "eval_every=24")
    before, after = logged(tmp_path / "policy", "reward/final", "eval")
    assert after > before + 0.03  # five seeds gain 0.07 to 0.11; chance gives about 0.01
    assert "no sequence classifier" in refusal(score, [f"{tmp_path}/policy/final"])


@pytest.mark.slow
def test_a_hub_classifier_gives_the_probability_of_the_chosen_label():
    downloaded(sentiment.JUDGE)
    assert "NEGATIVE, POSITIVE. Choose one" in refusal(score, [sentiment.JUDGE])
    assert "Choose one" in refusal(score, [f"{sentiment.JUDGE}#HAPPY"])
    texts = [" a joy.", " rather long, but not all bad.", " a mess."] * 6 + [" dull" * 600]
    records = score([f"{sentiment.JUDGE}#POSITIVE"], texts, {"prompt": "The film is"})
    expected = sentiment.positive(["The film is"] * 18, texts[:18])
    assert [record["reward"] for record in records[:18]] == pytest.approx(expected, abs=1e-4)


def test_an_lstm_reward_model_that_lacks_a_weight_is_refused(tmp_path):
    final = run("reward_model", tmp_path / "run", "model=lstm", "steps=1").folder / "final"
    assert len(score([str(final)])) > 0
    weights = load_file(final / "model.safetensors")
    del weights["out_proj.bias"]
    save_file(weights, final / "model.safetensors")
    assert "lacks the weight out_proj.bias" in refusal(score, [str(final)])
