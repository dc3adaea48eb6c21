"""Tiny random pipelines of diffusers, with the pipelines themselves as the oracle."""

import math

import pytest
import torch
from helpers import ROOT, call, euler, job_of, logged, refusal, run, write_rows

import flow_dpo
from plainloop.models import lora
from plainloop.plumbing.config import load_config

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("kind", ["longcat", "stable_audio"])]
PROMPTS = ["a beep then a hum", "a hiss"]
SECONDS = {"longcat": 20.5 * 2 / 24000, "stable_audio": 0.25}
TARGETS = {"longcat": "to_q,to_k,to_v,to_out.0", "stable_audio": "to_qkv,to_q,to_kv,to_out"}


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = "<pad> </s> <unk> a beep then hum hiss".split()
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=16, **special)


def longcat():
    import diffusers as d
    from transformers import UMT5Config, UMT5EncoderModel

    vae = d.LongCatAudioDiTVae(
        channels=16,
        c_mults=[1, 2],
        strides=[2],
        latent_dim=8,
        encoder_latent_dim=16,
        downsampling_ratio=2,
        sample_rate=24000,
    )
    text = UMT5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    sizes = {"dit_dim": 32, "dit_depth": 2, "dit_heads": 2, "dit_text_dim": 16, "latent_dim": 8}
    transformer = d.LongCatAudioDiTTransformer(**sizes)
    return d.LongCatAudioDiTPipeline(vae, UMT5EncoderModel(text), word_tokenizer(), transformer)


def stable_audio():
    import diffusers as d
    from transformers import T5GemmaConfig, T5GemmaEncoderModel

    part = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    part |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    text = T5GemmaConfig(encoder=part, decoder=part, is_encoder_decoder=False, vocab_size=8)
    vae = {"patch_size": 64, "encoder_channels": 8, "encoder_c_mults": [2], "encoder_strides": [4]}
    vae |= {"encoder_transformer_depths": [1], "latent_dim": 8, "dim_heads": 8}
    sizes = {"io_channels": 8, "embed_dim": 32, "depth": 2, "num_heads": 2, "cond_token_dim": 16}
    sizes |= {"global_cond_dim": 16, "local_add_cond_dim": 9, "timestep_features_dim": 16}
    return d.StableAudio3Pipeline(
        d.AutoencoderSAME(**vae, sampling_rate=16000),
        T5GemmaEncoderModel(text),
        word_tokenizer(),
        d.StableAudio3DurationEmbedder(16, 16),
        d.StableAudio3DiTModel(**sizes, num_memory_tokens=2),
        d.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1, shift=1.0),
    )


@pytest.fixture
def folder(kind, tmp_path):
    pipe = globals()[kind]()
    for p in [*pipe.transformer.parameters(), *pipe.vae.parameters()]:
        if not p.any():  # layers that start at zero would hide every mistake
            torch.nn.init.normal_(p, std=0.1)
    pipe.save_pretrained(tmp_path / kind)
    return tmp_path / kind


def load(folder):
    from diffusers import DiffusionPipeline

    pipe = DiffusionPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def assert_same_samples(cfg, model, pipe, kind):
    noise = torch.randn(2, *model.latent_shape)
    latents = euler(model, PROMPTS, noise, cfg.guidance, steps=6)
    assert (latents - noise).abs().mean() > 0.05
    options = {"num_inference_steps": 6, "guidance_scale": cfg.guidance}
    if kind == "stable_audio":
        options["duration"] = SECONDS[kind]
    for i, prompt in enumerate(PROMPTS):  # alone, since LongCat's result depends on its batch
        for output, ours in (("latent", latents), ("pt", model.decode(latents))):
            theirs = pipe([prompt], latents=noise[i : i + 1], output_type=output, **options).audios
            torch.testing.assert_close(ours[i], theirs[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("guidance", [1.0, 4.0])
def test_our_latents_are_the_pipelines(kind, folder, guidance):
    cfg = flow_dpo.Config(model=str(folder), clip_seconds=SECONDS[kind], guidance=guidance)
    assert_same_samples(cfg, job_of(cfg).starting_model(), load(folder), kind)


def training_words(kind, folder):
    data = write_rows(folder.parent / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    (folder.parent / "r.py").write_text("def loud(waveforms): return waveforms.flatten(1).std(1)")
    words = [f"model={folder}", f"clip_seconds={SECONDS[kind]}", f"data={data}", "task=", "lr=0.01"]
    words += [f"rewards={{{folder.parent}/r.py:loud: 1}}", "lora_rank=2", "steps=3"]
    return [*words, f"lora_targets=[{TARGETS[kind]}]"]


@pytest.mark.parametrize("script", ["flow_dpo", "flow_grpo"])
def test_it_trains_and_the_pipeline_with_our_adapter_makes_our_samples(
    kind, folder, script, tmp_path
):
    from peft import PeftModel

    words = training_words(kind, folder)
    cfg = run(script, tmp_path / "run", *words)
    if script == "flow_dpo":
        assert logged(cfg.folder, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert min(logged(cfg.folder, "grad_norm")) > 0

    model = job_of(cfg).trained_model()
    pipe = load(folder)
    adapted = PeftModel.from_pretrained(pipe.transformer, cfg.folder / "final")
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)
    assert_same_samples(cfg, model, pipe, kind)

    run(script, tmp_path / "next", *words, f"adapter={cfg.folder}/final", "steps=1")
    ended, began = (
        logged(cfg.folder, "reward", "eval")[-1],
        logged(tmp_path / "next", "reward", "eval")[0],
    )
    assert began == pytest.approx(ended, rel=1e-5)


def test_frozen_parts_are_bfloat16_and_shared_with_the_reference(kind, folder, tmp_path):
    words = [*training_words(kind, folder), "lora_rank=0", "dtype=bfloat16", "steps=1"]
    cfg = run("flow_dpo", tmp_path / "run", *words)
    model = job_of(cfg).starting_model()
    reference = lora.frozen_copy(model)
    assert {p.dtype for p in model.transformer.parameters()} == {torch.float32}
    assert torch.bfloat16 in {p.dtype for p in model.frozen.parameters()}
    for ours, theirs in zip(model.frozen.parameters(), reference.frozen.parameters(), strict=True):
        assert ours is theirs and not ours.requires_grad


def test_the_run_is_tied_to_the_pipelines_weights(kind, folder, tmp_path):
    cfg = run("flow_dpo", tmp_path / "run", *training_words(kind, folder), "steps=1")
    weights = next(folder.glob("transformer/*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    for mode in ("train", "export"):
        assert "different model" in refusal(call, "flow_dpo", cfg.folder, f"mode={mode}")


def test_the_full_size_config_runs_on_a_tiny_pipeline(kind, folder, tmp_path):
    keys = load_config(flow_dpo.Config, [str(ROOT / "configs/flow_dpo_longcat.yaml")])
    assert (keys.task, keys.lora_targets) == ("listeners", TARGETS["longcat"].split(","))
    words = [word for word in training_words(kind, folder) if not word.startswith("steps")]
    words += ["steps=1", "prompts_per_step=1", "euler_steps=2", "eval_every=0", "min_gap=0"]
    call("flow_dpo", "flow_dpo_longcat", *words, "task_args={}", f"out_dir={tmp_path}/run")
    assert logged(tmp_path / "run", "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
