"""From latents to scores: decode clips, hand them to a reward, and keep a few as wav files.

Shapes: G clips of each prompt, B clips in a batch, ... the model's latent shape.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import soundfile
import torch
from torch import Tensor

from .. import disk

Record = dict[str, Any]
CLIPS_SAVED = 16  # of a training step or an evaluation

# (the dataset's line for each clip, waveforms (B, samples), the number of each one's group, and by
# keyword sample_rate, steps_done and evaluating) -> a record for each, with its "reward"
AudioReward = Callable[..., list[Record]]


@dataclass
class Round:
    """The clips of one training step, or of one evaluation. Clip i is of prompt i // G."""

    lines: Sequence[Any]  # of the dataset, each with its text under "prompt"
    group_size: int  # G
    steps_done: int = 0
    evaluating: bool = False
    saved_as: str = ""  # the name of a folder for its first clips; "" keeps none
    most_saved: int = CLIPS_SAVED

    def prompts(self, numbers: Sequence[int]) -> list[str]:
        return [self.lines[i // self.group_size]["prompt"] for i in numbers]


@dataclass
class Listener:
    """Call `hear` with each batch of latents, and then `records` for the scores of them all."""

    reward: AudioReward
    folder: Path  # for wav files
    overlaps: bool = False  # score a batch in a thread, while the next one is sampled

    def __post_init__(self) -> None:
        self.heard: list[Record] = []
        self.pending: Future[list[Record]] | None = None

    @torch.no_grad()
    def hear(self, model: Any, clips: Round, numbers: Sequence[int], latents: Tensor) -> None:
        waveforms = model.decode(latents).float().cpu()
        self.wait()
        work = (clips, numbers, waveforms, model.sample_rate, latents.device)
        if self.overlaps:
            thread = ThreadPoolExecutor(1)
            self.pending = thread.submit(self.score, *work)
            thread.shutdown(wait=False)  # it ends when it has done that
        else:
            self.heard += self.score(*work)

    def wait(self) -> None:
        if self.pending:
            self.heard += self.pending.result()
            self.pending = None

    def records(self) -> list[Record]:
        """One for each clip that has been heard since the last call."""
        self.wait()
        heard, self.heard = self.heard, []
        return heard

    @torch.no_grad()
    def score(
        self,
        clips: Round,
        numbers: Sequence[int],
        waveforms: Tensor,
        sample_rate: int,
        device: torch.device,
    ) -> list[Record]:
        if device.type == "cuda":  # a new thread would start on GPU 0
            torch.cuda.set_device(device)
        G = clips.group_size
        groups = [i // G for i in numbers]
        scores = self.reward(
            [clips.lines[p] for p in groups],
            waveforms,
            groups,
            sample_rate=sample_rate,
            steps_done=clips.steps_done,
            evaluating=clips.evaluating,
        )
        records = []
        for i, waveform, own in zip(numbers, waveforms, scores, strict=True):
            record = {"prompt": clips.lines[i // G]["prompt"]} | own
            if clips.saved_as and i < max(clips.most_saved, G):
                record["file_name"] = f"{clips.saved_as}/prompt{i // G}-sample{i % G}.wav"
                write_wav(self.folder / record["file_name"], waveform, sample_rate)
            records.append(record)
        return records


def write_wav(path: Path, waveform: Tensor, sample_rate: int) -> None:
    """`waveform` is (samples,) or (channels, samples), from -1 to 1."""
    samples = waveform.nan_to_num().clamp(-1, 1)
    with disk.atomic(path) as scratch:
        try:
            soundfile.write(scratch, samples.numpy().T, sample_rate, format="WAV")
        except soundfile.SoundFileError as error:
            raise OSError(str(error)) from error


def variety(latents: Sequence[Tensor], G: int) -> list[Record]:
    """How far the G clips of each prompt lie from each other. A collapsed model scores 0."""
    if G < 2:
        return []
    groups = [torch.stack(list(latents[start : start + G])) for start in range(0, len(latents), G)]
    return [{"variety": group.var(dim=0).mean().sqrt().item()} for group in groups]
