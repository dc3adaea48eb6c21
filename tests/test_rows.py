"""Flat rows, their attention and their sizes, the sampling copy, and the CPU's products."""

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

from plainloop.models import cpu, lora, rows, sampler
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
        if op is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter):
            self.cast += [args[0].shape] * (args[0].dim() == 2)
        return result


def test_the_list_that_the_docstring_draws():
    a, b, c, d, e, f, g, end = range(1, 9)
    flat = rows.Rows([[a, b, c]] * 3, [[d, e, end], [f, g, end], [end]], "cpu")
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
        patch.setattr(rows, "CPU_MEMORY", 1)
        model.logprobs([[1]], [tokens(700)]).sum().backward()
    assert watch.cast.count((2000, 16)) == 1


# --------------------------------------------------------------------------------------------------
# Sizes


def cut(table, *limits, kind="llama"):
    return rows.micro_batches(tiny(kind), dict(enumerate(table)), *limits)


def test_a_pass_is_bounded_by_rows_and_tokens_and_pays_for_a_prompt_once():
    a, b = [1] * 10, [2] * 10
    table = [(a, [0] * 5)] * 3 + [(b, [0] * 2, [0] * 3), (b, [0] * 40), (b,)]
    assert cut(table, 2) == [[0, 1], [2, 3], [4, 5]] and cut([], 2) == []
    assert cut(table, 8, 25) == [[0, 1, 2], [3], [4], [5]]
    assert cut(table, 8, 24) == [[0, 1], [2], [3], [4], [5]]
    assert cut(table, 8, 40) == [[0, 1, 2, 3], [4], [5]]
    assert cut(table, 8, 40, kind="char_lstm") == [[0, 1], [2, 3], [4], [5]]  # it shares nothing
    assert cut([([1] * 160, [0])] * 4, 8, 183) == [[0, 1, 2], [3]]  # 161, and 11 for each copy


def test_a_long_row_is_kept_apart_and_a_cache_within_its_memory(monkeypatch):
    assert rows.rectangles([20, 20, 1500, 20, 1500], 10**6) == [[0, 1, 3], [2, 4]]
    sizes, cache = [], sampler.KVCache
    monkeypatch.setattr(sampler, "KVCache", lambda *a: sizes.append(cache(*a)) or sizes[-1])
    whole = sample(tiny(), PROMPTS * 2, max_new_tokens=9)
    held = sum(layer.nbytes for layer in sizes.pop().layers.values())
    monkeypatch.setattr(rows, "CPU_MEMORY", held)  # of which the cache may have a third
    assert [c.ids for c in sample(tiny(), PROMPTS * 2, max_new_tokens=9)] == [c.ids for c in whole]
    assert len(sizes) > 2
    assert max(sum(x.nbytes for x in cache.layers.values()) for cache in sizes) <= held / 3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_default_pass_keeps_about_its_budget(checkpointing, monkeypatch):
    monkeypatch.setattr(rows, "CPU_MEMORY", 24 << 20)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 8}
    model = Decoder(tiny().config | sizes)
    lora.add_lora(model, 1, 1)
    model.checkpointing = checkpointing
    count = rows.tokens_in_a_pass(model)
    assert rows.FEWEST_TOKENS < count < rows.MOST_TOKENS
    prompts = [tokens(100, seed) for seed in range(count // 100)]
    _, kept = saved_bytes(lambda: model.logprobs(prompts, [[1, 2]] * len(prompts)))
    assert (8 << 20) / 4 < kept < 1.25 * (8 << 20)


@pytest.mark.parametrize(("gib", "fewest", "most"), [(77, 8000, 16384), (9, 1000, 2000)])
def test_a_pass_grows_with_the_gpu(gib, fewest, most, monkeypatch):
    from bench.random_models import QWEN_1_5B

    with torch.device("meta"):
        model = Decoder({"model_type": "qwen2"} | QWEN_1_5B)
    model.compute_dtype = torch.bfloat16
    monkeypatch.setattr(rows, "spare_memory", lambda _: gib << 30)
    assert fewest < rows.tokens_in_a_pass(model) <= most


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

    monkeypatch.setattr(rows, "CPU_MEMORY", 1)  # no room for a copy
    assert sampler.sampling_copy(model) is model
    assert [c.ids for c in sample(model, PROMPTS, max_new_tokens=6)] == [c.ids for c in drawn]


@pytest.mark.parametrize("rank", [0, 4])
def test_decoding_casts_no_weight_for_each_token(rank):
    model, counts = tiny(), []
    if rank:
        lora.add_lora(model.bfloat16(), rank, 8)
    model.compute_dtype = torch.bfloat16
    for length in (2, 6):
        with Watch() as watch:
            sample(model, PROMPTS, max_new_tokens=length)
        counts.append(len(watch.cast))
    assert counts[0] == counts[1]


@pytest.mark.skipif(not cpu.HAS_FBGEMM, reason="needs FBGEMM on x86")
@pytest.mark.parametrize(("value", "halved"), [(1 + 2**-12, False), (2**17, False), (2**-30, True)])
def test_only_weights_that_float16_holds_are_halved_and_go_with_their_model(
    value, halved, published
):
    gc.collect()
    held, model = len(cpu.halves), published()
    attention = model.model.layers[1].self_attn
    attention.k_proj.weight[2, 3] = value
    sampler.sampling_copy(model)
    assert (cpu.halves[attention.q_proj.weight] is not None) == halved
    del model, attention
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
