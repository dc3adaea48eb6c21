"""Say two digits, as in "seven two". Whisper gives the reward, and wav2vec2 is the judge.

A model can learn to please one recogniser without becoming any clearer. So a second one, which is
never rewarded, scores the held-out clips. Both need the `hf` extra.

The tiny model is warm-started on the Free Spoken Digit Dataset (CC BY-SA 4.0, by its six speakers
and contributors). Twenty pairs of digits are never heard, in the warm start or in training. They
make the held-out prompts. Shapes: B clips.
"""

import copy
import functools
import itertools
import random
import re
from pathlib import Path
from typing import Any

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plainloop.models.audio.speech import (
    DIGITS,
    HOP,
    SAMPLE_RATE,
    WORD_SAMPLES,
    log_mels,
    parse_digits,
)
from plainloop.models.messages import UserError, say
from plainloop.tasks.listeners import load_listener, mono, resample

TINY_MODEL = "speech"
REWARDS = {"heard": 1.0}
MEASURES = ["judge_accuracy"]  # logged, never rewarded

FETCH = "git clone --depth 1 https://github.com/Jakobovski/free-spoken-digit-dataset"
SOURCES = {
    "recordings": "free-spoken-digit-dataset/recordings",
    "whisper": "openai/whisper-tiny",
    "judge": "facebook/wav2vec2-base-960h",
}
PAIRS = list(itertools.product(range(10), range(10)))


def configure(
    recordings: str = SOURCES["recordings"],
    whisper: str = SOURCES["whisper"],
    judge: str = SOURCES["judge"],
) -> None:
    SOURCES.update(recordings=str(recordings), whisper=whisper, judge=judge)


def is_held_out(pair: tuple[int, int]) -> bool:
    """Every digit is held out twice in each place."""
    first, second = pair
    return (second - first) % 10 in (3, 6)


def spell(pair: tuple[int, int]) -> str:
    return " ".join(DIGITS[digit] for digit in pair)


def rows(split: str) -> list[dict[str, Any]]:
    held_out = split != "train"
    return [{"prompt": spell(pair)} for pair in PAIRS if is_held_out(pair) == held_out]


# --------------------------------------------------------------------------------------------------
# The recordings, for the warm start

FILE_NAME = r"([0-9])_(.+)_[^_]+"  # digit, speaker, take: 7_jackson_32.wav
BLOCK = SAMPLE_RATE // 100  # loudness is measured in blocks of 10 ms
QUIET = 1e-3  # a block with under this fraction of the loudest block's power is silence: -30 dB
PEAK = 0.15  # the amplitude that every word's loudest block is brought to


def recording_files() -> list[Path]:
    folder = Path(SOURCES["recordings"]).expanduser()
    files = [path for path in folder.rglob("*") if path.suffix.lower() == ".wav"]
    files = [path for path in files if not path.name.startswith(".")]  # such as macOS's ._ files
    if not files:
        raise UserError(
            f"task_args: recordings: there are no wav files in {folder}. Fetch them with\n"
            f"    {FETCH}\n"
            'or name their folder, as in task_args="{recordings: FOLDER}"'
        )
    return sorted(files)


def read_word(path: Path) -> Tensor:
    """A recording at the codec's rate and a fixed loudness, without the silence at its ends."""
    try:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise UserError(f"{path} is not a readable wav file: {error}") from None
    word = torch.from_numpy(samples).mean(dim=1)
    word = resample(word - word.mean(), rate, SAMPLE_RATE)
    if len(word) < BLOCK or not word.abs().max() > 0:
        raise UserError(f"{path} is silent")

    power = F.avg_pool1d(word[None] ** 2, BLOCK)[0]
    loud = (power > QUIET * power.max()).nonzero()[:, 0].tolist()
    start = max(loud[0] - 2, 0) * BLOCK
    end = (loud[-1] + 2) * BLOCK
    return word[start:end] * PEAK / power.max().sqrt()


@functools.lru_cache(maxsize=1)
def spoken_words(folder: str) -> dict[str, dict[int, list[Tensor]]]:
    """spoken_words(folder)[speaker][digit] holds the log-mels of each take, padded to a word."""
    files = recording_files()
    words: dict[str, dict[int, list[Tensor]]] = {}
    too_long = 0
    for path in files:
        name = re.fullmatch(FILE_NAME, path.stem)
        if name is None:
            raise UserError(f"{path}: name a recording DIGIT_SPEAKER_TAKE.wav, as in 7_ann_0.wav")
        word = read_word(path)
        room = WORD_SAMPLES - HOP - len(word)
        if room < 0:
            too_long += 1
            continue
        mels = log_mels(F.pad(word, (HOP, room))[None])[0]
        digit, speaker = int(name[1]), name[2]
        takes = words.setdefault(speaker, {})
        takes.setdefault(digit, []).append(mels)

    if not words:
        raise UserError(f"every recording in {folder} lasts more than half a second")
    say(f"{len(files) - too_long} recordings; {too_long} more are left out, as over half a second")
    return words


def draw_clip(draw: random.Random, held_out: bool) -> tuple[tuple[int, int], str, Tensor]:
    """Two digits, a speaker, and the log-mels of that speaker saying one and then the other."""
    words = spoken_words(SOURCES["recordings"])
    pairs = [pair for pair in PAIRS if is_held_out(pair) == held_out]
    speaker = draw.choice(sorted(words))
    takes = words[speaker]
    pair = draw.choice([(a, b) for a, b in pairs if a in takes and b in takes])
    return pair, speaker, torch.cat([draw.choice(takes[digit]) for digit in pair])


def demonstration(draw: random.Random) -> tuple[str, Tensor]:
    pair, _, mels = draw_clip(draw, held_out=False)
    return spell(pair), mels


# --------------------------------------------------------------------------------------------------
# The reward

WHISPER_POSITIONS = 64  # of 20 ms each: 1.28 seconds
WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


@functools.cache
def short_whisper(name: str) -> tuple[Any, Any]:
    """Whisper pads every clip to 30 seconds. With fewer positions it does a 23rd of that work."""
    model, processor = load_listener(name, "WhisperForConditionalGeneration")
    model = copy.deepcopy(model)  # `transcript` may be using the whole one
    encoder = model.model.encoder
    positions = encoder.embed_positions.weight[:WHISPER_POSITIONS]
    encoder.embed_positions = nn.Embedding.from_pretrained(positions)
    encoder.config.max_source_positions = WHISPER_POSITIONS
    return model, processor


def spellings(tokenizer: Any) -> Tensor:
    """The tokens that Whisper may write for each digit, such as " seven", " Seven" and " 7"."""
    table = []
    for digit, word in enumerate(DIGITS):
        forms = (f" {word}", f" {word.title()}", f" {digit}")
        table.append([tokenizer.encode(form, add_special_tokens=False)[0] for form in forms])
    return torch.tensor(table)  # (10, 3)


def heard(waveforms: Tensor, sample_rate: int, prompts: list[str]) -> Tensor:
    """Whisper's mean log-probability of the two words: 0 at best.

    A transcript is right or wrong, and would tie most clips of a group. A probability ranks them.
    """
    model, processor = short_whisper(SOURCES["whisper"])
    clips = resample(mono(waveforms), sample_rate, SAMPLE_RATE)
    features = processor.feature_extractor(
        list(clips.numpy()),
        sampling_rate=SAMPLE_RATE,
        max_length=WHISPER_POSITIONS * SAMPLE_RATE // 50,
        return_tensors="pt",
    ).input_features

    # Feed in the start of a transcript and the first word. The last two outputs predict the words.
    digits = torch.tensor([parse_digits(prompt) for prompt in prompts])  # (B, 2)
    wanted = spellings(processor.tokenizer)[digits]  # (B, 2, 3)
    start = torch.tensor(processor.tokenizer.convert_tokens_to_ids(WHISPER_START))
    ids = torch.cat([start.expand(len(clips), -1), wanted[:, 0, :1]], dim=1)
    hidden = model.model(
        features.to(model.device), decoder_input_ids=ids.to(model.device), use_cache=False
    ).last_hidden_state
    logp = model.proj_out(hidden[:, -2:]).log_softmax(dim=-1).cpu()  # (B, 2, vocabulary)
    any_spelling = logp.gather(2, wanted).logsumexp(dim=2)
    return any_spelling.mean(dim=1)


# --------------------------------------------------------------------------------------------------
# The judge

JUDGE_BATCH = 8  # clips in one forward pass


def likeliest_pair(logp: Tensor, tokenizer: Any) -> tuple[int, int]:
    """Which of the 100 pairs best explains a clip's letter probabilities (frames, letters)."""
    spelled = [tokenizer(spell(pair).upper()).input_ids for pair in PAIRS]
    spelled = [[*ids, tokenizer.word_delimiter_token_id] for ids in spelled]
    # The CTC loss is minus the log-probability of a text, summed over all its alignments.
    losses = F.ctc_loss(
        logp[:, None].expand(-1, len(PAIRS), -1),
        torch.tensor([letter for ids in spelled for letter in ids]),
        input_lengths=torch.full((len(PAIRS),), len(logp)),
        target_lengths=torch.tensor([len(ids) for ids in spelled]),
        blank=tokenizer.pad_token_id,
        reduction="none",
    )
    return PAIRS[int(losses.argmin())]


def judge_accuracy(
    waveforms: Tensor, sample_rate: int, prompts: list[str], evaluating: bool = True
) -> list[float | None]:
    """The fraction of the two digits that wav2vec2 gets right. Guessing would score 0.1."""
    if not evaluating:  # it costs several times what the reward does
        return [None] * len(prompts)
    model, processor = load_listener(SOURCES["judge"], "Wav2Vec2ForCTC")
    clips = resample(mono(waveforms), sample_rate, SAMPLE_RATE)
    inputs = processor.feature_extractor(
        list(clips.numpy()), sampling_rate=SAMPLE_RATE, return_tensors="pt"
    ).input_values
    logits = [model(batch.to(model.device)).logits.cpu() for batch in inputs.split(JUDGE_BATCH)]

    scores: list[float | None] = []
    for prompt, logp in zip(prompts, torch.cat(logits).log_softmax(dim=-1), strict=True):
        understood = likeliest_pair(logp, processor.tokenizer)
        right = [a == b for a, b in zip(understood, parse_digits(prompt), strict=True)]
        scores.append(right.count(True) / 2)
    return scores
