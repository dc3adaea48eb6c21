"""Flow-GRPO: reinforcement learning for a text-to-audio flow model (Liu et al. 2025, 2505.05470).

Read grpo.py first, and the start of flow_dpo.py for what a flow model is.

The idea. GRPO needs a policy that makes random choices and knows their log-probabilities. A flow
model has none: once the starting noise is drawn, every step towards the clip is fixed. So add
fresh noise to a step. The next point is then a draw from a Gaussian whose mean the model chose,
and that draw plays the part of a token. The rest is GRPO: sample a group of clips for one prompt,
and make the steps of the better clips more likely.

One noisy step, from time t to time t + dt. Time runs from 1 (noise) to 0 (the clip), so dt is
negative. Here x is the noisy point on the way, v is the model's velocity, and a is `noise_level`:

    sigma  = a * sqrt(t / (1 - t))
    mean   = x + (v + sigma^2 / (2 t) * (x + (1 - t) * v)) * dt
    x_next = mean + sigma * sqrt(-dt) * z                         z is standard normal noise

With a = 0 this is the plain step x + v * dt. `step_mean` explains the extra term.

The loss, for each noisy step of a clip whose reward is r:

    A     = (r - mean of the group) / (std of the whole batch)
    ratio = p(x_next) / p_old(x_next)                             p_old is the policy that drew it
    loss  = -min(ratio * A, clamp(ratio, 1 - eps, 1 + eps) * A) + beta * KL(p || p_ref)

One step by hand, for a latent of one number. Two clips each draw x_next from a Gaussian whose mean
is 0.4 and whose std is 0.5. Their rewards have mean 0.5 and std 0.71 (dividing by n - 1), and the
ratio is 1:

    clip    x_next    reward     A      d log p / d mean     d loss / d mean
     1       0.9        1      +0.71         +2                  -1.41
     2       0.15       0      -0.71         -1                  -0.71

d log p / d mean is (x_next - mean) / std^2, and the last column is -A times that.
A step against the gradient raises the mean: towards where the better clip went, and away from
where the worse one went. No gradient passes through the reward, or from one step to the next.

Run it:

    python flow_grpo.py configs/flow_grpo_tiny.yaml       six sounds, with no download
    python flow_grpo.py configs/flow_grpo_speech.yaml     spoken digits, rewarded by Whisper

What to expect. Watch the held-out `reward`. In the first update every ratio is 1 and the advantages
add up to 0, so the logged loss is only beta * KL. The gradient of the rest is not 0. Evaluation
takes plain steps, with no added noise. With a learned reward, also watch a judge that is not
rewarded: this method is good at finding a reward's flaws.

Departures from the paper. It tunes image models, and adds noise to every step. Here only the first
`noisy_steps` get noise and a gradient. As in its code, log p and the KL are means over the latent,
and the KL leaves out a factor of 1 / |dt|.

Read `flow_grpo_loss`, then `train` and `sample_paths`.
Shapes: P prompts, G clips of each, B clips in a pass, K noisy steps, ... the model's latent shape.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from plainloop import common
from plainloop.common import (
    Record,
    as_records,
    averages,
    batches,
    gather,
    is_due,
    rng,
    standard_errors,
)
from plainloop.models import lora
from plainloop.models.audio import sampler
from plainloop.models.audio.average import Average
from plainloop.models.audio.listening import Listener, Round, variety
from plainloop.models.key_types import Count, Fraction, NonNegative, Positive
from plainloop.models.messages import UserError, progress

LARGEST_ADVANTAGE = 5.0  # one freak reward must not take over the gradient


@dataclass
class TrainConfig(common.FlowKeys):
    """The keys that `train` reads: this script's own, and those of the base class, in common.py."""

    lr: NonNegative = 1e-5  # the peak learning rate
    prompts_per_step: Count = 8  # P, over all ranks
    group_size: Count = 8  # G: clips of each prompt
    noise_level: Positive = 0.7  # a: more explores further, but makes worse clips to learn from
    noisy_steps: Count = 2  # K: how many of a clip's first steps get noise and are trained on
    beta: NonNegative = 0.04  # weight of the KL to the starting model; at 0 no reference is kept
    # optimizer steps on each batch of clips; ratio_eps matters from the second on
    updates_per_rollout: Count = 1
    # stop pushing a step up at a ratio of 1 + this, and stop pushing one down at 1 - this
    ratio_eps: Fraction = 1e-3


# --------------------------------------------------------------------------------------------------
# The loss


def flow_grpo_loss(
    logp: torch.Tensor,  # (B,) log p of the step that each clip took. It carries the gradient
    old_logp: torch.Tensor,  # (B,) the same under the policy that sampled it
    advantages: torch.Tensor,  # (B,)
    kl: torch.Tensor,  # (B,) from `step_kl`. It carries a gradient too
    beta: float = 0.04,
    eps: float = 1e-3,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each clip's loss for one of its steps (B,), and for the log whether eps stopped it (B,)."""
    # In the first update on a batch the ratio is 1, and its gradient is that of log p. In later
    # ones it corrects for the samples having come from an older policy.
    ratio = (logp - old_logp).exp()

    # Why is eps 0.001, when tokens get 0.2? log p is a mean over the latent's many numbers, some of
    # which have become more likely and some less. Even a large change moves that mean very little.
    plain = ratio * advantages
    clamped = ratio.clamp(1 - eps, 1 + eps) * advantages
    policy_loss = -torch.minimum(plain, clamped)

    # Why is the KL term on by default, unlike in grpo.py? An audio reward is nearly always a
    # learned model, and some strange noise will please it more than any real sound does.
    return policy_loss + beta * kl, clamped < plain


def step_logp(x_next: Tensor, mean: Tensor, std: float) -> Tensor:
    """The log-density of a Gaussian at x_next, averaged over the latent: (B, ...) -> (B,)."""
    z = (x_next - mean) / std
    log_density = -z.square() / 2 - math.log(std * math.sqrt(2 * math.pi))
    return log_density.flatten(1).mean(dim=1)


def step_kl(mean: Tensor, ref_mean: Tensor, sigma: float) -> Tensor:
    """How far a step has moved from the starting model's: (B, ...) -> (B,).

    The exact KL between the two Gaussians is (mean - ref_mean)^2 / (2 std^2). Like the paper's
    code, we divide by sigma^2 instead, which gives |dt| times the KL.
    """
    squared_gap = (mean - ref_mean).square()
    return squared_gap.flatten(1).mean(dim=1) / (2 * sigma**2)


# --------------------------------------------------------------------------------------------------
# Training


@dataclass
class Setup:
    """What the model trains on, and what judges it. A line has its text under "prompt"."""

    lines: Sequence[Record]
    held_out: Sequence[Record]
    listener: Listener  # it decodes latents, scores the clips, and keeps a few as wav files


def train(cfg: TrainConfig, model: Any, setup: Setup, run: common.Run) -> Any:
    """Returns the model to save."""
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)
    # The reference is the model at step 0, so copy it before a checkpoint is restored.
    reference = lora.frozen_copy(model) if cfg.beta else None
    path = schedule(sampler.time_grid(model, cfg.euler_steps), cfg.noise_level, cfg.noisy_steps)
    count = cfg.prompts_per_step * cfg.group_size * cfg.noisy_steps  # the loss is a mean over these
    # The weights jitter from step to step, so what we evaluate and save is their moving average.
    average = Average(model, cfg.ema_every if cfg.ema else 0)

    def validate(step: int) -> None:
        """Score the held-out prompts, and keep the weights if they are the best so far."""
        if cfg.eval_every > 0 and setup.held_out and not run.has_evaluated(step):
            steady = average.model(step)
            run.log_evaluation(step, *evaluate(cfg, steady, setup, saved_as=f"eval-{step:06d}"))
            if step == run.best_step:
                run.save_weights("best", steady)

    validate(0)  # the starting model, before a checkpoint replaces it
    done = run.restore(model, optimizer, average.mean)  # 0, unless this run was stopped before
    if run.lacks_evaluation(cfg):  # it stopped between a step and its evaluation
        validate(done)
        run.save()

    for step in range(done + 1, cfg.steps + 1):
        lr = common.learning_rate(cfg, step)
        common.set_lr(optimizer, lr)

        # 1. Sample G clips for each of P prompts, and score them. This rank has the points on the
        # way to its own clips, by number, and the scores of all.
        drawn = common.draw_rows(len(setup.lines), cfg.prompts_per_step, cfg.seed, step)
        clips = Round([setup.lines[i] for i in drawn], cfg.group_size, steps_done=step - 1)
        if cfg.show_every > 0 and is_due(step, cfg.show_every, cfg.steps):
            clips.saved_as = f"train-{step:06d}"
        ways, records = rollouts(cfg, model, setup.listener, clips, path, ("noise", step))
        run.lap("generate")  # a stopwatch, for the log

        # 2. Compare each reward with the others of its group. Divide by the std of the whole batch:
        # a group whose clips all sound alike should not have its tiny differences blown up.
        rewards = common.reward_table(records, cfg.group_size)  # (P, G)
        advantages = common.group_advantages(rewards, scale="batch").flatten()
        advantages = advantages.clamp(-LARGEST_ADVANTAGE, LARGEST_ADVANTAGE)

        # For each micro-batch and noisy step, the first update keeps what later ones need.
        old_logp: dict[tuple[int, int], Tensor] = {}
        ref_means = {}
        updates = []
        grad_norms = []
        for _ in range(cfg.updates_per_rollout):
            # 3. Gradient accumulation. Go back to each point where a clip took a noisy step, and
            # ask the model how likely that step is. All steps of a clip share its advantage.
            for b, batch in enumerate(batches(list(ways), cfg.micro_batch)):
                points = torch.stack([ways[i] for i in batch], dim=1)  # (K + 2, B, ...)
                own_advantages = advantages[batch].to(points)
                prompts = clips.prompts(batch)
                velocity = sampler.guided_velocity(model, prompts, cfg.guidance)
                if reference is not None and b not in ref_means:
                    # Where the starting model would have stepped to, from the same points.
                    ref_velocity = sampler.guided_velocity(reference, prompts, cfg.guidance)
                    ref_means[b] = [
                        step_mean(ref_velocity, points[k], path[k]) for k in range(cfg.noisy_steps)
                    ]

                for k in range(cfg.noisy_steps):
                    mean = step_mean(velocity, points[k], path[k])
                    logp = step_logp(points[k + 1], mean, path[k].std)
                    old_logp.setdefault((b, k), logp.detach())  # these weights did the sampling
                    kl = step_kl(mean, ref_means[b][k] if ref_means else mean, path[k].sigma)
                    losses, clamped = flow_grpo_loss(
                        logp, old_logp[b, k], own_advantages, kl, cfg.beta, cfg.ratio_eps
                    )
                    loss = losses.sum() / count
                    loss.backward()
                    updates += as_records({"loss": losses, "kl": kl, "clip_fraction": clamped})

            # 4. Sum over the ranks, clip the gradient, and step. Skip the step if the gradient is
            # inf or NaN. If every advantage is 0, skip it too, KL term included, so that Adam's
            # momentum alone cannot move the weights.
            sync_gradients(params)
            grad_norm = common.clip_gradients(params, cfg.max_grad_norm)
            if math.isfinite(grad_norm) and advantages.any():
                optimizer.step()
            optimizer.zero_grad()
            grad_norms.append(grad_norm)
        average.update(step)

        # 5. Log, evaluate, save, and perhaps stop.
        metrics = averages(records + gather(updates))
        metrics |= {"grad_norm": sum(grad_norms) / len(grad_norms), "lr": lr}
        run.log(step, metrics, records)
        if is_due(step, cfg.eval_every, cfg.steps):
            validate(step)
        must_stop = run.must_stop()  # after Ctrl-C, or if training has diverged
        is_best = step == run.best_step  # a checkpoint must know which step best/ holds
        if must_stop or is_best or is_due(step, cfg.save_every, cfg.steps):
            run.save()
        if must_stop:
            break
    return average.model(run.state["step"])


# --------------------------------------------------------------------------------------------------
# Sampling


@dataclass
class Step:
    """One step on the way from noise to a clip."""

    t: float
    dt: float  # negative
    sigma: float  # 0 for a plain step

    @property
    def std(self) -> float:
        """The std of the noise that the step adds. Its variance is sigma^2 * |dt|."""
        return self.sigma * math.sqrt(-self.dt)


def schedule(times: list[float], noise_level: float, noisy_steps: int) -> list[Step]:
    """The steps between `times`, which run from 1 down to 0."""
    steps = []
    for k in range(len(times) - 1):
        t = times[k]
        # The first steps settle what a clip is, so that is where exploring pays. Noise in the last
        # ones would stay in the sound.
        sigma = 0.0
        if k < noisy_steps:
            # At t = 1, 1 - t is 0, so the first step divides by 1 - times[1].
            sigma = noise_level * math.sqrt(t / (1 - min(t, times[1])))
        steps.append(Step(t, times[k + 1] - t, sigma))
    return steps


def step_mean(velocity: sampler.Velocity, x: Tensor, step: Step) -> Tensor:
    """Where the model would have the step from x (B, ...) end, before any noise is added."""
    v = velocity(x, step.t)
    # Added noise would leave x noisier than the model expects, so take as much away. x holds noise
    # of std t. Adding a variance of sigma^2 |dt| raises that std by about sigma^2 |dt| / (2 t). So
    # remove that much of the model's guess at the noise, which is where v would lead by t = 1.
    # dt is negative, so adding the correction to v subtracts it from x.
    noise_in_x = x + (1 - step.t) * v
    correction = step.sigma**2 / (2 * step.t) * noise_in_x
    return x + (v + correction) * step.dt


def sample_paths(
    model: Any, velocity: sampler.Velocity, path: list[Step], rngs: list[np.random.Generator]
) -> list[Tensor]:
    """Points on the way to B clips, (B, ...) each. Noisy step k goes from point k to point k + 1.

    Only those K + 1 are kept, and then the finished latents.
    """
    x = sampler.draw_noise(model, rngs)
    points = [x]
    for step in path:
        x = step_mean(velocity, x, step)
        if step.sigma > 0:
            x = x + step.std * sampler.draw_noise(model, rngs)
            points.append(x)
    return [*points, x]


@torch.no_grad()
def rollouts(
    cfg: TrainConfig,
    model: Any,
    listener: Listener,
    clips: Round,
    path: list[Step],
    stream: tuple[str, int],  # with the seed and a clip's number, it decides that clip's noise
) -> tuple[dict[int, Tensor], list[Record]]:
    """Sample and score the clips.

    Returns the points on the way to each of this rank's, (K + 2, ...), and all ranks' records.
    """
    G = clips.group_size
    mine = common.shard(len(clips.lines) * G, together=G)  # a rank gets whole groups
    size = max(cfg.sample_batch // G, 1) * G if cfg.score_by_group else cfg.sample_batch
    ways: dict[int, Tensor] = {}
    for numbers in progress(batches(mine, size), "sampling"):
        # Each clip has a generator of its own, so it takes the same way on any rank.
        rngs = [rng(cfg.seed, *stream, i) for i in numbers]
        velocity = sampler.guided_velocity(model, clips.prompts(numbers), cfg.guidance)
        points = sample_paths(model, velocity, path, rngs)
        ways.update(zip(numbers, torch.stack(points, dim=1), strict=True))
        listener.hear(model, clips, numbers, points[-1])
    return ways, gather(listener.records())


# --------------------------------------------------------------------------------------------------
# Evaluation


def evaluate(
    cfg: TrainConfig, model: Any, setup: Setup, saved_as: str = ""
) -> tuple[Record, list[Record]]:
    """Sample and score the held-out prompts. Returns the metrics, and a record for each clip."""
    G = cfg.eval_samples
    clips = Round(setup.held_out, G, evaluating=True, saved_as=saved_as)
    latents, records = held_out_rollouts(cfg, model, setup.listener, clips)
    metrics = averages(records + gather(variety(latents, G)))
    return metrics | standard_errors(records, G, ["reward", "judge_accuracy"]), records


def held_out_rollouts(
    cfg: TrainConfig, model: Any, listener: Listener, clips: Round
) -> tuple[list[Tensor], list[Record]]:
    """Always from the same noise, so that two evaluations differ only by their weights."""
    times = sampler.time_grid(model, cfg.eval_euler_steps)
    plain_steps = schedule(times, noise_level=0.0, noisy_steps=0)
    ways, records = rollouts(cfg, model, listener, clips, plain_steps, ("noise", 0))
    return [points[-1] for points in ways.values()], records


# --------------------------------------------------------------------------------------------------
# Distributed helpers. Every script has the same two, so that its whole loop is in one file.


def init_distributed(device: torch.device) -> None:
    """Join the other processes, or "ranks", that torchrun started, if there are any."""
    if "RANK" in os.environ and not dist.is_initialized():
        # NCCL carries tensors between GPUs. gloo carries all that lives on the CPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # Told its GPU, NCCL connects now. A fault then shows at once, and not after a rollout.
        gpu = device if device.type == "cuda" else None
        dist.init_process_group(backend, timeout=timedelta(hours=2), device_id=gpu)


def sync_gradients(params: list[Any]) -> None:
    """Add up the ranks' gradients, so that every rank takes the same step.

    Each rank has divided its loss by a count over all ranks, so this sum is the true mean.
    DistributedDataParallel would start sending during the backward pass, which is faster, but it
    averages the ranks equally and needs each of them to have rows.
    """
    for p in params:
        if p.grad is None:  # this rank had no rows
            p.grad = torch.zeros_like(p)
    if dist.is_initialized():
        with common.in_few_tensors([p.grad for p in params]) as messages:
            for message in messages:
                dist.all_reduce(message)


# ==================================================================================================
# The command line. All above this line needs only common.py and models/. To paste this script into
# your own project, take that part and write another `main`: see docs/python.md.

from plainloop.models.devices import pick_device
from plainloop.plumbing.audio import AudioJob, FlowConfig
from plainloop.plumbing.launch import launch


@dataclass
class Config(TrainConfig, FlowConfig):
    """Every key. `--help` lists them, with those for the model, the dataset and the run folder."""

    def __post_init__(self) -> None:
        if self.group_size < 2:
            raise UserError("group_size must be 2 or more: a clip is judged against its group")
        if self.noisy_steps > self.euler_steps:
            raise UserError(f"noisy_steps must be at most euler_steps, which is {self.euler_steps}")


def main(cfg: Config) -> Record:
    device = pick_device(cfg.device)
    init_distributed(device)
    job = AudioJob(cfg, device)
    if cfg.mode == "export":
        return job.export(job.trained_model())

    data, listener = job.read_prompts()
    if cfg.mode == "sample":
        model = job.checked(job.trained_model())
        _, records = held_out_rollouts(cfg, model, listener, job.clips_to_play())
        return job.show_clips(records)
    if cfg.mode == "eval":
        model = job.checked(job.trained_model())
        return job.report(*evaluate(cfg, model, Setup(data.train, data.held_out, listener)))

    with job.training():
        model = job.checked(job.starting_model())
        setup = Setup(data.train, data.held_out, listener)
        run = job.start_run(model, len(setup.lines), cfg.prompts_per_step)
        return run.finish(train(cfg, model, setup, run))


if __name__ == "__main__":
    launch(main, Config)
