"""Two learned rewards for your own prompts. They need the `hf` extra.

    task=listeners data=sentences.txt rewards="{transcript: 1}"    does the clip say its prompt?
    task=listeners data=captions.txt rewards="{clap: 1}"           does it sound like its prompt?

`task_args={whisper: NAME, clap: NAME}` chooses the models, by hub id or folder.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from plainloop.inputs.audio_rewards import load_listener, mono, resample

REWARDS = {"transcript": 1.0}
MODELS = {"whisper": "openai/whisper-small", "clap": "laion/clap-htsat-unfused"}
TOKENS_A_SECOND = 12  # more than anyone says. Whisper can repeat itself for long on noise


def configure(whisper: str = MODELS["whisper"], clap: str = MODELS["clap"]) -> None:
    MODELS.update(whisper=whisper, clap=clap)


@functools.cache
def loaded(name: str, model_class: str) -> tuple[Any, Any]:
    return load_listener(name, model_class)


def transcript(
    waveforms: Tensor, sample_rate: int, prompts: list[str], log_extra: Any = None
) -> list[float]:
    """From 0 to 1: one less the share of letters that Whisper's transcript has wrong."""
    model, processor = loaded(MODELS["whisper"], "WhisperForConditionalGeneration")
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
    longest = int(TOKENS_A_SECOND * (seconds + 1))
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
    """The fewest letters to insert, delete or replace to turn a into b."""
    above = list(range(len(b) + 1))  # the distances from a[:i] to each prefix of b
    for i, letter in enumerate(a):
        row = [i + 1]
        for j, other in enumerate(b):
            replace = above[j] if letter == other else above[j] + 1
            row.append(min(replace, above[j + 1] + 1, row[j] + 1))
        above = row
    return above[-1]


def clap(waveforms: Tensor, sample_rate: int, prompts: list[str]) -> Tensor:
    """From -1 to 1: the cosine between CLAP's embeddings of a clip and of its prompt."""
    model, processor = loaded(MODELS["clap"], "ClapModel")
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
