"""Long rows: attention with no mask, the growing cache, and how rows are cut into passes."""

import weakref

import pytest
import torch
from helpers import assert_same_gradient, randomise
from test_models import PROMPTS, REPLIES, grads, one_by_one, sample, saved_bytes, tiny
from torch.utils._python_dispatch import TorchDispatchMode

from models import cache, long_rows, lora, passes, prefix, transformer
from models.cast import cast_once
from models.prefix import completion_logprobs


def tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


class Watch(TorchDispatchMode):
    """Notes the size of the largest tensor made, and the shape of all that is cast."""

    def __init__(self):
        super().__init__()
        self.largest, self.cast = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor):
                self.largest = max(self.largest, x.untyped_storage().nbytes())
        if op in (torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype):
            if result.dtype != args[0].dtype and isinstance(args[0], torch.nn.Parameter):
                self.cast.append(args[0].shape)
        return result


# Past the kernel's blocks of 512 keys, with a one-token reply and a short row among the long.
LONG_PROMPTS = [tokens(600), [7, 8], tokens(600), tokens(600), tokens(40, seed=1)]
LONG_REPLIES = [tokens(9, seed=2), [1, 2, 3], [5], tokens(70, seed=3), tokens(560, seed=4)]


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_long_rows_give_the_values_and_gradients_of_masked_attention(checkpointing, monkeypatch):
    model = randomise(tiny(), std=0.3)
    model.checkpointing = checkpointing
    weights = torch.randn(5, 560)
    ours = completion_logprobs(model, LONG_PROMPTS, LONG_REPLIES)
    our_gradient = grads(model, (ours * weights).sum())

    monkeypatch.setattr(transformer, "LONG", 10**6)
    alone = list(map(one_by_one, [model] * 5, LONG_PROMPTS, LONG_REPLIES))
    plain = torch.nn.utils.rnn.pad_sequence(alone, batch_first=True)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    assert_same_gradient(our_gradient, grads(model, (plain * weights).sum()))


def test_long_rows_in_bfloat16_stay_near_float32():
    model, results = tiny(), []
    for model.compute_dtype in (torch.float32, torch.bfloat16):
        results.append(grads(model, completion_logprobs(model, LONG_PROMPTS, LONG_REPLIES).sum()))
    assert_same_gradient(results[1], results[0], 0.03)


def test_a_reply_attends_the_same_on_a_gpus_path_and_by_the_formula(monkeypatch):
    shapes = [(7, 6, 8), (7, 2, 8), (7, 2, 8), (11, 2, 8), (11, 2, 8)]
    inputs = q, k, v, prompt_k, prompt_v = [torch.randn(s, requires_grad=True) for s in shapes]
    keys = torch.cat([prompt_k, k]).repeat_interleave(3, dim=1)
    values = torch.cat([prompt_v, v]).repeat_interleave(3, dim=1)
    scores = torch.einsum("the,she->hts", q, keys) / 8**0.5
    future = torch.arange(18) > torch.arange(11, 18)[:, None]
    probs = scores.masked_fill(future, -torch.inf).softmax(dim=-1)
    formula = torch.einsum("hts,she->the", probs, values).flatten(1)

    on_cpu = long_rows.attend_reply(*inputs)
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        elsewhere = long_rows.attend_reply(*inputs)
    dy = torch.randn_like(formula)
    expected = torch.autograd.grad(formula, inputs, dy)
    for y in (on_cpu, elsewhere):
        torch.testing.assert_close(y, formula)
        torch.testing.assert_close(torch.autograd.grad(y, inputs, dy), expected)


def test_the_sampler_reads_long_prompts_as_the_masked_decoder_does(monkeypatch):
    model = randomise(tiny(), std=0.3)
    prompts = [tokens(600), tokens(520, seed=1), tokens(600)]
    drawn = sample(model, prompts, max_new_tokens=5)
    monkeypatch.setattr(transformer, "LONG", 10**6)
    for prompt, completion in zip(prompts, drawn, strict=True):
        expected = one_by_one(model, prompt, completion.ids).tolist()
        assert completion.logprobs == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("long_part", ["prompt", "reply"])
def test_no_tensor_grows_faster_than_the_length(long_part):
    model, largest = tiny(vocab=256), []
    for length in (600, 1800):
        prompt, reply = (length, 20) if long_part == "prompt" else (20, length)
        with Watch() as watch:
            completion_logprobs(model, [tokens(prompt)], [tokens(reply)]).sum().backward()
            prefix.prefill(model, [tokens(prompt)])
        largest.append(watch.largest)
    assert largest[1] <= 3.1 * largest[0]


def test_a_long_prompt_is_kept_once_however_many_replies_and_short_rows_come_with_it():
    model, long = tiny(), tokens(1500)
    _, alone = saved_bytes(lambda: completion_logprobs(model, [long], [[1, 2, 3]]))
    prompts = [long] * 8 + [[i, 1] for i in range(8)]
    replies = [[i, 2, 3] for i in range(16)]
    _, together = saved_bytes(lambda: completion_logprobs(model, prompts, replies))
    assert together < 1.15 * alone


def test_a_mask_is_aligned_for_cuda_and_cudnn_attention_is_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    bias = tiny().layout(torch.ones(2, 13, dtype=torch.bool), 3, False).bias
    assert bias.size(-1) == 13 and all(stride % 8 == 0 for stride in bias.stride()[:-1])
    assert not torch.backends.cuda.cudnn_sdp_enabled()


# --------------------------------------------------------------------------------------------------
# The cache


@torch.no_grad()
def test_the_cache_grows_in_chunks_up_to_its_room(monkeypatch):
    monkeypatch.setattr(cache, "GROWTH", 4)
    model, fed, sizes = tiny(), tokens(12), []
    _, state = prefix.prefill(model, [[1, 2, 3]], room=12)
    for token in fed:
        hidden, state = model(torch.tensor([[token]]), None, state)
        sizes.append(state.layers[-1][1].size(2))
    assert sizes == [7] * 4 + [12] * 5 + [15] * 3
    torch.testing.assert_close(hidden[0, 0], model(torch.tensor([[1, 2, 3, *fed]]))[0][0, -1])


@torch.no_grad()
def test_select_leaves_the_old_cache_whole_and_keep_frees_it():
    model, rows = tiny(), torch.tensor([1, 1])
    _, state = prefix.prefill(model, PROMPTS, room=3)
    old = weakref.ref(state.layers[0][0])
    selected = model.select(state, rows, room=2)
    assert old() is not None
    kept = model.keep(state, rows, room=2)
    assert old() is None
    torch.testing.assert_close(kept.layers, selected.layers, atol=0, rtol=0)


def test_cache_bytes_are_those_of_a_real_cache():
    model = tiny()
    _, state = prefix.prefill(model, [tokens(10)])
    assert sum(k.nbytes + v.nbytes for k, v in state.layers) == 10 * model.cache_bytes_a_token()


@pytest.mark.parametrize("rank", [0, 4])
def test_a_rollout_casts_no_weight_twice_and_samples_the_same(rank):
    model = tiny()
    if rank:
        lora.add_lora(model.bfloat16(), rank, 8)
        lora.set_dropout(randomise(model, only="lora_B"), 0.3)
    model.compute_dtype = torch.bfloat16
    before = list(model.named_parameters())
    ids = torch.tensor([PROMPTS[0]])
    expected = model.head(model(ids)[0])

    with pytest.raises(KeyboardInterrupt), cast_once(model), Watch() as watch:
        assert torch.equal(model.head(model(ids)[0]), expected)
        raise KeyboardInterrupt
    assert watch.cast == []
    with Watch() as watch:
        assert torch.equal(model.head(model(ids)[0]), expected)
    assert len(watch.cast) >= 15
    assert [(n, id(p)) for n, p in model.named_parameters()] == [(n, id(p)) for n, p in before]


# --------------------------------------------------------------------------------------------------
# Passes


def cut(rows, micro_batch, micro_tokens=None):
    """Rows are (prompt, reply, ...). Returns the passes as row numbers."""
    return passes.cut(tiny(), range(len(rows)), rows.__getitem__, micro_batch, micro_tokens)


def test_short_rows_are_cut_by_count_in_their_order():
    rows = [(tokens(n, seed=n), [1] * 5) for n in (90, 3, 400, 7, 20)]
    assert cut(rows, 2) == [[0, 1], [2, 3], [4]]
    assert cut([], 2) == []


def test_a_pass_is_bounded_by_tokens_and_pays_for_a_prompt_once():
    a, b = [1] * 10, [2] * 10
    rows = [(a, [0] * 5)] * 3 + [(b, [0] * 2, [0] * 3), (b, [0] * 40), (b,)]
    assert cut(rows, 8, 25) == [[0, 1, 2], [3], [4], [5]]
    assert cut(rows, 8, 24) == [[0, 1], [2], [3], [4], [5]]
    assert cut(rows, 8, 40) == [[0, 1, 2, 3], [4], [5]]


def test_a_long_row_is_kept_apart_from_short_ones():
    prompts = [[i] * 20 for i in range(8)]
    prompts[2] = prompts[5] = [9] * 1500
    apart = [[0, 1, 3, 4, 6, 7], [2, 5]]
    assert cut([(prompt, [1]) for prompt in prompts], 8) == apart
    assert passes.decoded_together(tiny(), prompts, 16) == apart


def test_the_sampler_batch_is_bounded_by_the_bytes_of_its_cache(monkeypatch):
    model, prompts = tiny(), [[1] * 10] * 5
    assert passes.decoded_together(model, prompts, 90) == [[0, 1, 2, 3, 4]]
    monkeypatch.setattr(passes, "memory_of", lambda _: 3 * 200 * model.cache_bytes_a_token())
    assert passes.decoded_together(model, prompts, 90) == [[0, 1], [2, 3], [4]]
    assert passes.decoded_together(model, prompts, 900) == [[0], [1], [2], [3], [4]]
    assert passes.decoded_together(tiny("char_lstm"), prompts, 90) == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_default_pass_keeps_about_its_budget(checkpointing, monkeypatch):
    monkeypatch.setattr(passes, "CPU_ACTIVATIONS", 8 << 20)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 8}
    model = transformer.Transformer(tiny().config | sizes)
    lora.add_lora(model, 1, 1)
    model.checkpointing = checkpointing
    count = passes.default_micro_tokens(model)
    assert passes.FEWEST_TOKENS < count < passes.MOST_TOKENS
    prompts = [tokens(100, seed) for seed in range(count // 100)]
    _, kept = saved_bytes(lambda: completion_logprobs(model, prompts, [[1, 2]] * len(prompts)))
    assert (8 << 20) / 4 < kept < 1.25 * (8 << 20)


def test_identical_completions_are_scored_once_with_the_same_gradient(monkeypatch):
    model, counted, results = tiny(), [], []
    model.model.layers[0].mlp.register_forward_hook(lambda _, x, __: counted.append(len(x[0])))
    # The last row has the first's reply, but after another prompt.
    prompts, replies = PROMPTS * 3 + [PROMPTS[1]], REPLIES * 3 + [REPLIES[0]]
    weights = torch.randn(13, 5)
    for small in (10**9, 0):
        monkeypatch.setattr(prefix, "SMALL_MODEL", small)
        logp = completion_logprobs(model, prompts, replies)
        results.append((logp, grads(model, (logp * weights).sum())))
    assert counted == [9 + 3 * 7 + 2, 9 + 7 + 2]
    torch.testing.assert_close(results[1][0], results[0][0])
    assert_same_gradient(results[1][1], results[0][1], 1e-5)
