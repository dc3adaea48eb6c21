"""What people type from habit works, or points to our key."""

import pytest
from helpers import refusal, run
from safetensors.torch import load_file

import grpo
import lm_dpo
import sft
from plainloop import common
from plainloop.plumbing import plot
from plainloop.plumbing.config import load_config


def config(script, *words):
    return load_config(script.Config, [*words, "out_dir=/nonexistent/run"])


@pytest.mark.parametrize(
    ("word", "rewards"),
    [
        ("pkg.module:f", {"pkg.module:f": 1}),
        ("answer,last_number", {"answer": 1, "last_number": 1}),
        ("[answer, mine.py:f]", {"answer": 1, "mine.py:f": 1}),
        ("{answer: 0.5}", {"answer": 0.5}),
        ("", {}),
    ],
)
def test_a_reward_with_no_weight_weighs_1(word, rewards):
    assert config(grpo, f"rewards={word}").rewards == rewards


def test_options_may_have_dashes():
    cfg = config(
        sft, "sft_char", "--lora-rank", "8", "--tensorboard", "--lr=3e-4", "--system_prompt", "a=b"
    )
    assert (cfg.lora_rank, cfg.tensorboard, cfg.lr, cfg.system_prompt) == (8, True, 3e-4, "a=b")
    assert config(sft, "--model", "lstm").model == "lstm"


def test_a_warmup_below_1_is_a_share_of_the_steps():
    share, steps = (config(sft, "steps=30", "lr=3", f"lr_warmup={n}") for n in (0.1, 3))
    for cfg in (share, steps):
        assert [common.learning_rate(cfg, step) for step in range(1, 5)] == [1, 2, 3, 3]
    assert type(steps.lr_warmup) is int
    assert "lr_warmup must be" in refusal(config, sft, "lr_warmup=2.5")


def test_all_linear_means_every_linear_layer(tmp_path):
    saved = []
    for name, targets in [("a", "all-linear"), ("b", "")]:
        run("sft", tmp_path / name, "lora_rank=2", f"lora_targets={targets}", "steps=1")
        saved.append(load_file(tmp_path / name / "final/adapter_model.safetensors").keys())
    assert saved[0] == saved[1] and len(saved[0]) == 14


@pytest.mark.parametrize(
    ("script", "theirs", "ours"),
    [
        (sft, "learning_rate", "lr"),
        (sft, "per_device_train_batch_size", "rows_per_step"),
        (lm_dpo, "per_device_train_batch_size", "pairs_per_step"),
        (lm_dpo, "loss_type", "loss"),
        (grpo, "num_generations", "group_size"),
    ],
)
def test_trls_names_point_to_ours(script, theirs, ours):
    assert f"(here that is {ours})" in refusal(config, script, f"--{theirs}", "1")


@pytest.mark.slow
def test_the_legend_covers_no_panel(tmp_path):
    folders = [tmp_path / (name * 60) for name in "ab"]
    for folder in folders:
        folder.mkdir()
        (folder / "metrics.jsonl").write_text('{"step": 1, "split": "eval", "loss": 1, "kl": 2}\n')
    figure = plot.draw(folders, [])
    figure.canvas.draw()
    [legend] = figure.legends
    assert not any(legend.get_window_extent().overlaps(a.get_window_extent()) for a in figure.axes)
