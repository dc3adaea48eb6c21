"""One step of our real scripts against TRL's trainers, from the same non-zero adapter."""

import pytest
import torch
from helpers import VARIED, assert_same_gradient, gradients, logged, randomise, replay, write_rows
from rewards import varied

pytestmark = pytest.mark.slow
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "max_steps": 1,
    "save_strategy": "no",
}
SETTINGS |= {
    "max_grad_norm": 0,
    "activation_checkpointing": False,
    "disable_tqdm": True,
    "logging_steps": 1,
}


def trl_step(trainer_class, config, folder, rows, tmp_path, before=lambda trainer: None, **parts):
    """One step in TRL: (its gradient under our names, its loss). It saves tmp_path/adapter."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    seen = {}

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            for name, p in model.named_parameters():
                if p.requires_grad:
                    seen[name.removeprefix("base_model.model.").removesuffix(".default.weight")] = (
                        p.grad.clone()
                    )

    adapter = LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", task_type="CAUSAL_LM")
    config.model_init_kwargs = {"dtype": "float32"}
    trainer = trainer_class(
        str(folder),
        args=config,
        train_dataset=Dataset.from_list(rows),
        peft_config=adapter,
        callbacks=[Record()],
        **parts,
    )
    randomise(trainer.model, 0.05, only="lora_B").save_pretrained(tmp_path / "adapter")
    before(trainer)
    return seen, trainer.train().training_loss


@pytest.fixture(autouse=True)
def base_as_reference(monkeypatch):
    """TRL's reference here is the base, not the adapter's start. Ours must be the same."""
    from plainloop.models import lora

    copy = lora.frozen_copy

    def base_only(model):
        twin = copy(model)
        for layer in lora.lora_layers(twin).values():
            layer.lora_B.zero_()
        return twin

    monkeypatch.setattr(lora, "frozen_copy", base_only)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"loss_type": "grpo"}, ["average=sequence"]),
        ({"loss_type": "dapo", "scale_rewards": "batch"}, ["average=token", "scale=batch"]),
        ({"loss_type": "dr_grpo", "scale_rewards": "none"}, ["average=constant", "scale=none"]),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            ["average=sequence", "ratio=sequence"],
        ),
        ({"loss_type": "cispo", "epsilon_high": 5.0}, ["loss=cispo"]),
        ({"loss_type": "grpo", "entropy_coef": 0.5}, ["average=sequence", "entropy_weight=0.5"]),
    ],
    ids=["grpo", "dapo", "dr_grpo", "gspo", "cispo", "entropy"],
)
def test_grpo_gradient(theirs, ours, checkpoint, tmp_path, monkeypatch):
    from trl import GRPOConfig, GRPOTrainer

    rows = [
        {"prompt": [{"role": "user", "content": text}]}
        for text in ("the cat sat on the mat", "hello")
    ]
    replies = [[40, 41, 0], [50] * 8, [0], [60, 61, 62, 63, 0]]  # unequal lengths, and one cut off

    def fixed(prompt):
        return [[i + len(prompt) % 7 if i else 0 for i in reply] for reply in replies]

    def trl_generate(prompt_ids, *args, **kwargs):
        return [fixed(prompt)[n % 4] for n, prompt in enumerate(prompt_ids)], None, None

    def same_completions(trainer):
        trainer._generate_single_turn = trl_generate

    sizes = {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 8}
    config = GRPOConfig(
        tmp_path,
        beta=0.3,
        temperature=0.7,
        use_bias_correction_kl=False,
        **sizes | SETTINGS | theirs,
    )
    expected, loss = trl_step(
        GRPOTrainer,
        config,
        checkpoint("llama"),
        rows,
        tmp_path,
        same_completions,
        reward_funcs=varied,
    )

    replay(monkeypatch, lambda n, prompt: fixed(prompt)[n % 4])
    words = [
        "grpo_hf",
        f"model={checkpoint('llama')}",
        f"adapter={tmp_path}/adapter",
        f"out_dir={tmp_path}/run",
        VARIED,
    ]
    words += [
        f"data={write_rows(tmp_path / 'rows.jsonl', rows)}",
        "prompts_per_step=2",
        "group_size=4",
        "micro_batch=3",
    ]
    words += [
        "max_new_tokens=8",
        "beta=0.3",
        "temperature=0.7",
        "steps=1",
        "eval_every=0",
        "device=cpu",
    ]
    assert_same_gradient(gradients(monkeypatch, "grpo", *words, *ours)[0], expected)
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(loss, abs=1e-5)
    assert logged(tmp_path / "run", "kl")[0] > 1e-3


@pytest.mark.parametrize(
    ("theirs", "ours", "chat"),
    [
        ("sigmoid", [], True),
        ("sigmoid", [], False),
        ("ipo", ["loss=ipo"], True),
        ("hinge", ["loss=hinge"], True),
    ]
    + [("sigmoid_norm", ["length_normalize=true"], False)],
)
def test_dpo_loss_and_gradient(theirs, ours, chat, checkpoint, tmp_path, monkeypatch):
    from trl import DPOConfig, DPOTrainer

    texts = [
        ("the cat ", "sat on the mat", "said no"),
        ("hello", " to the user and the cat", " bye"),
        ("a", " b", " c d"),
    ]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [dict(zip(roles, row, strict=True)) for row in texts]
    rows = (
        [{k: [{"role": roles[k], "content": v}] for k, v in row.items()} for row in rows]
        if chat
        else rows
    )
    config = DPOConfig(
        tmp_path, beta=0.2, loss_type=[theirs], per_device_train_batch_size=3, **SETTINGS
    )
    expected, loss = trl_step(DPOTrainer, config, checkpoint("llama"), rows, tmp_path)

    words = [
        "lm_dpo_hf",
        f"model={checkpoint('llama')}",
        f"adapter={tmp_path}/adapter",
        f"out_dir={tmp_path}/run",
    ]
    words += [
        f"data={write_rows(tmp_path / 'rows.jsonl', rows)}",
        "pairs_per_step=3",
        "beta=0.2",
        "steps=1",
    ]
    assert_same_gradient(
        gradients(monkeypatch, "lm_dpo", *words, "eval_every=0", "chat=false", "device=cpu", *ours)[
            0
        ],
        expected,
    )
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(loss, rel=1e-4)
    assert not torch.isclose(torch.tensor(loss), torch.tensor(2.0).log(), atol=1e-4)
