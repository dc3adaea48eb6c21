"""What the two flow scripts do alike: read prompts, decode and score clips, and write wav files.

Skip this file on a first reading. Shapes: P prompts, G clips of each, ... the model's latent shape.
"""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import common
from common import batches, rng
from models import audio
from models.average import Average
from models.tiny_audio import TINY_MODELS
from plumbing import outputs, results, storage
from plumbing.messages import progress, warn
from plumbing.metrics import averages, standard_errors
from plumbing.plugins import load_task
from plumbing.ranks import compute_dtype, gather, shard
from plumbing.results import answers_a_file, report_eval, report_samples
from plumbing.run import Run
from plumbing.settings import Count, NonNegative
from tasks.kit.captions import load_captions, write_wav
from tasks.kit.rewards import Rewards
from tasks.kit.row import Row

Record = dict[str, Any]  # a clip's prompt and scores, and its file_name if it was saved
WAV_LIST = "audio/metadata.jsonl"
CLIPS_SAVED = 16  # of a training step or an evaluation


@dataclass
class ClipConfig(audio.AudioConfig):
    """The keys of both flow scripts that are about sampling."""

    euler_steps: Count = 8  # from noise to a clip, in training
    # how far to push away from the velocity with no prompt; 1 is no guidance
    guidance: NonNegative = 2.0
    ema: bool = True  # evaluate and save a moving average of the weights
    ema_every: Count = 8  # steps between its updates
    eval_euler_steps: Count = 16  # from noise to a clip, in evaluation and mode=sample
    eval_samples: Count = 2  # clips for each held-out prompt; `variety` needs two
    sample_batch: Count = 64  # clips sampled at once on each rank; never changes the result
    overlap_rewards: bool = False  # score one sample_batch in a thread while the next is sampled

    FREE: ClassVar = audio.AudioConfig.FREE | {"sample_batch", "overlap_rewards"}
    SAMPLING: ClassVar = audio.AudioConfig.SAMPLING | {
        *("guidance", "eval_samples", "eval_euler_steps"),
    }


@dataclass
class Setup:
    """All that the config names, but the model. It is read first, so that mistakes show at once."""

    task: Any
    rewards: Rewards | None  # None in the modes that score nothing
    train: list[Row]
    held_out: list[Row]


def prepare(cfg: ClipConfig) -> Setup:
    task = load_task(cfg.task, cfg.task_args)
    train, held_out = load_captions(cfg, task)
    audio.check(cfg, task)
    rewards = None
    if cfg.mode in ("train", "eval"):
        inputs = ["waveforms", "sample_rate", "evaluating"]
        rewards = Rewards(cfg, task, train + held_out, inputs)
    return Setup(task, rewards, train, held_out)


def load_model(cfg: ClipConfig, setup: Setup, device: torch.device) -> Any:
    """The starting policy. A tiny model then says which prompts it cannot follow."""
    model = audio.load_model(cfg, setup.task, device)
    unknown: dict[str, Row] = {}  # the first row with each such word
    for row in setup.train + setup.held_out:
        if hasattr(model, "check_prompt"):
            try:
                model.check_prompt(row["prompt"])
            except ValueError as error:
                raise row.error(str(error)) from None
        if hasattr(model, "unknown_words"):
            for word in model.unknown_words(row["prompt"]):
                unknown.setdefault(word, row)
    if unknown:
        words = ", ".join(list(unknown)[:20])
        first = next(iter(unknown.values()))
        warn(f"the model ignores words it does not know ({len(unknown)}): {words} ({first.where})")
    return model


def load_trained(cfg: ClipConfig, setup: Setup, device: torch.device) -> Any:
    """What the run in out_dir has learned: final/, or else what its last checkpoint would give."""
    model = load_model(cfg, setup, device)
    if outputs.has_final(cfg):
        audio.load_final(cfg, model)
        return model
    results.load_unfinished(cfg, model)
    if not cfg.has_run():
        return model
    tensors, state = results.open_newest(cfg)
    average = new_average(cfg, model)
    storage.restore(tensors, average.mean)
    return average.model(state["step"])


def new_average(cfg: ClipConfig, model: Any) -> Average:
    return Average(model, cfg.ema_every if cfg.ema else 0)


# --------------------------------------------------------------------------------------------------
# Sampling and scoring


def dtype_on(cfg: ClipConfig, device: torch.device) -> torch.dtype:
    """What the model multiplies in."""
    return compute_dtype(cfg, device, tiny=cfg.model in TINY_MODELS)


def predict(cfg: ClipConfig, model: Any, x: Tensor, t: Tensor, condition: Any) -> Tensor:
    """The model's velocity at points x and times t, in float32."""
    return common.predict_velocity(model, x, t, condition, dtype_on(cfg, x.device))


def velocity_for(cfg: ClipConfig, model: Any, prompts: list[str]) -> common.Velocity:
    """`common.guided_velocity`, as the config sets it."""
    dtype = dtype_on(cfg, next(model.parameters()).device)
    return common.guided_velocity(model, prompts, cfg.guidance, dtype)


def euler(cfg: ClipConfig, model: Any, prompts: list[str], x: Tensor, steps: int) -> Tensor:
    """From noise `x` to a latent for each prompt."""
    velocity = common.guided_velocity(model, prompts, cfg.guidance, dtype_on(cfg, x.device))
    return common.euler(velocity, x, common.time_grid(model, steps))


@dataclass
class Listener:
    """Decodes and scores one step's clips, a batch at a time. Clip i is of prompt i // G."""

    cfg: ClipConfig
    setup: Setup
    model: Any
    rows: list[Row]
    G: int
    step: int  # 0 is evaluation
    save: str = ""  # a folder under audio/ for the first few clips

    def __post_init__(self) -> None:
        self.heard: list[Record] = []
        self.thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def batches(self) -> list[Sequence[int]]:
        """The numbers of this rank's clips. A rank gets whole groups."""
        size = self.cfg.sample_batch
        if self.cfg.score_by_group:
            size = max(size // self.G, 1) * self.G
        return batches(shard(len(self.rows) * self.G, together=self.G), size)

    def prompts(self, numbers: Sequence[int]) -> list[str]:
        return [self.rows[i // self.G]["prompt"] for i in numbers]

    @torch.no_grad()
    def hear(self, numbers: Sequence[int], latents: Tensor) -> None:
        waveforms = self.model.decode(latents).float().cpu()
        if not self.cfg.overlap_rewards:
            self.score(numbers, waveforms)
            return

        def score_in_thread() -> None:
            try:
                if latents.is_cuda:  # a new thread would start on GPU 0
                    torch.cuda.set_device(latents.device)
                self.score(numbers, waveforms)
            except BaseException as error:
                self.error = error

        self.wait()  # one batch at a time, and in order, just as without the thread
        self.thread = threading.Thread(target=score_in_thread, daemon=True)
        self.thread.start()

    def wait(self) -> None:
        if self.thread is not None:
            self.thread.join()
        if self.error is not None:
            raise self.error

    def records(self) -> list[Record]:
        """Those of this rank's clips, in order."""
        self.wait()
        return self.heard

    @torch.no_grad()
    def score(self, numbers: Sequence[int], waveforms: Tensor) -> None:
        groups = [i // self.G for i in numbers]
        rows = [self.rows[p] for p in groups]
        scores: list[Record] = [{} for _ in rows]
        if self.setup.rewards is not None:
            shared = {"sample_rate": self.model.sample_rate, "evaluating": self.step == 0}
            rewards = self.setup.rewards
            scores = rewards.score(rows, self.step, shared, groups=groups, waveforms=waveforms)

        for i, row, waveform, own in zip(numbers, rows, waveforms, scores, strict=True):
            record = {"prompt": row["prompt"]} | own
            is_kept = i < max(CLIPS_SAVED, self.G) or self.cfg.mode == "sample"
            if self.save and is_kept:
                record["file_name"] = f"{self.save}/prompt{i // self.G}-sample{i % self.G}.wav"
                path = self.cfg.folder / "audio" / record["file_name"]
                write_wav(path, waveform, self.model.sample_rate)
            self.heard.append(record)


@torch.no_grad()
def rollouts(
    cfg: ClipConfig, setup: Setup, model: Any, rows: list[Row], G: int, step: int, save: str = ""
) -> tuple[Tensor, list[Record]]:
    """Sample and score G clips for this rank's share of `rows`. Step 0 is evaluation.

    Returns their latents (share, G, ...) and a record for each clip.
    """
    listener = Listener(cfg, setup, model, rows, G, step, save)
    euler_steps = cfg.euler_steps if step else cfg.eval_euler_steps
    latents = [torch.empty(0, *model.latent_shape, device=next(model.parameters()).device)]
    todo = listener.batches()
    for numbers in todo if step else progress(todo, "sampling"):
        # Each clip has a generator of its own, so it starts from the same noise on any rank.
        noise = common.draw_noise(model, [rng(cfg.seed, "noise", step, i) for i in numbers])
        latents.append(euler(cfg, model, listener.prompts(numbers), noise, euler_steps))
        listener.hear(numbers, latents[-1])
    return torch.cat(latents).view(-1, G, *model.latent_shape), listener.records()


# --------------------------------------------------------------------------------------------------
# Evaluation, logs and the other modes


def evaluate(
    cfg: ClipConfig, setup: Setup, model: Any, save: str = ""
) -> tuple[dict[str, float], list[Record]]:
    """The held-out prompts, always from the same noise: (metrics, a record for each clip)."""
    latents, records = rollouts(cfg, setup, model, setup.held_out, cfg.eval_samples, 0, save)
    records = gather(records)
    # How far one prompt's clips lie from each other. A model that has collapsed on one scores 0.
    spreads = []
    if cfg.eval_samples > 1:
        spreads = [{"variety": group.var(dim=0).mean().sqrt().item()} for group in latents]
    metrics = averages(records) | averages(gather(spreads))
    metrics |= standard_errors(records, cfg.eval_samples, ["reward", "judge_accuracy"])
    return metrics, records


def log_evaluation(cfg: ClipConfig, setup: Setup, run: Run, model: Any, step: int) -> None:
    metrics, records = evaluate(cfg, setup, model, save=f"eval-{step:06d}")
    run.log_eval(step, metrics, records)
    list_wavs(run, step, "eval", records)


def training_folder(run: Run, step: int) -> str:
    """Where this step's first clips go, or "" if none are kept."""
    return f"train-{step:06d}" if run.due(step, run.cfg.show_every) else ""


def log_step(run: Run, step: int, metrics: dict[str, float], records: list[Record]) -> None:
    run.log(step, "train", metrics, show=["reward", "loss"])
    run.log_samples(step, "train", records)
    list_wavs(run, step, "train", records)


def list_wavs(run: Run, step: int, split: str, records: list[Record]) -> None:
    saved = [record for record in records if "file_name" in record]
    run.append(WAV_LIST, [{"step": step, "split": split} | record for record in saved])


def use_trained(cfg: ClipConfig, setup: Setup, device: torch.device) -> None:
    """mode=eval, mode=sample or mode=export."""
    model = load_trained(cfg, setup, device)
    if cfg.mode == "eval":
        report_eval(cfg, *evaluate(cfg, setup, model))
    elif cfg.mode == "export":
        audio.save_model(cfg, model, "export")
    else:
        names = (f"sample-{n}" for n in itertools.count(1))
        unused = next(name for name in names if not (cfg.folder / "audio" / name).exists())
        rows = setup.held_out if answers_a_file(cfg) else setup.held_out[:4]
        _, records = rollouts(cfg, setup, model, rows, 1, 0, save=gather([unused])[0])
        samples = []
        for record in gather(records):
            path = cfg.folder / "audio" / record["file_name"]
            samples.append({"prompt": record["prompt"], "wrote": str(path)})
        report_samples(cfg, samples)
