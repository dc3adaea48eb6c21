"""Two learned rewards for your own prompts. They need the `hf` extra.

    task=listeners data=sentences.txt rewards="{transcript: 1}"    does the clip say its prompt?
    task=listeners data=captions.txt rewards="{clap: 1}"           does it sound like its prompt?

`task_args={whisper: NAME, clap: NAME}` chooses the models, by hub id or folder.
"""

import functools
import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plainloop.models.hub import LOADING_RULES
from plainloop.models.messages import require, told_as

REWARDS = {"transcript": 1.0}
MODELS = {"whisper": "openai/whisper-small", "clap": "laion/clap-htsat-unfused"}
TOKENS_PER_SECOND = 12  # more than anyone says. Whisper can repeat itself for long on noise


def configure(whisper: str = MODELS["whisper"], clap: str = MODELS["clap"]) -> None:
    MODELS.update(whisper=whisper, clap=clap)


# --------------------------------------------------------------------------------------------------
# What any audio reward needs: clips at its own sample rate, and its model. B: batch size.


def mono(waveforms: Tensor) -> Tensor:
    """(B, samples) or (B, channels, samples) -> (B, samples)."""
    return waveforms if waveforms.dim() == 2 else waveforms.mean(dim=1)


def resample(waveforms: Tensor, from_rate: int, to_rate: int) -> Tensor:
    """The same sound at another sample rate: (..., samples) -> (..., more or fewer samples).

    Keep the frequencies that both rates can hold, and make a waveform of those. Picking or
    interpolating samples would alias high frequencies into false low ones.
    """
    if from_rate == to_rate:
        return waveforms
    samples = waveforms.size(-1)
    # The Fourier transform joins a clip's end to its start, so put silence between them. A whole
    # number of seconds is a whole number of samples at both rates.
    seconds = samples // from_rate + 2
    padded = F.pad(waveforms, (0, seconds * from_rate - samples))
    spectrum = torch.fft.rfft(padded, norm="forward")
    resampled = torch.fft.irfft(spectrum, n=seconds * to_rate, norm="forward")
    return resampled[..., : round(samples * to_rate / from_rate)]


@functools.cache
def load_listener(name: str, model_class: str) -> tuple[Any, Any]:
    """A frozen model of transformers and its processor, from a folder or the hub."""
    transformers = require("transformers", "hf", f"listening with {name}")
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    transformers.logging.disable_progress_bar()
    with told_as(f"{name} did not load as a {model_class}"):
        processor = transformers.AutoProcessor.from_pretrained(source)
        model = getattr(transformers, model_class).from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, **LOADING_RULES
        )
    # If the run uses a GPU, "cuda" is this rank's own.
    device = "cuda" if torch.cuda.is_initialized() else "cpu"
    return model.eval().requires_grad_(False).to(device), processor


# --------------------------------------------------------------------------------------------------
# The rewards


def transcript(
    waveforms: Tensor, sample_rate: int, prompts: list[str], log_extra: Any = None
) -> list[float]:
    """From 0 to 1: one minus the character error rate of Whisper's transcript."""
    model, processor = load_listener(MODELS["whisper"], "WhisperForConditionalGeneration")
    extractor = processor.feature_extractor
    seconds = waveforms.size(-1) / sample_rate
    if seconds > extractor.chunk_length:
        raise ValueError(f"Whisper hears {extractor.chunk_length} seconds, not {seconds:.0f}")

    clips = resample(mono(waveforms), sample_rate, extractor.sampling_rate)
    inputs = extractor(
        list(clips.numpy()),
        sampling_rate=extractor.sampling_rate,
        return_attention_mask=True,
        return_tensors="pt",
    )
    longest = int(TOKENS_PER_SECOND * (seconds + 1))
    ids = model.generate(**inputs.to(model.device), max_new_tokens=longest, do_sample=False)
    texts = processor.batch_decode(ids, skip_special_tokens=True)
    if log_extra is not None:
        log_extra("heard", texts)

    def letters(text: str) -> str:
        """Whisper's own normaliser spells "Seven!" and "7" alike."""
        return re.sub(r"\W", "", processor.tokenizer.normalize(text))

    scores = []
    for prompt, text in zip(prompts, texts, strict=True):
        wanted = letters(prompt)
        error_rate = edit_distance(wanted, letters(text)) / max(len(wanted), 1)
        scores.append(max(1 - error_rate, 0.0))
    return scores


def edit_distance(a: str, b: str) -> int:
    """Levenshtein distance: the fewest insertions, deletions or replacements from a to b."""
    above = list(range(len(b) + 1))  # the distances from a[:i] to each prefix of b
    for i, letter in enumerate(a):
        row = [i + 1]
        for j, other in enumerate(b):
            replace = above[j] if letter == other else above[j] + 1
            delete = above[j + 1] + 1
            insert = row[j] + 1
            row.append(min(replace, delete, insert))
        above = row
    return above[-1]


def clap(waveforms: Tensor, sample_rate: int, prompts: list[str]) -> Tensor:
    """From -1 to 1: the cosine similarity of CLAP's embeddings of a clip and of its prompt."""
    model, processor = load_listener(MODELS["clap"], "ClapModel")
    extractor = processor.feature_extractor

    # CLAP hears 10 seconds. Left to itself it crops a longer clip at random, so that one clip
    # would get several rewards. Give it the start.
    clips = resample(mono(waveforms), sample_rate, extractor.sampling_rate)
    clips = clips[:, : extractor.nb_max_samples]
    audio = extractor(
        list(clips.numpy()), sampling_rate=extractor.sampling_rate, return_tensors="pt"
    )
    # For a "fused" model, it also calls one clip of every batch long, at random.
    audio["is_longer"] = torch.zeros_like(audio["is_longer"])
    text = processor.tokenizer(prompts, padding=True, truncation=True, return_tensors="pt")

    embedded = model(**audio.to(model.device), **text.to(model.device))
    return torch.cosine_similarity(embedded.audio_embeds, embedded.text_embeds).cpu()
