"""Flat rows, their attention, the sampling copy, and the CPU's products."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_gradient, randomise
from test_models import (
    PROMPTS,
    assert_sampler_agrees_with_trainer,
    grads,
    one_by_one,
    sample,
    saved_bytes,
    tiny,
    tokens,
)
from torch.utils._python_dispatch import TorchDispatchMode

from plainloop.models import attention, cpu, lora, memory, rows, sampler
from plainloop.models.decoder import Decoder

FAMILIES = [
    {"model_type": "llama", "tie_word_embeddings": True, "rms_norm_eps": 0.01},
    {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    {"model_type": "qwen2"},
    {"model_type": "qwen3", "head_dim": 8},
]


class Watch(TorchDispatchMode):
    """Notes the size of the largest tensor made, and the shape of each matrix that is cast."""

    def __init__(self):
        super().__init__()
        self.largest, self.cast = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor):
                self.largest = max(self.largest, x.untyped_storage().nbytes())
        if op.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.to):
            is_matrix = isinstance(args[0], torch.nn.Parameter) and args[0].dim() == 2
            self.cast += [args[0].shape] * (is_matrix and result.dtype != args[0].dtype)
        return result


def test_the_list_that_the_docstring_draws():
    a, b, c, d, e, f, g, end = range(1, 9)
    flat = rows.PackedBatch([[a, b, c]] * 3, [[d, e, end], [f, g, end], [end]], "cpu")
    assert flat.ids.tolist() == [a, b, c, d, e, f, g]
    assert flat.positions.tolist() == [0, 1, 2, 3, 4, 3, 4]
    assert flat.ids[flat.keys].tolist() == [a, b, c, d, e, a, b, c, f, g]
    assert flat.starts.tolist() == [[0, 5, 7], [0, 5, 10]]
    assert flat.ids[flat.predictors].tolist() == [c, d, e, c, f, g, c]


# Replies that are shorter than their prompt, longer, too long for a mask, and of one token.
LONG_PROMPTS = [tokens(600), [7, 8], tokens(600), tokens(600), [7, 8], tokens(600)]
LONG_REPLIES = [tokens(n, seed=n) for n in (9, 3, 1, 70, 560, 300)]


@pytest.mark.parametrize("kind", ["llama", "char_lstm"])
def test_long_rows_give_the_values_and_gradients_of_rows_read_alone(kind):
    model, weights = randomise(tiny(kind), std=0.3), torch.randn(6, 560)
    ours = model.logprobs(LONG_PROMPTS, LONG_REPLIES)
    alone = list(map(one_by_one, [model] * 6, LONG_PROMPTS, LONG_REPLIES))
    plain = torch.nn.utils.rnn.pad_sequence(alone, batch_first=True)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    assert_same_gradient(*(grads(model, (logp * weights).sum()) for logp in (ours, plain)))


def test_long_rows_in_bfloat16_stay_near_float32():
    model, results = tiny(), []
    for model.compute_dtype in (torch.float32, torch.bfloat16):
        results.append(grads(model, model.logprobs(LONG_PROMPTS, LONG_REPLIES).sum()))
    assert_same_gradient(results[1], results[0], 0.03)


@pytest.mark.parametrize(("prompt", "reply"), [(30, 1), (1, 30), (30, 30)])
def test_no_tensor_grows_faster_than_the_length(prompt, reply):
    model, largest = tiny(vocab=256), []
    for n in (20, 60):
        with Watch() as watch:
            model.logprobs([tokens(n * prompt)] * 2, [tokens(n * reply)] * 2).sum().backward()
            sample(model, [tokens(n * prompt)], max_new_tokens=2)
        largest.append(watch.largest)
    assert largest[1] <= 3.1 * largest[0]


def test_a_trained_head_is_cast_once_for_all_chunks():
    model = tiny(vocab=2000)
    model.compute_dtype = torch.bfloat16
    with pytest.MonkeyPatch.context() as patch, Watch() as watch:
        patch.setattr(memory, "CPU_MEMORY", 1)
        model.logprobs([[1]], [tokens(700)]).sum().backward()
    assert watch.cast.count((2000, 16)) == 1


@pytest.mark.parametrize("window", [None, 1, 40, 300, 5000])
@pytest.mark.parametrize("extras", [{}, {"scale": 0.3}, {"cap": 2.0}, {"sinks": torch.randn(4)}])
@pytest.mark.parametrize(("T", "S"), [(600, 600), (300, 700), (5, 700), (1100, 1200)])
def test_each_variant_of_attention_is_its_formula(T, S, window, extras):
    q, k, v = (torch.randn(1, n, length, 8) for n, length in ((4, T), (2, S), (2, S)))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    ours = attention.attend_row(q, k, v, attention.Variant(window=window, **extras))

    scores = q @ k.repeat_interleave(2, dim=1).mT * extras.get("scale", 8**-0.5)
    if "cap" in extras:
        scores = 2 * (scores / 2).tanh()
    age = torch.arange(S - T, S)[:, None] - torch.arange(S)
    weights = scores.exp() * ((age >= 0) & (age < (window or S)))
    sinks = extras["sinks"].exp().view(4, 1, 1) if "sinks" in extras else 0
    expected = weights / (weights.sum(-1, keepdim=True) + sinks) @ v.repeat_interleave(2, dim=1)
    torch.testing.assert_close(ours, expected)
    dy = torch.randn_like(ours)
    gradients = (torch.autograd.grad(y, inputs, dy) for y in (ours, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", [{"window": 64}, {"cap": 2.0}, {"sinks": torch.zeros(2)}])
def test_no_variant_keeps_more_for_a_token_of_a_longer_row(variant):
    def kept(S):
        q, k, v = (torch.randn(1, 2, S, 8, requires_grad=True) for _ in range(3))
        return saved_bytes(lambda: attention.attend_row(q, k, v, attention.Variant(**variant)))[1]

    assert kept(4096) < 4.3 * kept(1024)


# --------------------------------------------------------------------------------------------------
# The sampling copy, and the CPU's products


@pytest.fixture
def published(monkeypatch):
    """Weights that were saved in bfloat16, under an adapter that has learned something."""
    monkeypatch.setattr(cpu, "SMALLEST", 1)

    def make(family=FAMILIES[0], targets=()):
        model = randomise(Decoder(tiny().config | family), std=0.3).bfloat16().float()
        lora.add_lora(model, 4, 12, targets)
        cpu.speed_up(model)
        return randomise(model, only="lora_B")

    return make


@pytest.mark.parametrize("halving", {False, cpu.HAS_FBGEMM})
@pytest.mark.parametrize("targets", [(), ["v_proj", "gate_proj"]])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_copy_samples_what_the_model_does(family, targets, halving, published, monkeypatch):
    monkeypatch.setattr(cpu, "HAS_FBGEMM", halving)
    model = published(family, targets)
    lora.set_dropout(model, 0.25)
    before = copy.deepcopy(model.state_dict())
    drawn = sample(model, PROMPTS, max_new_tokens=6)
    assert (cpu.halves.get(model.lm_head.weight) is not None) == halving
    assert_sampler_agrees_with_trainer(model, PROMPTS, drawn, 1.0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    monkeypatch.setattr(memory, "CPU_MEMORY", 1)  # no room for a copy
    assert sampler.sampling_copy(model) is model
    assert [c.ids for c in sample(model, PROMPTS, max_new_tokens=6)] == [c.ids for c in drawn]


@pytest.mark.parametrize("rank", [0, 4])
def test_decoding_casts_no_weight_for_each_token(rank):
    model, counts = tiny(), []
    if rank:
        lora.add_lora(model.bfloat16(), rank, 8)
    model.compute_dtype = torch.bfloat16
    sampler.measure(model)
    for length in (2, 6):
        with Watch() as watch:
            sample(model, PROMPTS, max_new_tokens=length)
        counts.append(len(watch.cast))
    assert counts[0] == counts[1] and (counts[0] > 0 or rank)


@pytest.mark.skipif(not cpu.HAS_FBGEMM, reason="needs FBGEMM on x86")
@pytest.mark.parametrize(("value", "halved"), [(1 + 2**-12, False), (2**17, False), (2**-30, True)])
def test_only_weights_that_float16_holds_are_halved_and_go_with_their_model(
    value, halved, published
):
    gc.collect()
    held, model = len(cpu.halves), published()
    layer = model.model.layers[1].self_attn
    layer.k_proj.weight[2, 3] = value
    sampler.sampling_copy(model)
    assert (cpu.halves[layer.q_proj.weight] is not None) == halved
    del model, layer
    gc.collect()
    assert len(cpu.halves) == held


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="needs oneDNN")
def test_onednns_product_equals_pytorchs(monkeypatch):
    monkeypatch.setattr(cpu, "USE_ONEDNN", True)
    ours, x = cpu.CpuLinear(256, 300), torch.randn(2, 5, 256, requires_grad=True)
    results = [ours(x), F.linear(x, ours.weight, ours.bias)]
    torch.testing.assert_close(*results)
    gradients = (torch.autograd.grad(y.square().sum(), [x, *ours.parameters()]) for y in results)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
