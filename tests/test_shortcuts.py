"""Each shortcut that a CPU takes, against the plain computation that it stands in for."""

import copy
import gc

import pytest
import torch
from helpers import assert_same_gradient, randomise
from test_long import tokens
from test_models import (
    PROMPTS,
    REPLIES,
    TOKENIZER,
    assert_sampler_agrees_with_trainer,
    grads,
    sample,
    saved_bytes,
    tiny,
)

from models import cache, decoding, halved, lean, lm, lora, matmul, packing, prefix
from models import logits_in_chunks as chunks
from models.prefix import completion_logprobs

needs_fbgemm = pytest.mark.skipif(not halved.AVAILABLE, reason="needs FBGEMM on x86")
FAMILIES = [
    {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 0.01},
    {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    {"model_type": "qwen2"},
    {"model_type": "qwen3", "head_dim": 8},
]


def published(family=FAMILIES[0], targets=()):
    """Weights that were saved in bfloat16, under an adapter that has learned something."""
    model = randomise(lm.build(tiny().config | family), std=0.3).bfloat16().float()
    lora.add_lora(model, 4, 12, targets)
    matmul.store_by_columns(model)
    return randomise(model, only="lora_B")


def is_fused(model):
    with decoding.sampler(model) as sampler:
        return isinstance(sampler, decoding.Fused)


@needs_fbgemm
@pytest.mark.parametrize("targets", [(), ["v_proj", "gate_proj"]])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_fused_decoder_samples_what_the_model_does(family, targets, monkeypatch):
    monkeypatch.setattr(cache, "GROWTH", 4)
    model, tokenizer = published(family, targets), copy.copy(TOKENIZER)
    tokenizer.eos_ids = list(range(0, 259, 9))  # so that rows leave the batch at different times
    lora.set_dropout(model, 0.25)
    before, prompts = copy.deepcopy(model.state_dict()), PROMPTS * 2
    with decoding.sampler(model) as sampler:
        assert isinstance(sampler, decoding.Fused)
        drawn = sample(sampler, prompts, tokenizer, max_new_tokens=20)
    plain = sample(model, prompts, tokenizer, max_new_tokens=20)
    assert [c.ids for c in drawn] == [c.ids for c in plain]
    assert len({len(c.ids) for c in drawn}) > 2
    assert_sampler_agrees_with_trainer(model, prompts, drawn, 1.0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@needs_fbgemm
@pytest.mark.parametrize("prompts", [[[7]], [tokens(600), tokens(560, seed=1)]])
def test_the_fused_decoder_reads_prompts_of_any_length(prompts):
    model = published()
    drawn = sample(decoding.Fused(model), prompts, max_new_tokens=3)
    assert_sampler_agrees_with_trainer(model, prompts, drawn, 1.0)


@needs_fbgemm
def test_the_fused_decoder_follows_the_adapter_and_the_weights():
    model = published()
    first = decoding.Fused(model).fused_head.weights
    randomise(model, std=0.2, only="lora_A")
    model.model.layers[1].mlp.up_proj.weight.mul_(2)
    fused = decoding.Fused(model)
    assert fused.fused_head.weights is first  # an unchanged weight is not copied again
    assert_sampler_agrees_with_trainer(model, PROMPTS, sample(fused, PROMPTS), 1.0)


@needs_fbgemm
def test_a_copy_goes_with_its_model():
    gc.collect()
    held, model = len(halved.COPIES), published()
    assert is_fused(model) and len(halved.COPIES) == held + 9
    del model
    gc.collect()
    assert len(halved.COPIES) == held


@needs_fbgemm
@pytest.mark.parametrize(("value", "fused"), [(1 + 2**-12, False), (2**17, False), (2**-30, True)])
def test_weights_that_float16_would_change_are_not_halved(value, fused):
    model = published()
    model.model.layers[1].self_attn.k_proj.weight[2, 3] = value
    assert is_fused(model) == fused


def test_trained_large_and_bfloat16_models_are_not_fused(monkeypatch):
    assert not is_fused(tiny().bfloat16().float())
    model = published()
    model.compute_dtype = torch.bfloat16
    assert not is_fused(model)
    monkeypatch.setattr(decoding, "MOST_WEIGHTS", 1000)
    assert not is_fused(published())


@pytest.mark.parametrize("onednn", [False, matmul.HAS_ONEDNN])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_lean_block_has_autograds_gradients_and_keeps_less(family, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", onednn)
    monkeypatch.setattr(matmul, "LARGE", 1)
    model = published(family)
    lora.set_dropout(model, 0.25)
    plain, plain_bytes = saved_bytes(lambda: completion_logprobs(model, PROMPTS, REPLIES))
    monkeypatch.setattr(lean, "NARROWEST", 1)
    assert model.is_lean()
    ours, our_bytes = saved_bytes(lambda: completion_logprobs(model, PROMPTS, REPLIES))
    torch.testing.assert_close(ours, plain)
    weights = torch.randn(plain.shape)
    assert_same_gradient(
        grads(model, (ours * weights).sum()), grads(model, (plain * weights).sum())
    )
    assert our_bytes < plain_bytes


def test_a_lean_block_reads_long_prompts(monkeypatch):
    model, prompts = published(), [tokens(600), [1, 2]]
    plain = completion_logprobs(model, prompts, REPLIES[:2])
    monkeypatch.setattr(lean, "NARROWEST", 1)
    ours = completion_logprobs(model, prompts, REPLIES[:2])
    assert_same_gradient(grads(model, ours.sum()), grads(model, plain.sum()))


def test_a_block_is_lean_only_if_just_its_seven_adapters_train(monkeypatch):
    monkeypatch.setattr(lean, "NARROWEST", 1)
    model = published()
    model.model.layers[0].input_layernorm.requires_grad_(True)
    for other in (model, tiny(), published(targets=["q_proj"]), lora.frozen_copy(published())):
        assert not other.is_lean()


def test_a_new_adapter_scores_exactly_as_its_reference(monkeypatch):
    monkeypatch.setattr(lean, "NARROWEST", 1)
    monkeypatch.setattr(prefix, "CHUNK", 1)
    model, rows = tiny(), (PROMPTS[:2], [tokens(150), tokens(90, seed=1)])
    lora.add_lora(model, 4, 8)
    reference = lora.frozen_copy(model)
    assert torch.equal(completion_logprobs(model, *rows), completion_logprobs(reference, *rows))


@pytest.mark.parametrize("spread", [1, 100])  # exp(100) would overflow
@pytest.mark.parametrize("onednn", [False, matmul.HAS_ONEDNN])
def test_slabs_of_the_vocabulary_give_the_whole_softmax(spread, onednn, monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", onednn)
    monkeypatch.setattr(matmul, "LARGE", 1)
    monkeypatch.setattr(chunks, "WORDS_IN_SLAB", 8)
    weight, hidden = torch.randn(6, 27).T, (spread * torch.randn(27, 6)).requires_grad_()
    targets, dlogp = torch.randperm(27), torch.randn(27)
    plain = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    ours = chunks.by_slabs(weight, hidden, targets)
    close = {"atol": 1e-5 * spread, "rtol": 0}  # rounding grows with the logits
    torch.testing.assert_close(ours, plain, **close)
    gradients = (torch.autograd.grad(y, hidden, dlogp) for y in (ours, plain))
    torch.testing.assert_close(*gradients, **close)
    assert torch.equal(chunks.by_slabs(weight, hidden.detach(), targets), ours)


def test_a_frozen_head_is_cut_into_slabs_at_any_temperature(monkeypatch):
    model = published()
    plain = completion_logprobs(model, PROMPTS, REPLIES, 0.7)
    monkeypatch.setattr(prefix, "CHUNK", 1)
    monkeypatch.setattr(prefix, "FEWEST_IN_CHUNK", 1)
    monkeypatch.delattr(chunks, "logprobs")
    ours = completion_logprobs(model, PROMPTS, REPLIES, 0.7)
    torch.testing.assert_close(ours, plain)
    assert_same_gradient(grads(model, ours.sum()), grads(model, plain.sum()))


@pytest.mark.parametrize("stair", [1, 2, 3])
def test_attention_in_stairs_equals_attention_in_one_piece(stair, monkeypatch):
    model = randomise(tiny(), std=0.3)
    rows = ([tokens(8), [3, 4], tokens(8)], [tokens(11, seed=1), tokens(4), [9]])
    plain = completion_logprobs(model, *rows)
    monkeypatch.setattr(packing, "STAIR", stair)
    ours = completion_logprobs(model, *rows)
    torch.testing.assert_close(ours, plain)
    assert_same_gradient(grads(model, ours.sum()), grads(model, plain.sum()))
