"""How a step's rows are cut into passes changes no gradient, in any script."""

import pytest
from helpers import ROOT, arguments, assert_same_gradient, gradients
from rewards import varied

import reinforce

UNEVEN = "max_new_tokens=30 warm_steps=120 lora_rank=2 lora_dropout=0.2"  # replies of many lengths
CASES = [
    ("sft", ""),
    *[
        (script, f"data={ROOT}/docs/examples/capitals.csv")
        for script in ("lm_dpo", "kto", "reward_model")
    ],
    ("distill", UNEVEN),
    ("grpo", f"{UNEVEN} minibatches=2 dynamic_sampling=true loss=cispo"),
    *[("grpo", f"{UNEVEN} average={kind}") for kind in ("token", "sequence", "constant")],
    ("flow_dpo", ""),
    ("flow_grpo", ""),
    ("reinforce", "baseline=leave_one_out"),
]


@pytest.mark.parametrize(("script", "words"), CASES, ids=lambda text: text[-12:])
@pytest.mark.usefixtures("few_rows")
def test_micro_batches_do_not_change_the_gradient(script, words, tmp_path, monkeypatch):
    rollouts = reinforce.rollouts

    def paid_by_shape(*args, **kwargs):  # a barely trained LM may give every graph one answer
        return [r | {"reward": varied([r["edges"]])[0]} for r in rollouts(*args, **kwargs)]

    monkeypatch.setattr(reinforce, "rollouts", paid_by_shape)

    def gradient(size):
        sizes = [f"micro_batch={size}", f"sample_batch={size}"][: 1 if script == "reinforce" else 2]
        own = [*words.split(), *sizes, "steps=1", "eval_every=0"]
        return gradients(monkeypatch, script, *arguments(script, tmp_path / str(size), *own))[0]

    whole = gradient(64)
    tolerance = 1e-3 if script.startswith(("flow", "reinforce")) else 1e-4
    for size in (1, 3):
        assert_same_gradient(gradient(size), whole, tolerance)
