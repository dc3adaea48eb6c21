"""The branches that only a GPU takes, run on a CPU. They show the logic, and nothing of CUDA.

The flash operator gets a plain implementation, written from its documentation. A CUDA graph becomes
a trace, which likewise replays operators on the same tensors and forgets all Python. Each check is
also run on planted mistakes, to show that it would notice them.
"""

import contextlib
import copy
import functools
import types
from unittest import mock

import pytest
import torch
from helpers import ROOT, arguments, assert_same_gradient, gradients, lines, randomise
from test_models import PROMPTS, REPLIES, TOKENIZER, grads, tiny, tokens
from torch.fx.experimental.proxy_tensor import make_fx
from torch.torch_version import TorchVersion

from plainloop import common
from plainloop.models import decoder, lora, rows, sampler
from plainloop.models.decoder import Decoder

# --------------------------------------------------------------------------------------------------
# Stand-ins


def each_row(q, k, v, q_starts, k_starts, most_q, most_k, causal, k_lengths=None):
    """For each row: where its queries and keys are, and its probabilities (H, T, S)."""
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in (q_starts, k_starts))
    assert k_lengths is None or k_lengths.dtype == torch.int32
    assert all(x.dim() == 3 and x.stride(-1) == 1 and x.dtype == q.dtype for x in (q, k, v))
    k_ends = k_starts[1:] if k_lengths is None else k_starts[:-1] + k_lengths
    for a, b, c, d in zip(q_starts[:-1], q_starts[1:], k_starts[:-1], k_ends, strict=True):
        T, S = int(b - a), int(d - c)
        assert T <= most_q and S <= most_k
        scores = torch.einsum("the,she->hts", q[a:b], repeated(k[c:d], q)) / q.size(2) ** 0.5
        if causal:  # the last query lines up with the last key
            future = torch.arange(S) > torch.arange(S - T, S)[:, None]
            scores = scores.masked_fill(future, -torch.inf)
        yield slice(a, b), slice(c, d), scores.softmax(dim=-1)


def repeated(x, q):
    return x.repeat_interleave(q.size(1) // x.size(1), dim=1)


def flash_forward(q, k, v, q_at, k_at, most_q, most_k, dropout, causal, debug, **options):
    assert dropout == 0 and options.get("scale") is None
    y = torch.full_like(q, torch.nan)
    sizes = (q_at, k_at, most_q, most_k, causal, options.get("seqused_k"))
    for queries, keys, p in each_row(q, k, v, *sizes):
        y[queries] = torch.einsum("hts,she->the", p, repeated(v[keys], q))
    return y, torch.zeros(q.size(1), len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def flash_backward(
    dy, q, k, v, y, _, q_at, k_at, most_q, most_k, dropout, causal, *rest, **options
):
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    by_key_head = (k.size(1), -1)
    for queries, keys, p in each_row(q, k, v, q_at, k_at, most_q, most_k, causal):
        dp = torch.einsum("the,she->hts", dy[queries], repeated(v[keys], q))
        ds = p * (dp - (p * dp).sum(dim=-1, keepdim=True)) / q.size(2) ** 0.5
        dq[queries] = torch.einsum("hts,she->the", ds, repeated(k[keys], q))
        dk[keys] = torch.einsum("hts,the->she", ds, q[queries]).unflatten(1, by_key_head).sum(2)
        dv[keys] = torch.einsum("hts,the->she", p, dy[queries]).unflatten(1, by_key_head).sum(2)
    return dq, dk, dv


@pytest.fixture(scope="module", autouse=True)
def flash_on_a_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", flash_forward, "CPU")
        library.impl("_flash_attention_backward", flash_backward, "CPU")
        yield


def traced(step):
    """As `sampler.record`. Tracing runs the step, so it waits for the first replay."""
    traces = []

    def replay():
        if traces:
            return traces[0]()
        traces.append(make_fx(step)())  # this raises if the step asks for a tensor's value
        assert "lift_fresh" not in traces[0].code, "a graph cannot copy from the host"

    return replay


def compiled_whole(step):
    return torch.compile(step, fullgraph=True, backend="aot_eager")


@contextlib.contextmanager
def as_on_a_gpu(module, record=traced, flash=True):
    with (
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda _: True), create=True),
        mock.patch.object(torch.Tensor, "is_cpu", property(lambda _: False), create=True),
        mock.patch.object(rows, "has_flash", lambda q: flash),
        mock.patch.multiple(module, has_flash=lambda q: flash, record=record, TOKENS_PER_LOOK=3),
        mock.patch.object(module, "compiled", lambda function, _: function),
        mock.patch.object(decoder, "compiled", lambda function, _: function),
    ):
        yield


def mutant(name, right, wrong):
    source = (ROOT / f"models/{name}.py").read_text()
    assert source.count(right) == 1, "the code has changed, so plant the mistake anew"
    module = types.ModuleType(f"plainloop.models.{name}")
    module.__package__ = "plainloop.models"
    exec(source.replace(right, wrong), vars(module))
    return module


def adapted():
    model = randomise(Decoder(tiny().config | {"num_hidden_layers": 1}), std=0.3)
    lora.add_lora(model, 2, 4)
    return randomise(model, only="lora_B")


# --------------------------------------------------------------------------------------------------
# A pass of the loss


def check_pass(module):
    model = adapted()
    prompts, replies = PROMPTS + [tokens(30)] * 2, REPLIES + [tokens(4), tokens(50, seed=1)]
    plain = model.logprobs(prompts, replies)
    with (
        mock.patch.object(module, "has_flash", lambda q: True),
        mock.patch.object(decoder, "Rows", module.Rows),
    ):
        ours = model.logprobs(prompts, replies)
    torch.testing.assert_close(ours, plain)
    assert_same_gradient(grads(model, ours.sum()), grads(model, plain.sum()))


@pytest.mark.parametrize("version", ["2.8.0", torch.__version__])
def test_flash_attention_gives_the_values_and_gradients_of_plain_attention(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    check_pass(rows)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("causal = (-1, 0)", "causal = (-1, -1)"),
        ("*self.starts,", "self.starts[0], self.starts[0],"),
        ("max(self.k_lengths))", "max(self.q_lengths))"),
        (".cumsum(dim=1).int()", ".cumsum(dim=1)"),
    ],
)
def test_a_mistake_in_the_flash_branch_is_noticed(right, wrong):
    module = mutant("rows", right, wrong)
    with pytest.raises(AssertionError):
        check_pass(module)


@pytest.mark.parametrize(
    ("generation", "dtype", "width", "expected"),
    [(9, "bfloat16", 64, True), (7, "bfloat16", 64, False), (9, "float32", 64, False)]
    + [(9, "bfloat16", 4, False), (9, "bfloat16", 512, False)],
)
def test_flash_is_used_only_where_it_runs(generation, dtype, width, expected, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert rows.has_flash(torch.zeros(1, 1, width, dtype=getattr(torch, dtype))) == expected


def test_without_flash_a_gpu_gets_no_grouped_heads():
    model, heads, attend_row = adapted(), set(), rows.attend_row
    plain = model.logprobs(PROMPTS, REPLIES)

    def watched(q, k, v):
        heads.add((q.size(1), k.size(1), v.size(1)))
        return attend_row(q, k, v)

    with as_on_a_gpu(sampler, flash=False), mock.patch.object(rows, "attend_row", watched):
        torch.testing.assert_close(model.logprobs(PROMPTS, REPLIES), plain)
    assert heads == {(4, 4, 4)}


# --------------------------------------------------------------------------------------------------
# The sampler


class Dictation:
    """Tools that answer every even token with the next one."""

    sampled, calls = [True] * 99, []

    def __call__(self):
        return self

    def next(self, token):
        return token + 1 if token % 2 == 0 else sampler.FREE


OPTIONS = {
    "plain": {},
    "greedy": {"temperature": 0},
    "all": {"temperature": 0.7, "top_p": 0.9, "noise": 0.5, "tools": Dictation()},
}


def draw(module, compiles, **options):
    model, tokenizer = adapted(), copy.copy(TOKENIZER)
    model.compiles = compiles
    tokenizer.eos_ids = list(range(0, 259, 7))  # so that rows leave the batch at different times
    rngs = [common.rng(0, "test", i) for i in range(8)]
    return module.generate(model, tokenizer, PROMPTS * 2, rngs, 12, **options)


def check_sampler(module, flash=True, record=traced, **options):
    plain, recorded = draw(sampler, False, **options), []
    with as_on_a_gpu(module, lambda step: recorded.append(step) or record(step), flash):
        ours = draw(module, True, **options)
    assert [c.ids for c in ours] == [c.ids for c in plain]
    for one, other in zip(ours, plain, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    assert len(recorded) > 1 or options  # when rows are dropped, the old graph's cache is freed


@pytest.mark.parametrize(("options", "flash"), [("plain", True), ("greedy", True), ("all", False)])
def test_a_replayed_step_draws_the_tokens_of_the_plain_one(options, flash):
    check_sampler(sampler, flash, **OPTIONS[options])


@pytest.mark.parametrize(
    ("right", "wrong", "options"),
    [
        ("self.lengths += 1", "self.lengths = self.lengths + 1", "plain"),  # a new tensor
        ("ids[live, t - 1]", "ids[live, written - 1]", "plain"),  # a counter in Python
        (" if tokens.is_cpu else self.room", "", "plain"),  # a question to the device
        ("                replay = None\n", "", "plain"),  # the graph of a larger batch
        ("1, self.room, self.lengths)", "1, self.room)", "plain"),  # the empty places are read
        ("forced.copy_(torch", "forced = (torch", "all"),
    ],
)
def test_a_mistake_that_breaks_a_graph_is_noticed(right, wrong, options):
    module = mutant("sampler", right, wrong)
    with pytest.raises((AssertionError, RuntimeError)):
        check_sampler(module, **OPTIONS[options])


@pytest.mark.slow
def test_the_recorded_step_compiles_whole():
    first_only = mock.Mock(side_effect=[compiled_whole] + [lambda step: step] * 9)
    check_sampler(sampler, record=lambda step: first_only()(step))
    module = mutant("sampler", "        t.add_(1)", "        t.add_(1 if logits.any() else 2)")
    with pytest.raises(torch._dynamo.exc.Unsupported):
        check_sampler(module, record=compiled_whole)


def test_each_graph_takes_over_the_memory_of_the_one_before(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock)
    monkeypatch.setattr(torch.cuda, "graph", mock.create_autospec(torch.cuda.graph))
    monkeypatch.setattr(sampler, "latest_graph", [])
    step = mock.Mock()
    replays = [sampler.record(step), sampler.record(step)]
    (first, no_pool), (second, pool) = [call.args for call in torch.cuda.graph.call_args_list]
    assert (no_pool, pool) == (None, first.pool()) and step.call_count == 2
    assert replays == [first.replay, second.replay]


@pytest.mark.slow
def test_compiling_changes_no_sample_and_no_gradient(tmp_path, monkeypatch):
    """With no graph break. `python -m bench.gpu_check --rehearse` also builds the kernels."""
    whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=whole))
    found = []
    for wanted in ("auto", "true"):
        rows.compiled.cache_clear()
        words = [f"compile={wanted}", "steps=1", "eval_every=0", "lora_rank=2", "max_new_tokens=3"]
        found += gradients(monkeypatch, "grpo", *arguments("grpo", tmp_path / wanted, *words))
        assert torch.compile.called == (wanted == "true")
    rows.compiled.cache_clear()
    assert_same_gradient(*found)
    plain, fused = (lines(tmp_path / name / "samples.jsonl") for name in ("auto", "true"))
    assert [line["completion"] for line in plain] == [line["completion"] for line in fused]
