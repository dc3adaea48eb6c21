"""flow_grpo.py against hand-worked numbers, Euler's method and torch's Normal."""

import threading

import pytest
import torch
from helpers import arguments, assert_same_gradient, gradients, logged, outcome, randomise, run
from torch.distributions import Normal, kl_divergence

import flow_dpo
import flow_grpo
from flow_grpo import Step, schedule
from plainloop import common
from plainloop.inputs.rewards import Rewards
from plainloop.models.audio import sampler as flow
from plainloop.models.audio.sounds import TinyFlow


def test_the_step_that_the_docstring_works_by_hand():
    mean = torch.full((2, 1), 0.4, requires_grad=True)
    logp = flow_grpo.step_logp(torch.tensor([[0.9], [0.15]]), mean, std=0.5)
    advantages = common.group_advantages(torch.tensor([[1.0, 0.0]]), "batch")[0]
    losses, _ = flow_grpo.flow_grpo_loss(logp, logp.detach(), advantages, torch.zeros(2))
    losses.sum().backward()
    assert mean.grad.flatten().tolist() == pytest.approx([-1.41, -0.71], abs=0.005)


def test_the_clip_and_the_kl_term_by_hand():
    logp = torch.tensor([1.2, 1.2, 0.7]).log().requires_grad_()
    advantages, kl = torch.tensor([1.0, -1.0, -1.0]), torch.tensor([2.0, 0.0, 0.0])
    losses, clipped = flow_grpo.flow_grpo_loss(logp, torch.zeros(3), advantages, kl, 0.5, 0.1)
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.1 + 1, 1.2, 0.9])
    assert (clipped.tolist(), logp.grad.tolist()) == (
        [True, False, True],
        [0, pytest.approx(1.2), 0],
    )


def test_log_probability_and_kl_are_those_of_torchs_normal():
    x, mean, other = torch.randn(3, 5, 4, 6)
    step = Step(t=0.75, dt=-0.25, sigma=1.3)
    ours, theirs = Normal(mean, 1.3 * 0.5), Normal(other, 1.3 * 0.5)
    torch.testing.assert_close(
        flow_grpo.step_logp(x, mean, step.std), ours.log_prob(x).mean((1, 2))
    )
    expected = kl_divergence(ours, theirs).mean((1, 2)) * 0.25
    torch.testing.assert_close(flow_grpo.step_kl(mean, other, step.sigma), expected)


def test_with_no_noise_the_sampler_is_eulers_method():
    model = randomise(TinyFlow())
    model.compute_dtype = torch.float32
    velocity = flow.guided_velocity(model, ["a beep", "a hum"], guidance=2)
    times = flow.time_grid(model, 5)
    rngs = [common.rng(0, "test", i) for i in range(2)]
    points = flow_grpo.sample_paths(model, velocity, schedule(times, 0.0, 5), rngs)
    assert torch.equal(points[-1], flow_dpo.euler(velocity, points[0], times))


def test_noisy_steps_reach_the_distribution_that_plain_steps_do():
    """For clips that are N(2, 0.5^2), the exact velocity is known."""

    class Gaussian(torch.nn.Linear):
        latent_shape = (20000,)

    def velocity(x, t):
        variance = (1 - t) ** 2 * 0.25 + t**2
        return (t - (1 - t) * 0.25) / variance * (x - 2 * (1 - t)) - 2

    steps = schedule([1 - i / 200 for i in range(201)], 0.7, noisy_steps=200)
    assert [steps[0].sigma, steps[100].sigma] == pytest.approx([0.7 * 200**0.5, 0.7])
    x = flow_grpo.sample_paths(Gaussian(1, 1), velocity, steps, [common.rng(0, "test")])[-1]
    assert [x.mean().item(), x.std().item()] == pytest.approx([2, 0.5], abs=0.02)


def test_batch_sizes_do_not_change_the_gradient(tmp_path, monkeypatch):
    def gradient(n):
        words = arguments("flow_grpo", tmp_path / str(n), f"micro_batch={n}", f"sample_batch={n}")
        return gradients(monkeypatch, "flow_grpo", *words)[0]

    assert_same_gradient(gradient(1), gradient(64), 1e-3)


def test_later_updates_are_clipped_and_the_kl_starts_at_zero(tmp_path):
    run("flow_grpo", tmp_path / "one", "lr=0.01")
    run("flow_grpo", tmp_path / "three", "lr=0.01", "updates_per_rollout=3")
    assert max(logged(tmp_path / "one", "clip_fraction")) == 0
    assert min(logged(tmp_path / "three", "clip_fraction")) > 0
    assert logged(tmp_path / "one", "kl")[0] == 0 < logged(tmp_path / "one", "kl")[1]


@pytest.mark.parametrize("script", ["flow_dpo", "flow_grpo"])
@pytest.mark.slow
def test_overlapped_rewards_run_beside_the_sampler_to_the_same_result(
    script, tmp_path, monkeypatch
):
    run(script, tmp_path / "plain", "sample_batch=2")
    score, draw = Rewards.score, flow.draw_noise
    next_batch_began = threading.Event()

    def score_once_the_next_has_begun(self, rows, step, groups, *args, **shared):
        if groups[0] == 0 and step > 0:
            assert next_batch_began.wait(20)
        return score(self, rows, step, groups, *args, **shared)

    def note_a_batch(model, generators):
        if threading.active_count() > threads:
            next_batch_began.set()
        return draw(model, generators)

    threads = threading.active_count()
    monkeypatch.setattr(Rewards, "score", score_once_the_next_has_begun)
    monkeypatch.setattr(flow, "draw_noise", note_a_batch)
    run(script, tmp_path / "overlapped", "sample_batch=2", "overlap_rewards=true")
    assert outcome(tmp_path / "overlapped") == outcome(tmp_path / "plain")
