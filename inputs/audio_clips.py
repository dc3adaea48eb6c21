"""What the two flow scripts do alike: read prompts, decode and score clips, and write wav files.

Shapes: P prompts, G clips of each, B clips in a batch, ... the model's latent shape.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import soundfile
import torch
from torch import Tensor

from plainloop.common import Record, averages, batches, gather, rng, shard, standard_errors
from plainloop.inputs.column_layouts import Columns, Form, Layout
from plainloop.inputs.rewards import Rewards
from plainloop.inputs.row import Row
from plainloop.inputs.splits import A_FEW, Data
from plainloop.models import disk
from plainloop.models.audio import loading, sampler
from plainloop.models.audio.average import Average
from plainloop.models.messages import progress, warn
from plainloop.plumbing.folder import is_captioned
from plainloop.plumbing.plugins import load_task
from plainloop.plumbing.run import Run

WAV_LIST = "audio/metadata.jsonl"
CLIPS_SAVED = 16  # of a training step or an evaluation
PHRASES_EXAMPLE = '[{"phrase": "beep", "segments": [[0.5, 1.2]]}]'

# (prompts, a generator for each) -> points on the way to each clip, (B, ...) each. The last point
# is the finished latent.
Sampler = Callable[[list[str], list[Any]], list[Tensor]]


def timed_prompt(phrases: list[dict[str, Any]]) -> str:
    """Write timed phrases as one prompt.

    [{"phrase": "beep", "segments": [[0.5, 1.2], [3, 4]]}]
    becomes "beep: from 0.50s to 1.20s, from 3.00s to 4.00s."
    """
    sentences = []
    for phrase in phrases:
        spans = []
        for start, end in phrase["segments"]:
            if not 0 <= start < end:
                raise ValueError(f"a segment cannot run from {start} to {end}")
            spans.append(f"from {start:.2f}s to {end:.2f}s")
        times = ": " + ", ".join(spans) if spans else ""
        sentences.append(phrase["phrase"] + times + ".")
    return " ".join(sentences)


def caption_layout(columns: Columns) -> Layout:
    """The prompts are in whichever of the three columns the file has."""
    column = columns.first("prompt", "caption", "phrases")
    if not column:
        problem = "no prompt: one of prompt, caption or phrases must have text"
        raise columns.error(problem, "Rename the one that has the prompts")

    def convert(row: Row) -> Form:
        prompt = row.get(column)
        if column == "phrases":
            row["phrases"] = row.decoded("phrases")
            try:
                prompt = timed_prompt(row["phrases"])
            except (KeyError, TypeError, ValueError):
                raise row.unusable(f"phrases must be like {PHRASES_EXAMPLE}, in seconds") from None
        if not isinstance(prompt, str) or not prompt.strip():
            raise row.unusable(f"no prompt: {column} is empty, or is not text")
        return {"prompt": prompt}

    return Layout("prompt", {"prompt": [column]}, convert)


def write_wav(path: Path, waveform: Tensor, sample_rate: int) -> None:
    """`waveform` is (samples,) or (channels, samples), from -1 to 1."""
    samples = waveform.nan_to_num().clamp(-1, 1)
    with disk.atomic(path) as scratch:
        try:
            soundfile.write(scratch, samples.numpy().T, sample_rate, format="WAV")
        except soundfile.SoundFileError as error:
            raise OSError(str(error)) from error


class Clips:
    """The prompts and the rewards. They are read before the model, so mistakes show at once."""

    def __init__(self, cfg: loading.FlowConfig) -> None:
        self.cfg = cfg
        self.task = load_task(cfg.task, cfg.task_args)
        # `data` may be a folder with train_metadata.jsonl and test_metadata.jsonl.
        files = {"data": cfg.data, "eval_data": cfg.eval_data}
        if is_captioned(cfg, cfg.data):
            test = Path(cfg.data, "test_metadata.jsonl")
            files["data"] = f"{cfg.data}/train_metadata.jsonl"
            files["eval_data"] = cfg.eval_data or (str(test) if test.exists() else "")
        named = copy.copy(cfg)
        vars(named).update(files)
        self.data = Data(named, self.task, caption_layout)
        self.train = self.data.train
        self.held_out = self.data.held_out
        if cfg.mode == "sample" and not cfg.eval_data:
            self.held_out = self.held_out[:A_FEW]
        loading.check(cfg, self.task)
        inputs = ["waveforms", "sample_rate", "evaluating"]
        self.rewards = Rewards(cfg, self.task, self.data, inputs)

    def do(self, train: Callable[..., None], device: torch.device) -> dict[str, Any]:
        """Load the model, and do what `mode` says. `train` is the script's own loop."""
        cfg = self.cfg
        with Run(cfg, self.data, logs=[WAV_LIST]) as run:
            model = loading.load_model(cfg, self.task, device)
            self.check_prompts(model)
            # The weights jitter from step to step, so we evaluate and save a moving average.
            average = Average(model, cfg) if cfg.mode == "train" else None

            def steady() -> Any:
                return average.model(run.state["step"]) if average else model

            return run.do(
                train=lambda: train(cfg, self, run, model, average),
                evaluate=lambda: self.evaluate(run, steady()),
                sample=lambda: self.sample(model),
                save=lambda name: loading.save_model(cfg, steady(), name),
            )

    def check_prompts(self, model: Any) -> None:
        """A tiny model says which prompts it cannot follow."""
        unknown: dict[str, str] = {}  # with the first place of each such word
        if not hasattr(model, "unknown_words"):
            return
        for row in itertools.chain(self.train, self.held_out):
            try:
                words = model.unknown_words(row["prompt"])
            except ValueError as error:
                raise row.error(str(error)) from None
            for word in words:
                unknown.setdefault(word, row.where)
        if words := list(unknown):
            warn(
                f"the model ignores words it does not know ({len(words)}): "
                f"{', '.join(words[:20])} ({unknown[words[0]]})"
            )

    def plain_sampler(self, model: Any, steps: int) -> Sampler:
        """Euler's method from noise. Only the finished latent is kept."""

        def sample(prompts: list[str], rngs: list[Any]) -> list[Tensor]:
            velocity = sampler.guided_velocity(model, prompts, self.cfg.guidance)
            noise = sampler.draw_noise(model, rngs)
            return [sampler.euler(velocity, noise, sampler.time_grid(model, steps))]

        return sample

    @torch.no_grad()
    def rollouts(
        self,
        model: Any,
        sample: Sampler,
        rows: list[Row],
        G: int,
        step: int,  # 0 is evaluation
        folder: str,  # under audio/, for the first few clips; "" keeps none
    ) -> tuple[dict[int, Tensor], list[Record]]:
        """Sample and score G clips for each row. Clip i is of row i // G.

        A rank gets whole groups. It returns its own clips' points by number, (points, ...) each,
        and every rank's records.
        """
        cfg = self.cfg
        size = max(cfg.sample_batch // G, 1) * G if cfg.score_by_group else cfg.sample_batch
        todo = batches(shard(len(rows) * G, together=G), size)
        device = next(model.parameters()).device

        @torch.no_grad()
        def score(numbers: Sequence[int], waveforms: Tensor) -> list[Record]:
            if device.type == "cuda":  # a new thread would start on GPU 0
                torch.cuda.set_device(device)
            groups = [i // G for i in numbers]
            own = [rows[p] for p in groups]
            shared = {"sample_rate": model.sample_rate, "evaluating": step == 0}
            scores = self.rewards.score(own, step, groups, {"waveforms": waveforms}, **shared)
            records = []
            for i, waveform, scored in zip(numbers, waveforms, scores, strict=True):
                records.append({"prompt": rows[i // G]["prompt"]} | scored)
                if folder and (i < max(CLIPS_SAVED, G) or cfg.mode == "sample"):
                    records[-1]["file_name"] = name = f"{folder}/prompt{i // G}-sample{i % G}.wav"
                    write_wav(cfg.folder / "audio" / name, waveform, model.sample_rate)
            return records

        points: dict[int, Tensor] = {}
        records: list[Record] = []
        scoring = None  # with overlap_rewards: the last batch, which is scored while we sample
        with ThreadPoolExecutor(1) as thread:
            for numbers in todo if step else progress(todo, "sampling"):
                # Each clip has a generator of its own, so it takes the same way on any rank.
                rngs = [rng(cfg.seed, "noise", step, i) for i in numbers]
                way = sample([rows[i // G]["prompt"] for i in numbers], rngs)
                points.update(zip(numbers, torch.stack(way, dim=1), strict=True))
                waveforms = model.decode(way[-1]).float().cpu()
                records += scoring.result() if scoring else []
                if cfg.overlap_rewards:
                    scoring = thread.submit(score, numbers, waveforms)
                else:
                    records += score(numbers, waveforms)
            records += scoring.result() if scoring else []
        return points, gather(records)

    def training_rollouts(
        self, run: Run, model: Any, sample: Sampler, rows: list[Row], G: int
    ) -> tuple[dict[int, Tensor], list[Record]]:
        """`rollouts` for a step of training. Now and then its first clips are kept."""
        folder = f"train-{run.step:06d}" if run.is_due(self.cfg.show_every) else ""
        points, records = self.rollouts(model, sample, rows, G, run.step, folder)
        run.append(WAV_LIST, run.step, "train", [one for one in records if "file_name" in one])
        return points, records

    def evaluate(self, run: Run, model: Any) -> tuple[dict[str, float], list[Record]]:
        """The held-out prompts, always from the same noise: (metrics, a record for each clip)."""
        cfg = self.cfg
        step = run.state["step"]
        folder = f"eval-{step:06d}" if cfg.mode == "train" else ""
        sample = self.plain_sampler(model, cfg.eval_euler_steps)
        latents, records = self.rollouts(model, sample, self.held_out, cfg.eval_samples, 0, folder)
        if folder:
            run.append(WAV_LIST, step, "eval", [one for one in records if "file_name" in one])

        # How far one prompt's clips lie from each other. A collapsed model scores 0.
        spreads = []
        for group in batches(list(latents.values()), cfg.eval_samples):
            if len(group) > 1:
                variance = torch.stack(list(group)).var(dim=0).mean()
                spreads.append({"variety": variance.sqrt().item()})
        errors = standard_errors(records, cfg.eval_samples, ["reward", "judge_accuracy"])
        return averages(records + gather(spreads)) | errors, records

    def sample(self, model: Any) -> list[Record]:
        """mode=sample: a clip for each prompt, in a new folder."""
        audio = self.cfg.folder / "audio"
        names = (f"sample-{n}" for n in itertools.count(1))
        folder = gather([next(name for name in names if not (audio / name).exists())])[0]
        sample = self.plain_sampler(model, self.cfg.eval_euler_steps)
        _, records = self.rollouts(model, sample, self.held_out, 1, 0, folder)
        return [
            {"prompt": one["prompt"], "wrote": str(audio / one["file_name"])} for one in records
        ]
