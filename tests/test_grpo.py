import json
import math

import pytest
import torch
from helpers import (
    CPU,
    ROOT,
    arguments,
    assert_same_gradient,
    call,
    gradients,
    idle_run,
    lines,
    logged,
    outcome,
    refusal,
    replay,
    run,
    write_rows,
)

import grpo
from plainloop import common
from plainloop.common import pass_at_k, standard_errors
from plainloop.models import sampler
from plainloop.models.decoder import LM
from plainloop.models.rows import pad
from plainloop.plumbing.plugins import load_task


def test_huge_log_ratios_give_finite_gradients():
    logp = torch.tensor([[200.0, -200.0, 200.0, -200.0]] * 2, requires_grad=True)
    mask, zeros = torch.tensor([[True, True, False, False]] * 2), torch.zeros(2, 4)
    for sequence_ratio in (False, True):
        loss = grpo.grpo_loss(
            logp, zeros, zeros, torch.tensor([1.0, -1.0]), mask, 0.1, sequence_ratio=sequence_ratio
        )[0]
        (gradient,) = torch.autograd.grad(loss.sum(), logp)
        assert (
            gradient.norm().isfinite() and not gradient[:, 2:].any() and (gradient[:, 1] < 0).all()
        )


@pytest.fixture
def scored(monkeypatch):
    """The replies that reach the loss."""
    replies, logprobs = [], LM.logprobs
    monkeypatch.setattr(
        LM, "logprobs", lambda m, p, c, *t: replies.extend(c * len(t)) or logprobs(m, p, c, *t)
    )
    return replies


def test_sampled_ids_reach_the_loss_without_being_encoded_again(tmp_path, monkeypatch, scored):
    spelled = [*b"<calc>", 256]  # the canonical split is one token
    replay(monkeypatch, lambda n, prompt: spelled)
    idle_run("grpo", tmp_path, "steps=1", "eval_every=0")
    assert scored == [spelled] * 16  # under the reference, and under the policy


def test_the_loop_masks_tool_output(tmp_path, monkeypatch):
    sampled, masks, loss = [True, True, False, False, True], [], grpo.grpo_loss
    replay(monkeypatch, lambda n, prompt: [257, 259, 49 + n, 259, 256], sampled)
    monkeypatch.setattr(
        grpo, "grpo_loss", lambda logp, **k: masks.extend(k["mask"].tolist()) or loss(logp, **k)
    )
    run("grpo", tmp_path, "steps=1")
    assert masks == [sampled] * 8 and logged(tmp_path, "tokens") == [3]


def test_a_sampler_that_disagrees_with_the_loss_stops_the_run(tmp_path, monkeypatch):
    calls, generate = [], sampler.generate

    def too_cold_from_step_3(*args, temperature, **options):
        calls.append(1)
        return generate(*args, temperature=0.3 if len(calls) > 2 else temperature, **options)

    monkeypatch.setattr(sampler, "generate", too_cold_from_step_3)
    assert "logprob_gap" in refusal(run, "grpo", tmp_path, "eval_every=0", "save_every=0")
    assert all(0 <= gap < 1e-5 for gap in logged(tmp_path, "logprob_gap"))
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-00000002.safetensors"]


def test_groups_are_by_position_even_when_rows_share_a_prompt(tmp_path, monkeypatch):
    (tmp_path / "r.py").write_text(
        "def f(texts, bonus): return [sum(map(ord, t)) % 7 + b for t, b in zip(texts, bonus)]"
    )

    def gradient(bonus):
        data = write_rows(
            tmp_path / f"{bonus}.jsonl", [{"prompt": "1+1=", "bonus": b} for b in (0, bonus)]
        )
        words = [f"data={data}", f"rewards={{{tmp_path}/r.py:f: 1}}", "steps=1", "eval_every=0"]
        return gradients(monkeypatch, "grpo", *arguments("grpo", tmp_path / str(bonus), *words))[0]

    assert_same_gradient(gradient(100), gradient(0))


def test_the_loss_scores_the_distribution_that_was_sampled(tmp_path, monkeypatch):
    drawn, seen, generate, loss = [], [], sampler.generate, grpo.grpo_loss
    monkeypatch.setattr(
        sampler, "generate", lambda *a, **k: drawn.append(generate(*a, **k)) or drawn[-1]
    )
    monkeypatch.setattr(
        grpo, "grpo_loss", lambda p, **k: seen.append((p, k["old_logp"])) or loss(p, **k)
    )
    run(
        "grpo",
        tmp_path,
        "steps=2",
        "eval_every=0",
        "temperature=0.7",
        "explore=true",
        "lora_rank=2",
    )
    hotter, noisy = (pad([c.logprobs for c in step], CPU)[0] for step in drawn)
    torch.testing.assert_close(seen[0][0], hotter)
    assert torch.equal(seen[1][1], noisy) and not torch.allclose(seen[1][0], noisy, atol=1e-3)


def test_bfloat16_rounding_is_not_clipped(tmp_path):
    run("grpo", tmp_path, "dtype=bf16", "clip_low=1e-5", "clip_high=1e-5", "width=64")
    assert logged(tmp_path, "clip_fraction") == [0] * 4


def test_later_updates_on_a_rollout_are_clipped(tmp_path):
    run("grpo", tmp_path / "one", "steps=2", "lr=0.05", "explore=true")
    run("grpo", tmp_path / "four", "steps=2", "lr=0.05", "updates_per_rollout=4")
    assert (
        logged(tmp_path / "one", "clip_fraction") == [0, 0]
        and min(logged(tmp_path / "four", "clip_fraction")) > 0.05
    )
    cfg = grpo.Config(explore=True)
    rounds = [grpo.evaluation_round(cfg), grpo.training_round(cfg, 1), grpo.training_round(cfg, 2)]
    assert [(one.temperature, one.noise) for one in rounds] == [(1, 0), (1.1, 0), (1, 0.03)]


def test_gold_trains_but_never_enters_a_reported_reward(tmp_path):
    small = [
        "grpo_gold",
        "warm_steps=0",
        "width=16",
        "steps=2",
        "eval_size=4",
        "max_new_tokens=3",
        "show_every=1",
    ]
    call(
        "grpo", *small, "rewards={edit: 0.5, submit: 0.5}", f"out_dir={tmp_path}"
    )  # three tokens earn nothing, and gold earns 1
    assert (
        logged(tmp_path, "reward")
        == logged(tmp_path, "reward", "eval")
        == logged(tmp_path, "accuracy")
        == [0, 0]
    )
    assert {sample["reward"] for sample in lines(tmp_path / "samples.jsonl")} == {0}
    assert min(logged(tmp_path, "grad_norm")) > 0 and logged(tmp_path, "clip_fraction") == [0, 0]


def test_the_curriculum_unlocks_levels_in_turn(tmp_path):
    run(
        "grpo",
        tmp_path,
        "curriculum_steps=2",
        "steps=7",
        "show_every=1",
        "prompts_per_step=6",
        "eval_size=30",
    )
    assert logged(tmp_path, "level") == [0, 0, 1, 1, 2, 2, 2]
    level = {row["prompt"]: row["level"] for row in load_task("lookup").rows("train")}
    assert {
        level[s["prompt"]]
        for s in lines(tmp_path / "samples.jsonl")
        if s["split"] == "train" and s["step"] < 3
    } == {0}
    assert {f"accuracy/level_{n}" for n in range(3)} < set(
        json.loads((tmp_path / "report.json").read_text())["after"]
    )


def test_hitting_the_length_cap_warns_once_by_key(tmp_path, capsys):
    words = ["max_new_tokens=1", "warm_steps=0"]
    run("grpo", tmp_path / "fixed length", *words)
    assert "max_new_tokens" not in capsys.readouterr().err
    idle_run("grpo", tmp_path / "no signal", *words, "rewards={accuracy: 1}")
    assert capsys.readouterr().err.count("max_new_tokens=1") == 1


def test_a_saved_model_can_be_the_start_and_a_wrong_path_is_an_error(tmp_path):
    run("grpo", tmp_path / "a", "model=lstm", "lr=0.01")
    run("grpo", tmp_path / "b", f"model={tmp_path}/a/final")
    before, after = (
        logged(tmp_path / "b", "entropy", "eval")[0],
        logged(tmp_path / "a", "entropy", "eval"),
    )
    assert before == after[-1] != after[0]
    assert "there is no folder" in refusal(
        run, "grpo", tmp_path / "c", f"model={tmp_path}/a/finale"
    )


def test_a_task_of_the_users(tmp_path):
    run(
        "grpo",
        tmp_path,
        f"task={ROOT}/docs/examples/my_task.py",
        "warm_steps=150",
        "max_new_tokens=16",
        "eval_size=20",
    )
    flips = [
        s
        for s in lines(tmp_path / "samples.jsonl")
        if s["completion"].startswith("<flip>") and s["completion"].count("<stop>") == 2
    ]
    assert flips and all(
        s["completion"].split("<stop>")[1]
        == s["completion"][6:].split("<stop>")[0].split("<flip>")[-1][::-1]
        for s in flips
    )


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    call("grpo", "grpo_char", f"out_dir={tmp_path}", "steps=100", "eval_every=100")
    before, after = logged(tmp_path, "accuracy", "eval")
    assert before < 0.4 and after > 0.75 and all(map(math.isfinite, logged(tmp_path, "loss")))


def test_the_group_that_the_docstring_works_by_hand():
    advantages = common.group_advantages(torch.tensor([[1.0, 0, 0, 0]]))[0]
    logp, mask = pad([[-1.0] * n for n in (2, 4, 3, 1)], CPU)
    logp.requires_grad_()
    losses, _, _ = grpo.grpo_loss(logp, logp.detach(), None, advantages, mask)
    loss = (losses * grpo.loss_weights(mask.sum(dim=1).float(), "token", 4)).sum()
    loss.backward()
    assert loss.item() == pytest.approx(0.1, abs=1e-4)
    assert logp.grad[mask].tolist() == pytest.approx([-0.15] * 2 + [0.05] * 8, abs=1e-4)


def test_an_unknown_variant_raises():
    with pytest.raises(ValueError, match="Group"):
        common.group_advantages(torch.ones(1, 2), "Group")
    with pytest.raises(ValueError, match="tokens"):
        grpo.loss_weights(torch.ones(2), "tokens", 4)


def test_epochs_set_the_steps(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(i)} for i in range(5)])
    run("grpo", tmp_path / "run", f"data={data}", "epochs=2", "eval_every=0")
    assert logged(tmp_path / "run", "step") == [1, 2, 3, 4, 5]


def test_mask_truncated_keeps_capped_rows_out_of_the_loss(tmp_path, scored):
    run("grpo", tmp_path, "mask_truncated=true", "warm_steps=60", "group_size=16", "eval_every=0")
    assert 0 < min(logged(tmp_path, "length_capped")) < 1 and {reply[-1] for reply in scored} == {
        256
    }


def test_greedy_evaluation_and_the_held_out_kl(tmp_path):
    run("grpo", tmp_path, "eval_temperature=0", "eval_samples=2", "beta=0.1", "lr=0.02")
    first, second, *_ = lines(tmp_path / "samples.jsonl")
    assert first == second and min(logged(tmp_path, "distinct")) > 0.5
    distances = logged(tmp_path, "sequence_kl", "eval")
    assert distances[0] == 0 != distances[-1]


def test_pass_at_k_and_the_standard_error_by_hand():
    records = [{"accuracy": value} for value in (1, 0, 0, 0, 1, 1)]
    assert pass_at_k(records, 2) == {"pass@2": pytest.approx(2 / 3)}
    assert standard_errors(records, 2) == {"accuracy_se": pytest.approx(0.5 / 3**0.5)}


def test_cispo_by_hand():
    logp = torch.tensor([[0.1, 0.9]]).log().requires_grad_()
    old_logp = torch.tensor([[0.2, 0.1]]).log()  # ratios of 0.5 and 9
    mask = torch.ones(1, 2, dtype=torch.bool)
    loss, _, capped = grpo.grpo_loss(logp, old_logp, None, torch.tensor([2.0]), mask, cispo=True)
    loss.backward()
    assert logp.grad[0].tolist() == pytest.approx([-1, -10]) and capped == 1


def test_minibatches_are_disjoint_and_each_is_judged_against_the_policy_that_sampled(
    tmp_path, monkeypatch
):
    words = ["prompts_per_step=4", "steps=1", "eval_every=0", "average=sequence"]
    [whole] = gradients(monkeypatch, "grpo", *arguments("grpo", tmp_path / "a", *words))
    words += ["minibatches=2"]
    first, second = gradients(
        monkeypatch, "grpo", *arguments("grpo", tmp_path / "b", *words, "lr=0")
    )
    assert_same_gradient({name: (first[name] + second[name]) / 2 for name in whole}, whole)
    run("grpo", tmp_path / "c", *words, "lr=0.05")
    assert logged(tmp_path / "c", "clip_fraction")[0] > 0.01
    assert logged(tmp_path / "c", "logprob_gap")[0] < 1e-4
    assert "at most prompts_per_step" in refusal(run, "grpo", tmp_path / "d", "minibatches=3")


def half_tied(tmp_path):
    (tmp_path / "r.py").write_text(
        "def f(texts, varies): return [v * sum(map(ord, t)) for t, v in zip(texts, varies)]"
    )
    rows = [{"prompt": f"{i}+1=", "varies": i % 2} for i in range(8)]
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', rows)}", "prompts_per_step=8"]
    return [*words, f"rewards={{{tmp_path}/r.py:f: 1}}", "eval_every=0", "show_every=1"]


def test_dynamic_sampling_refills_tied_groups_and_resumes_exactly(tmp_path):
    run("grpo", tmp_path / "plain", *half_tied(tmp_path))
    words = [*half_tied(tmp_path), "dynamic_sampling=true"]
    run("grpo", tmp_path / "whole", *words)
    assert logged(tmp_path / "plain", "tied_groups") == [0.5] * 4
    assert logged(tmp_path / "whole", "tied_groups") == [0] * 4
    assert min(logged(tmp_path / "whole", "refilled_groups")) >= 4
    assert logged(tmp_path / "whole", "reward")[0] == logged(tmp_path / "plain", "reward")[0]
    run("grpo", tmp_path / "parts", *words, "steps=2")
    run("grpo", tmp_path / "parts", *words)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_no_gap_is_logged_where_the_samplers_log_p_is_the_only_one(tmp_path):
    run("grpo", tmp_path, "explore=true", "eval_every=0")
    has_gap = ["logprob_gap" in line for line in lines(tmp_path / "metrics.jsonl")]
    assert has_gap == [True, False, True, False]
