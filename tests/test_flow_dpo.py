import itertools
import math

import pytest
import soundfile
import torch
from helpers import (
    ROOT,
    call,
    euler,
    idle_run,
    job_of,
    lines,
    logged,
    outcome,
    randomise,
    run,
    write_rows,
)
from safetensors.torch import load_file, save_file

import flow_dpo
from plainloop import common
from plainloop.models import lora
from plainloop.models.audio.average import Average
from plainloop.models.audio.sounds import SILENCE, Codec, TinyFlow
from plainloop.plumbing.plugins import load_task


def test_a_pair_shares_its_time_noise_and_dropout():
    model = TinyFlow()
    model.compute_dtype = torch.float32
    lora.add_lora(model, 4, 8)
    reference, x = lora.frozen_copy(model), torch.randn(16, 2, *model.latent_shape)

    def margins(x):
        generators = [common.rng(0, "test", i) for i in range(16)]
        return flow_dpo.pair_losses(
            flow_dpo.Config(condition_dropout=0.5), model, reference, x, ["a beep"] * 16, generators
        )[1]

    randomise(model, only="lora_B")
    assert margins(x[:, [0, 0]]).abs().max() < 1e-4 < margins(x).abs().min()


def test_the_best_and_worst_are_found_anywhere():
    assert flow_dpo.best_and_worst([0.5, 0.4, None, 0.1, 0.9, 0.5], 6, 0) == {0: [4, 3]}
    for rewards, gap in (([0.35] * 7, 0), ([0.1, 0.15], 0.1), ([None, 1.0], 0), ([None, None], 0)):
        assert flow_dpo.best_and_worst(rewards, len(rewards), gap) == {}


def test_guided_euler_by_hand():
    class Constant:
        times = []

        def encode_text(self, prompts):
            return {"push": torch.tensor([[3.0 if prompt else 1.0] for prompt in prompts])}

        def velocity(self, x, t, condition):
            self.times.append(t[0].item())
            return condition["push"]

    x = euler(Constant(), ["a"], torch.zeros(1, 1), guidance=2, steps=4)
    assert x.item() == -(1 + 2 * (3 - 1)) and Constant.times == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("rate", [16000, 44100])
def test_the_reward_hears_what_the_codec_was_told(rate):
    task, codec, levels = load_task("sounds"), Codec(rate), torch.full((1, 16, 12), SILENCE)
    codec.mean, codec.std = torch.linspace(-55, -45, 12), torch.linspace(10, 14, 12)
    levels[0, 2:6, 4:6] = levels[0, 8:12, 10:12] = -20  # a beep, then a hiss
    wave = codec.decode(codec.standardise(levels))
    assert wave.shape == (1, 4 * rate) and wave[0, rate * 3 // 4 : rate].std() == pytest.approx(
        0.1 * 2**0.5, rel=0.02
    )
    assert (task.listen(wave, rate).flatten(2) - levels).abs().max() < 1.5
    prompts = [
        "a beep then a hiss",
        "beep: from 0.50s to 1.50s. hiss: from 2.00s to 3.00s.",
        "a hiss then a beep",
    ]
    prompts += ["beep: from 0.50s to 1.50s.", "a hum"]
    assert task.match(wave.expand(5, -1), rate, prompts) == pytest.approx(
        [1, 1, 0.5, 0.5, 0], abs=0.03
    )
    assert task.too_loud(wave, rate) == 0 < task.too_loud(wave * 3, rate)


def test_rollout_evaluation_and_sample_decode_a_latent_alike(tmp_path, monkeypatch):
    latent = torch.randn(1, *TinyFlow.latent_shape) * 0.5
    monkeypatch.setattr(flow_dpo, "euler", lambda velocity, x, times: latent.expand_as(x))
    idle_run("flow_dpo", tmp_path, "steps=1")
    call("flow_dpo", tmp_path / "config.yaml", "mode=sample", "prompt=a beep")
    codec = Codec(16000)
    codec.load_state_dict(
        {k: load_file(tmp_path / "base/model.safetensors")[f"codec.{k}"] for k in ("mean", "std")}
    )
    assert codec.mean.max() < -40
    for folder in ("train-000001", "eval-000001", "sample-1"):
        wave, rate = soundfile.read(
            tmp_path / "audio" / folder / "prompt0-sample0.wav", dtype="float32"
        )
        torch.testing.assert_close(
            torch.from_numpy(wave), codec.decode(latent)[0], atol=1e-4, rtol=0
        )


def test_every_wav_is_listed_once_and_the_same_prompts_come_before_and_after(tmp_path):
    run("flow_dpo", tmp_path, "show_every=2", "sample_rate=44100")
    listed = lines(tmp_path / "audio/metadata.jsonl")
    assert sorted(tmp_path / "audio" / row["file_name"] for row in listed) == sorted(
        tmp_path.rglob("*.wav")
    )
    before, after = (
        [row["prompt"] for row in listed if (row["split"], row["step"]) == ("eval", s)]
        for s in (0, 4)
    )
    assert (
        before == after
        and soundfile.info(tmp_path / "audio" / listed[0]["file_name"]).samplerate == 44100
    )
    assert logged(tmp_path, "winner_error") != logged(tmp_path, "loser_error")


def test_evaluating_the_average_leaves_the_weights_alone(tmp_path):
    run("flow_dpo", tmp_path / "with", "eval_every=1")
    run("flow_dpo", tmp_path / "without", "eval_every=0")
    assert logged(tmp_path / "with", "grad_norm") == logged(tmp_path / "without", "grad_norm")
    assert (
        outcome(tmp_path / "with")["model.safetensors"]
        == outcome(tmp_path / "without")["model.safetensors"]
    )


def test_the_average_by_hand():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    average = Average(model, every=8)
    torch.nn.init.ones_(model.weight)
    for step in range(1, 9):
        average.update(step)
    assert (average.model(8).weight.item(), model.weight.item()) == (0.5, 1)  # decay 9 / 18
    average.update(800)
    assert average.model(800).weight.item() == pytest.approx(0.55)


@pytest.mark.parametrize(
    ("online", "rank", "ema"), list(itertools.product([True, False], [0, 2], [True, False]))
)
@pytest.mark.slow
def test_every_combination_trains_resumes_and_exports(online, rank, ema, tmp_path):
    words = [
        f"online={online}",
        f"lora_rank={rank}",
        f"ema={ema}",
        "inner_epochs=2",
        "eval_every=3",
        "anchor_weight=0",
    ]
    run("flow_dpo", tmp_path / "whole", *words, "show_every=0")
    for steps in (3, 4):
        cfg = run("flow_dpo", tmp_path / "split", *words, f"steps={steps}", "show_every=0")
    assert outcome(tmp_path / "split") == outcome(tmp_path / "whole")
    call("flow_dpo", tmp_path / "split/config.yaml", "mode=export")
    run("flow_dpo", tmp_path / "next", f"weights={cfg.folder}/export/model.safetensors", "steps=1")
    variety = logged(tmp_path / "split", "variety", "eval")
    assert (
        logged(tmp_path / "next", "variety", "eval")[0]
        == pytest.approx(variety[-1], abs=1e-5)
        != variety[0]
    )


def test_offline_samples_do_not_depend_on_what_was_learned(tmp_path):
    for online, lr in itertools.product(("true", "false"), ("0", "0.01")):
        run("flow_dpo", tmp_path / (online + lr), f"online={online}", f"lr={lr}", "eval_every=0")
    assert logged(tmp_path / "false0", "reward") == logged(tmp_path / "false0.01", "reward")
    assert logged(tmp_path / "true0", "reward") != logged(tmp_path / "true0.01", "reward")


def test_a_folder_of_prompts_a_reward_of_the_users_and_unknown_words(tmp_path, capsys):
    phrases = [
        {"phrase": "beep", "segments": [[0.5, 1.2], [3, 4]]},
        {"phrase": "hum", "segments": [[1, 2]]},
    ]
    write_rows(tmp_path / "train_metadata.jsonl", [{"phrases": phrases, "gain": 2}])
    write_rows(tmp_path / "test_metadata.jsonl", [{"caption": "a dog then a beep", "gain": 3}])
    (tmp_path / "r.py").write_text(
        "def f(waveforms, sample_rate, prompts, rows):\n"
        "    pairs = zip(waveforms.double(), rows)\n"
        "    return [row['gain'] + w.std() / sample_rate for w, row in pairs]"
    )
    run("flow_dpo", tmp_path / "run", f"data={tmp_path}", f"rewards={{{tmp_path}/r.py:f: 1}}")
    assert {
        (s["split"], s["prompt"], round(s["reward"])) for s in lines(tmp_path / "run/samples.jsonl")
    } == {
        ("train", "beep: from 0.50s to 1.20s, from 3.00s to 4.00s. hum: from 1.00s to 2.00s.", 2),
        ("eval", "a dog then a beep", 3),
    }
    assert "does not know (1): dog" in capsys.readouterr().err


@pytest.mark.slow
def test_a_diffusers_model_trains_through_the_plug_in(tmp_path):
    from peft import PeftModel

    plug_in = ROOT / "docs/examples/my_flow.py"
    base = load_task(str(plug_in)).build()
    save_file(randomise(base, 0.01).state_dict(), tmp_path / "weights.safetensors")
    words = [
        f"model={plug_in}",
        f"weights={tmp_path}/weights.safetensors",
        "lora_rank=4",
        "steps=30",
        "lr=1e-3",
    ]
    words += [
        f"rewards={{{ROOT}/docs/examples/my_reward.py:quiet_ending: 1}}",
        "group_size=8",
        "prompts_per_step=24",
    ]
    words += ["micro_batch=64"]
    cfg = run(
        "flow_dpo",
        tmp_path / "run",
        *words,
        "anchor_weight=0",
        "eval_every=30",
        "save_every=0",
        "beta=10",
    )
    margins = logged(tmp_path / "run", "margin")
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert sum(margins[-10:]) / 10 > max(sum(margins[:10]) / 10, 0) + 0.05

    ours = job_of(cfg).trained_model()
    inputs = torch.randn(1, 20, 8), torch.tensor([0.3]), ours.encode_text(["a beep"])
    torch.testing.assert_close(
        PeftModel.from_pretrained(base, cfg.folder / "final").velocity(*inputs),
        ours.velocity(*inputs),
    )


def test_the_docs_example_file_trains(tmp_path):
    run("flow_dpo", tmp_path, f"data={ROOT}/docs/examples/sounds.jsonl", "max_dropped=0")
    assert (tmp_path / "final").is_dir()
