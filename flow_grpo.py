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

Read `flow_grpo_loss`, then `sample_paths` and `train`. tasks/kit/clips.py, which you can skip,
scores the clips and writes wav files. Shapes: P prompts, G clips of each, B clips in a pass,
K noisy steps, ... the model's own latent shape.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import common
from common import batches, rng
from models import audio, lora
from plumbing.launch import launch
from plumbing.messages import UserError
from plumbing.metrics import averages
from plumbing.ranks import gather, pick_device
from plumbing.run import Run
from plumbing.settings import Count, Fraction, NonNegative, Positive
from tasks.kit import clips
from tasks.kit.clips import Setup, prepare

LARGEST_ADVANTAGE = 5.0  # one freak reward must not take over the gradient


@dataclass
class Config(clips.ClipConfig):
    """Flow-GRPO's own keys. `--help` lists them with those for the model, the data and the run."""

    prompts_per_step: Count = 8  # P, over all ranks
    group_size: Count = 8  # G: clips of each prompt
    noise_level: Positive = 0.7  # a: more explores further, but makes worse clips to learn from
    noisy_steps: Count = 2  # K: how many of a clip's first steps get noise and are trained on
    beta: NonNegative = 0.04  # weight of the KL to the starting model; at 0 no reference is kept
    # optimizer steps on each batch of clips; ratio_eps matters from the second on
    updates_per_rollout: Count = 1
    # stop pushing a step up at a ratio of 1 + this, and stop pushing one down at 1 - this
    ratio_eps: Fraction = 1e-3

    def __post_init__(self) -> None:
        if self.group_size < 2:
            raise UserError("group_size must be 2 or more: a clip is judged against its group")
        if self.noisy_steps > self.euler_steps:
            raise UserError(f"noisy_steps must be at most euler_steps, which is {self.euler_steps}")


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
# Data and rollouts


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


def step_mean(velocity: common.Velocity, x: Tensor, step: Step) -> Tensor:
    """Where the model would have the step from x (B, ...) end, before any noise is added."""
    v = velocity(x, step.t)
    # Added noise would leave x noisier than the model expects, so take as much away. x holds noise
    # of std t. Adding a variance of sigma^2 |dt| raises that std by about sigma^2 |dt| / (2 t). So
    # remove that much of the model's guess at the noise, which is where v would lead by t = 1.
    # dt is negative, so adding the correction to v subtracts it from x.
    noise_in_x = x + (1 - step.t) * v
    correction = step.sigma**2 / (2 * step.t) * noise_in_x
    return x + (v + correction) * step.dt


@torch.no_grad()
def sample_paths(
    model: Any, velocity: common.Velocity, steps: list[Step], rngs: list[np.random.Generator]
) -> list[Tensor]:
    """Every point of B clips' ways, (B, ...) each: the starting noise first, the latents last."""
    points = [common.draw_noise(model, rngs)]
    for step in steps:
        x_next = step_mean(velocity, points[-1], step)
        if step.sigma > 0:
            x_next = x_next + step.std * common.draw_noise(model, rngs)
        points.append(x_next)
    return points


@dataclass
class Clip:
    number: int  # its place among the step's P * G. It belongs to group number // G
    prompt: str
    points: Tensor  # (K + 1, ...) noisy step k went from points[k] to points[k + 1]


def sample_groups(
    cfg: Config, setup: Setup, model: Any, path_steps: list[Step], step: int, save: str
) -> tuple[list[Clip], list[dict[str, Any]]]:
    """Sample and score G clips for each of P prompts: (this rank's clips, all ranks' scores)."""
    drawn = common.draw_rows(len(setup.train), cfg.prompts_per_step, cfg.seed, step)
    rows = [setup.train[i] for i in drawn]
    listener = clips.Listener(cfg, setup, model, rows, cfg.group_size, step, save)

    sampled = []
    for numbers in listener.batches():  # this rank's share of the clips
        prompts = listener.prompts(numbers)
        # Each clip has a generator of its own, so it takes the same way on any rank.
        rngs = [rng(cfg.seed, "noise", step, i) for i in numbers]
        points = sample_paths(model, clips.velocity_for(cfg, model, prompts), path_steps, rngs)
        listener.hear(numbers, points[-1])  # decodes the latents to sound, and calls the rewards

        trained_on = torch.stack(points[: cfg.noisy_steps + 1], dim=1)  # (B, K + 1, ...)
        for number, prompt, own_points in zip(numbers, prompts, trained_on, strict=True):
            sampled.append(Clip(number, prompt, own_points))
    return sampled, gather(listener.records())


@dataclass
class MicroBatch:
    """The clips of one forward pass, and all about them that stays fixed while the policy moves."""

    prompts: list[str]
    points: Tensor  # (B, K + 1, ...)
    advantages: Tensor  # (B,)
    ref_means: list[Tensor] = field(default_factory=list)  # K of (B, ...); empty if beta is 0
    first_logp: dict[int, Tensor] = field(default_factory=dict)  # by noisy step

    def old_logp(self, k: int, logp: Tensor) -> Tensor:
        """log p_old of noisy step k, given the log p that this update has just computed."""
        if k not in self.first_logp:  # the first update: the weights are still those that sampled
            self.first_logp[k] = logp.detach()
        return self.first_logp[k]

    def kl(self, k: int, mean: Tensor, step: Step) -> Tensor:
        if not self.ref_means:
            return mean.new_zeros(len(mean))
        return step_kl(mean, self.ref_means[k], step.sigma)


def split_clips(cfg: Config, sampled: list[Clip], advantages: Tensor) -> list[MicroBatch]:
    """Cut this rank's clips into forward passes. `advantages` covers all ranks' clips: (P * G,)."""
    micro_batches = []
    for part in batches(sampled, cfg.micro_batch):
        points = torch.stack([clip.points for clip in part])
        own_advantages = advantages[[clip.number for clip in part]].float().to(points.device)
        micro_batches.append(MicroBatch([clip.prompt for clip in part], points, own_advantages))
    return micro_batches


@torch.no_grad()
def add_reference(
    cfg: Config, micro_batches: list[MicroBatch], reference: Any, noisy_steps: list[Step]
) -> None:
    """Where the starting model would have stepped to, from the points that the clips were at."""
    for batch in micro_batches:
        velocity = clips.velocity_for(cfg, reference, batch.prompts)
        for k, step in enumerate(noisy_steps):
            batch.ref_means.append(step_mean(velocity, batch.points[:, k], step))


# --------------------------------------------------------------------------------------------------
# Evaluation and logging. Both flow scripts evaluate alike, in `clips.evaluate`.


def update_metrics(totals: Tensor, count: int, grad_norm: float) -> dict[str, float]:
    """From this rank's sums of loss, KL and clamped steps to the figures of one update."""
    by_rank = torch.tensor(gather([totals.tolist()]))  # (ranks, 3)
    loss, kl, clipped = (by_rank.sum(dim=0) / count).tolist()
    return {"loss": loss, "kl": kl, "clip_fraction": clipped, "grad_norm": grad_norm}


# --------------------------------------------------------------------------------------------------
# Distributed helpers. Every script has the same two, so that its whole loop is in one file.


def init_distributed(device: torch.device) -> None:
    """Join the other processes, or "ranks", that torchrun started, if there are any."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ and not dist.is_initialized():
        # NCCL carries tensors between GPUs. gloo carries all that lives on the CPU.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))


def sync_gradients(params: Sequence[Tensor]) -> None:
    """Add up the ranks' gradients, so that every rank takes the same step.

    Each rank has divided its loss by a count over all ranks, so this sum is the true mean.
    DistributedDataParallel would start sending during the backward pass, which is faster, but it
    averages the ranks equally and needs each of them to have rows.
    """
    grads = []
    for p in params:
        if p.grad is None:  # this rank had no rows
            p.grad = torch.zeros_like(p)
        grads.append(p.grad)
    if not dist.is_initialized():
        return

    # A large gradient is summed where it lies. The small ones travel together in one message,
    # which is far faster than a message each.
    small = []
    for grad in grads:
        if grad.numel() > 2**17:
            dist.all_reduce(grad, dist.ReduceOp.SUM)
        else:
            small.append(grad)
    if small:
        message = torch.cat([grad.flatten() for grad in small])
        dist.all_reduce(message, dist.ReduceOp.SUM)
        sums = message.split([grad.numel() for grad in small])
        for grad, total in zip(small, sums, strict=True):
            grad.copy_(total.view_as(grad))


# --------------------------------------------------------------------------------------------------
# Training


def train(cfg: Config, setup: Setup, device: torch.device) -> None:
    run = Run(cfg, logs=[clips.WAV_LIST])
    model = clips.load_model(cfg, setup, device)
    # The reference is the model at step 0, so copy it before `begin` restores a checkpoint.
    reference = lora.frozen_copy(model) if cfg.beta else None
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = common.make_optimizer(cfg, model)
    # The weights jitter from step to step. What we evaluate and save is a moving average of them.
    average = clips.new_average(cfg, model)
    run.begin(model, optimizer, average.mean)

    path_steps = schedule(
        common.time_grid(model, cfg.euler_steps), cfg.noise_level, cfg.noisy_steps
    )
    noisy_steps = path_steps[: cfg.noisy_steps]
    count = cfg.prompts_per_step * cfg.group_size * cfg.noisy_steps  # the loss is a mean over these

    def log_evaluation(step: int) -> None:
        clips.log_evaluation(cfg, setup, run, average.model(step), step)

    eval_every = cfg.eval_every if setup.held_out else 0
    if eval_every and run.owes_evaluation():
        log_evaluation(run.state["step"])

    for step in run.steps():
        # 1. Sample G clips for each of P prompts, and score them.
        wav_folder = clips.training_folder(run, step)
        sampled, records = sample_groups(cfg, setup, model, path_steps, step, wav_folder)
        run.lap("generate")  # a stopwatch, for the log

        # 2. Compare each reward with the others of its group. Divide by the std of the whole batch:
        # a group whose clips all sound alike should not have its tiny differences blown up.
        rewards = common.reward_table(records, cfg.group_size)  # (P, G)
        advantages = common.group_advantages(rewards, scale="batch").flatten()
        advantages = advantages.clamp(-LARGEST_ADVANTAGE, LARGEST_ADVANTAGE)
        micro_batches = split_clips(cfg, sampled, advantages)
        if reference is not None:
            add_reference(cfg, micro_batches, reference, noisy_steps)
        run.lap("reference")

        updates = []
        for _ in range(cfg.updates_per_rollout):
            # 3. Add up the gradient. Go back to each point where a clip took a noisy step, and ask
            # the model how likely that step is. All steps of a clip share its advantage.
            totals = torch.zeros(3, device=device)  # loss, KL and clamped steps, for the log
            for batch in micro_batches:
                velocity = clips.velocity_for(cfg, model, batch.prompts)
                for k, noisy_step in enumerate(noisy_steps):
                    mean = step_mean(velocity, batch.points[:, k], noisy_step)
                    logp = step_logp(batch.points[:, k + 1], mean, noisy_step.std)
                    kl = batch.kl(k, mean, noisy_step)
                    losses, clamped = flow_grpo_loss(
                        logp, batch.old_logp(k, logp), batch.advantages, kl, cfg.beta, cfg.ratio_eps
                    )
                    loss = losses.sum() / count
                    loss.backward()
                    totals += torch.stack([losses.sum(), kl.sum(), clamped.sum()]).detach()

            # 4. Sum over the ranks, cap the gradient's norm, and step. If every advantage is 0,
            # skip the step, KL term included, so that Adam's momentum alone cannot move the model.
            sync_gradients(params)
            grad_norm = torch.nn.utils.clip_grad_norm_(params, cfg.max_grad_norm).item()
            if advantages.any() and math.isfinite(grad_norm):
                common.set_learning_rate(optimizer, cfg, step)
                optimizer.step()
                run.state["updates"] += 1
            optimizer.zero_grad()
            updates.append(update_metrics(totals, count, grad_norm))
        average.update(step)
        run.lap("update")

        # 5. Log, evaluate, and save if it is time to.
        metrics = averages(records + updates) | {"lr": common.learning_rate(cfg, step)}
        clips.log_step(run, step, metrics, records)
        if run.evaluation_due(step, eval_every):
            log_evaluation(step)
        run.end_step(step)

    if run.finish():  # False if no update was ever made
        audio.save_model(cfg, average.model(cfg.steps), "final")


def main(cfg: Config) -> None:
    # The device comes first, so that a reward which loads a model onto "cuda" gets this rank's GPU.
    device = pick_device(cfg.device)
    init_distributed(device)
    setup = prepare(cfg)
    if cfg.mode == "train":
        train(cfg, setup, device)
    else:
        clips.use_trained(cfg, setup, device)  # evaluate, sample or export


if __name__ == "__main__":
    launch(main, Config)
