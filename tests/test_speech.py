"""The speech demo on made-up recordings, and the learned rewards."""

import math

import pytest
import soundfile
import torch
from helpers import logged, refusal, run

from plainloop.models.audio.speech import SpeechCodec, log_mels
from plainloop.plumbing.plugins import load_task
from plainloop.tasks.listeners import edit_distance, resample


def tone(hertz, rate, seconds):
    return 0.3 * torch.sin(2 * math.pi * hertz * torch.arange(int(rate * seconds)) / rate)


@pytest.fixture
def recordings(tmp_path):
    """Each digit is a tone of its own."""
    folder = tmp_path / "recordings"
    folder.mkdir()
    for digit in range(10):
        for take, seconds in enumerate((0.3, 0.4, 0.9)):
            word = tone(300 + 250 * digit, 8000, seconds).numpy()
            soundfile.write(folder / f"{digit}_tone_{take}.wav", word, 8000)
    return folder


def speech_words(recordings):
    return ["model=speech", "task=speech", f"task_args={{recordings: {recordings}}}", "steps=1"]


def test_resampling_keeps_a_tone_and_drops_one_that_cannot_be_held():
    resampled = resample(tone(440, 44100, 1), 44100, 16000)
    torch.testing.assert_close(
        resampled[200:-200], tone(440, 16000, 1)[200:-200], atol=2e-3, rtol=0
    )
    assert resample(tone(12000, 44100, 1), 44100, 16000)[200:-200].abs().max() < 2e-3


def test_a_tone_comes_through_the_codec():
    pitches = [400, 900, 1700, 2600]
    mels = log_mels(torch.stack([tone(hertz, 16000, 1.024) for hertz in pitches]))
    codec = SpeechCodec()
    codec.calibrate(mels)
    heard = torch.fft.rfft(codec.decode(codec.standardise(mels))).abs().argmax(dim=1) / 1.024
    assert heard.tolist() == pytest.approx(pitches, rel=0.06)


def test_missing_recordings_give_the_command_that_fetches_them(tmp_path):
    assert "git clone" in refusal(run, "flow_dpo", tmp_path / "run", *speech_words(tmp_path / "no"))


def test_edit_distance():
    assert [edit_distance("kitten", other) for other in ("sitting", "", "kitten")] == [3, 6, 0]


@pytest.mark.slow
def test_the_speech_demo_is_rewarded_by_whisper_and_only_judged_by_wav2vec2(
    recordings, recognisers, tmp_path, capsys
):
    run("flow_dpo", tmp_path / "run", *speech_words(recordings), "eval_samples=1")
    assert "20 recordings; 10 more are left out" in capsys.readouterr().out
    assert logged(tmp_path / "run", "reward") == logged(tmp_path / "run", "reward/heard")
    assert logged(tmp_path / "run", "reward")[0] < -1 < 0 < logged(tmp_path / "run", "grad_norm")[0]
    assert len(logged(tmp_path / "run", "judge_accuracy", "eval")) == 2
    task = load_task("speech")
    held_out = {row["prompt"] for row in task.rows("eval")}
    assert len(held_out) == 20 and not held_out & {row["prompt"] for row in task.rows("train")}


@pytest.mark.slow
def test_the_judge_picks_the_pair_that_the_letters_spell(recognisers):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("facebook/wav2vec2-base-960h")
    letters = tokenizer.convert_tokens_to_ids([*"SSEVVEN|TW", "<pad>", *"OO|", *["<pad>"] * 9])
    logp = (9 * torch.nn.functional.one_hot(torch.tensor(letters), 32).float()).log_softmax(dim=1)
    assert load_task("speech").likeliest_pair(logp, tokenizer) == (7, 2)


@pytest.mark.slow
def test_a_transcript_is_scored_against_its_prompt(recognisers):
    task = load_task("listeners", {"whisper": "openai/whisper-tiny"})
    clip = torch.zeros(1, 2, 22050)
    heard = []
    assert task.transcript(clip, 44100, ["zzzz qqqq"], lambda _, texts: heard.extend(texts)) == [0]
    assert heard[0].strip() and task.transcript(clip, 44100, [heard[0].upper() + "!"]) == [1]


@pytest.mark.slow
def test_clap_is_that_of_transformers_at_any_rate_and_with_a_fixed_crop(distilgpt2, tmp_path):
    import transformers as t

    tokenizer = t.RobertaTokenizer.from_pretrained(distilgpt2)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"intermediate_size": 16, "vocab_size": len(tokenizer)}
    sound = {"patch_embeds_hidden_size": 8, "hidden_size": 64, "depths": [1] * 4}
    sound |= {"num_attention_heads": [1] * 4}
    model = t.ClapModel(t.ClapConfig(text_config=text, audio_config=sound, projection_dim=8)).eval()
    processor = t.ClapProcessor(t.ClapFeatureExtractor(truncation="rand_trunc"), tokenizer)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    def noise(rate, seconds):
        start = resample(sound_at_16k, 16000, rate)
        return start[: rate * seconds]

    sound_at_16k = 0.1 * torch.randn(16000 * 12) * torch.linspace(0, 1, 16000 * 12)
    inputs = processor(
        text=["a beep"], audio=[noise(48000, 10).numpy()], sampling_rate=48000, return_tensors="pt"
    )
    output = model(**inputs)
    expected = (output.audio_embeds * output.text_embeds).sum().item()
    clap = load_task("listeners", {"clap": str(tmp_path)}).clap
    for rate in (16000, 48000):
        stereo = noise(rate, 12).expand(1, 2, -1)
        assert clap(stereo, rate, ["a beep"]).item() == pytest.approx(expected, abs=1e-4)
