"""Each script moves towards its reward, and away from it when the reward's weight is negative.

Both signs are run, so that drift alone cannot pass. A flipped advantage or a swapped pair fails.
"""

import statistics

import pytest
from helpers import logged, run

pytestmark = pytest.mark.slow

REWARDS = """
def vowels(texts):
    return [sum(letter in "aeiou" for letter in text) / 8 for text in texts]

def loudness(waveforms):
    return waveforms.std(dim=1).log()
"""
# script: (reward, settings)
FLOW = "steps=12 lr=1e-3 ema=false group_size=8 prompts_per_step=8 warm_steps=100".split()
CASES = {
    "grpo": ("vowels", ["steps=12", "lr=0.01", "group_size=16", "warm_steps=60", "eval_size=64"]),
    "lm_dpo": (
        "vowels",
        ["steps=12", "lr=0.01", "pairing=plain", "weighting=none", "nll_weight=1", "warm_steps=60"],
    ),
    "flow_dpo": ("loudness", FLOW),
    "flow_grpo": ("loudness", FLOW),
}


def rewards(tmp_path, name, weight):
    (tmp_path / "r.py").write_text(REWARDS)
    return f"rewards={{{tmp_path}/r.py:{name}: {weight}}}"


@pytest.mark.parametrize("script", CASES)
def test_held_out_reward_follows_the_sign_of_its_weight(script, tmp_path):
    name, words = CASES[script]
    key = "quality" if script == "lm_dpo" else "reward"
    reached = {}
    for weight in (1, -1):
        folder = tmp_path / str(weight)
        run(
            script,
            folder,
            *words,
            rewards(tmp_path, name, weight),
            "eval_every=100",
            "save_every=0",
        )
        reached[weight] = logged(folder, key, "eval")[-1] / weight
    assert reached[1] > reached[-1] + 0.05


def test_the_controller_takes_more_steps_if_they_pay_and_fewer_if_they_cost(tmp_path, monkeypatch):
    import reinforce

    rollouts = reinforce.rollouts
    words = [
        "steps=12",
        "lr=0.02",
        "group_size=16",
        "entropy_weight=0",
        "eval_every=0",
        "token_budget=99",
    ]
    for weight in (1, -1):

        def pay_for_nodes(*args, **options):
            return [
                record | {"reward": weight * len(record["nodes"])}
                for record in rollouts(*args, **options)
            ]

        monkeypatch.setattr(reinforce, "rollouts", pay_for_nodes)
        run("reinforce", tmp_path / str(weight), *words, "baseline=leave_one_out", "save_every=0")
        earned = logged(tmp_path / str(weight), "reward")
        assert statistics.mean(earned[-3:]) > statistics.mean(earned[:2]) + 0.3, weight
