"""The branches that only a GPU takes, run on the stand-ins of cuda_stand_ins.py.

Each check is also run on planted mistakes, to show that it would notice them.
"""

import contextlib
import copy
import functools
import os
import types
import warnings
from unittest import mock

import pytest
import torch
from cuda_stand_ins import as_on_a_gpu, forbidding_syncs, traced
from families import FAMILIES, build
from helpers import (
    ROOT,
    arguments,
    assert_same_gradient,
    command,
    finish,
    gradients,
    lines,
    randomise,
    run,
)
from pretend import pretend
from test_hub import load
from test_models import PROMPTS, REPLIES, TOKENIZER, grads, tiny, tokens
from torch.torch_version import TorchVersion

from plainloop import common
from plainloop.models import attention, decoder, fast_path, kv_cache, lora, rows, sampler
from plainloop.models.decoder import Decoder
from plainloop.models.transformers_lm import has_experts_that_ask


@contextlib.contextmanager
def planted(name, right, wrong):
    """models/NAME.py with a mistake in it. Those who use it get the changed module."""
    source = (ROOT / f"models/{name}.py").read_text()
    assert source.count(right) == 1, "the code has changed, so plant the mistake anew"
    module = types.ModuleType(f"plainloop.models.{name}")
    module.__package__ = "plainloop.models"
    exec(source.replace(right, wrong), vars(module))
    users = {
        "attention": [(rows, "flash"), (kv_cache, "flash")],
        "rows": [(decoder, "PackedBatch")],
        "kv_cache": [(decoder, "KVCache")],
        "sampler": [(sampler, "generate")],
    }
    with contextlib.ExitStack() as stack:
        for user, attribute in users[name]:
            stack.enter_context(mock.patch.object(user, attribute, getattr(module, attribute)))
        module.TOKENS_PER_LOOK = 3
        yield [rows, kv_cache] + [module] * (name in ("rows", "kv_cache"))


def adapted():
    model = randomise(Decoder(tiny().config | {"num_hidden_layers": 1}), std=0.3)
    lora.add_lora(model, 2, 4)
    return randomise(model, only="lora_B")


# --------------------------------------------------------------------------------------------------
# A pass of the loss


def check_pass(model, mistake=None):
    prompts, replies = PROMPTS + [tokens(30)] * 2, REPLIES + [tokens(4), tokens(50, seed=1)]
    plain = model.logprobs(prompts, replies)
    with mistake or contextlib.nullcontext([rows]) as modules, as_on_a_gpu(modules=modules):
        ours = model.logprobs(prompts, replies)
        gradient = grads(model, ours.sum())
    torch.testing.assert_close(ours, plain)
    assert_same_gradient(gradient, grads(model, plain.sum()))


@pytest.fixture
def windowed(checkpoint, tmp_path):
    """Layers with a window of 4 and one without, and a scale of their own."""
    return randomise(load(build("gemma3", checkpoint, tmp_path), lora_rank=2), only="lora_B")


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.8.0", torch.__version__])
def test_flash_attention_gives_the_values_and_gradients_of_plain_attention(
    version, windowed, monkeypatch
):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    check_pass(adapted())
    check_pass(windowed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("attention", "-1 if most_q == 1 else 0", "-1"),
        ("attention", "variant.window - 1 if", "variant.window if"),
        ("attention", '"scale": variant.scale', '"scale": None'),
        ("rows", "q_starts, k_starts, max(", "q_starts, q_starts, max("),
        ("rows", "self.longest, variant)", "max(self.q_lengths), variant)"),
        ("rows", ".cumsum(dim=1).int()", ".cumsum(dim=1)"),
    ],
)
def test_a_mistake_in_the_flash_branch_is_noticed(name, right, wrong, windowed):
    mistake = planted(name, right, wrong)
    with pytest.raises(AssertionError, match="^(?!the code has changed)"):
        check_pass(windowed, mistake)


@pytest.mark.parametrize(
    ("generation", "dtype", "width", "expected"),
    [(9, "bfloat16", 64, True), (7, "bfloat16", 64, False), (9, "float32", 64, False)]
    + [(9, "bfloat16", 4, False), (9, "bfloat16", 512, False)],
)
def test_flash_is_used_only_where_it_runs(generation, dtype, width, expected, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    q = torch.zeros(1, 1, width, dtype=getattr(torch, dtype))
    assert attention.has_flash(q) == attention.has_flash(q, attention.Variant(window=4)) == expected
    assert not attention.has_flash(q, attention.Variant(cap=50.0))
    assert not attention.has_flash(q, attention.Variant(sinks=torch.zeros(1)))


def test_without_flash_a_gpu_gets_no_grouped_heads():
    model, heads, attend_row = adapted(), set(), rows.attend_row
    plain = model.logprobs(PROMPTS, REPLIES)

    def watched(q, k, v, variant):
        heads.add((q.size(1), k.size(1), v.size(1)))
        return attend_row(q, k, v, variant)

    with as_on_a_gpu(flash=False), mock.patch.object(rows, "attend_row", watched):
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


def draw(model, **options):
    tokenizer = copy.copy(TOKENIZER)
    tokenizer.eos_ids = list(range(0, 259, 7))  # so that rows leave the batch at different times
    rngs = [common.rng(0, "test", i) for i in range(8)]
    return sampler.generate(model, tokenizer, PROMPTS * 2, rngs, 12, **options)


def assert_same_samples(ours, plain):
    assert [c.ids for c in ours] == [c.ids for c in plain]
    for one, other in zip(ours, plain, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def check_sampler(model, caplog, flash=True, record=traced, **options):
    """The graphs must be right by themselves, with no falling back."""
    plain = draw(model, **options)
    with as_on_a_gpu(record, flash) as recorder:
        assert_same_samples(draw(model, **options), plain)
        assert model in fast_path.switches.checked and not caplog.messages
    return recorder.call_count


@pytest.mark.parametrize(("options", "flash"), [("plain", True), ("greedy", True), ("all", False)])
def test_a_replayed_step_draws_the_tokens_of_the_plain_one(options, flash, caplog):
    graphs = check_sampler(adapted(), caplog, flash, **OPTIONS[options])
    assert graphs > 2  # the check's, the first, and one after rows have left


QUANTISED = ["llama", "gemma3_text", "qwen3_5_moe", "gpt2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, "none") for name in [*FAMILIES, "stablelm"]] + [(name, "nf4") for name in QUANTISED],
)
def test_every_family_records_its_step_and_catches_a_wrong_graph(
    name, quantize, checkpoint, tmp_path, caplog
):
    model = load(build(name, checkpoint, tmp_path), lora_rank=2, quantize=quantize)
    randomise(model, only="lora_B")
    caplog.clear()
    assert check_sampler(model, caplog) > 1

    def with_a_stale_cache(step):
        """A graph that holds a copy of the cache's count, and not the count itself."""
        replay, cache = traced(step), step.__self__.cache
        count = cache.lengths if model.is_flat else cache.positions
        stale = count.clone()
        return lambda: (count.copy_(stale), replay())

    plain = draw(model)
    with as_on_a_gpu(with_a_stale_cache) as recorder:
        assert_same_samples(draw(model), plain)
    [line] = caplog.messages
    assert "differs from the eager one" in line and recorder.call_count == 1


@pytest.mark.parametrize(
    ("generation", "dtype", "asks"),
    [(9, torch.bfloat16, False), (8, torch.bfloat16, True), (9, torch.float32, True)],
)
def test_experts_are_recorded_only_where_one_kernel_runs_them_all(generation, dtype, asks):
    experts, dense = torch.nn.Module(), torch.nn.Linear(2, 2)
    experts.num_experts, experts.down_proj = (
        4,
        torch.nn.Parameter(torch.zeros(4, 2, 2, dtype=dtype)),
    )
    with pretend("cuda", capability=(generation, 0)):
        assert has_experts_that_ask(torch.nn.Sequential(dense, experts).to("cuda")) == asks
        assert not has_experts_that_ask(dense)


def test_the_lstm_records_its_step_too(caplog):
    assert check_sampler(randomise(tiny("char_lstm"), std=0.3), caplog) > 1


@pytest.mark.slow
def test_a_model_whose_cache_must_grow_is_not_recorded(checkpoint, tmp_path, caplog):
    model = load(build("bloom", checkpoint, tmp_path), lora_rank=2)
    with as_on_a_gpu() as recorder:
        draw(model)
    assert not recorder.called and not caplog.messages


@pytest.mark.parametrize(
    ("name", "right", "wrong", "said"),
    [
        ("kv_cache", "self.lengths += 1", "self.lengths = self.lengths + 1", "differs"),
        ("sampler", "t.add_(1)", "self.t = t + 1", "differs"),  # another new tensor
        ("kv_cache", " if self.filled.is_cpu else self.room", "", "synchronizing"),
        ("sampler", "self.seeds[live]", "torch.tensor([1] * len(live))", "synchronizing"),
    ],
)
def test_a_step_that_breaks_a_graphs_rules_is_run_eagerly(name, right, wrong, said, caplog):
    model = adapted()
    with planted(name, right, wrong) as modules:
        plain = draw(model)
        with as_on_a_gpu(flash=False, modules=modules):
            assert_same_samples(draw(model), plain)
            assert_same_samples(draw(model), plain)
    [line] = caplog.messages
    assert said in line and "eagerly" in line and "\n" not in line


def test_a_state_that_is_not_written_in_place_is_caught(caplog):
    model = randomise(tiny("char_lstm"), std=0.3)
    plain = draw(model)
    with planted("kv_cache", "state[name].copy_(tensor)", "state[name] = tensor"), as_on_a_gpu():
        assert_same_samples(draw(model), plain)
    assert "differs" in caplog.text


@pytest.mark.parametrize("graphs_that_work", [0, 1, 2])
def test_a_graph_that_cannot_be_recorded_costs_one_line(graphs_that_work, caplog):
    model, attempts = adapted(), iter(range(99))

    def record(step):
        if next(attempts) >= graphs_that_work:
            raise RuntimeError(
                "CUDA error: operation not permitted when stream is capturing\n\n..."
            )
        return traced(step)

    plain = draw(model)
    with as_on_a_gpu(record) as recorder:
        assert_same_samples(draw(model), plain)
        assert_same_samples(draw(model), plain)
    [line] = caplog.messages
    assert line.endswith("when stream is capturing") and recorder.call_count == graphs_that_work + 1


@pytest.mark.parametrize(
    ("name", "right", "wrong", "options"),
    [
        ("kv_cache", "variant, ring.filled)", "variant)", "plain"),  # the empty places are read
        ("sampler", "batch.forced.copy_(torch", "batch.forced = (torch", "all"),
    ],
)
def test_a_mistake_that_the_runs_own_check_cannot_see_is_noticed_here(name, right, wrong, options):
    model = adapted()
    plain = draw(model, **OPTIONS[options])
    with planted(name, right, wrong) as modules, as_on_a_gpu(modules=modules):
        with pytest.raises((AssertionError, RuntimeError)):
            assert_same_samples(draw(model, **OPTIONS[options]), plain)


@pytest.mark.slow
def test_a_decoding_step_takes_flashs_grouped_path_and_keeps_only_the_window(windowed):
    """The kernel reads a key once for all its heads only if neither side has a limit."""
    cache = windowed.new_cache([tokens(30), tokens(9)], 10)
    with torch.no_grad(), as_on_a_gpu():
        cache.prefill()
        fed = torch.tensor([5, 6])
        with forbidding_syncs() as graph:
            cache.feed(fed)
    windows = [args[9] for op, args, _, _ in graph.launched if "varlen_attn" in str(op)]
    assert windows == [[-1, -1]] * 6
    assert [layer.size(3) for layer in cache.layers.values()] == [4] * 5 + [40]


def test_each_graph_takes_over_the_memory_of_the_one_before(monkeypatch):
    cuda = mock.MagicMock(spec=torch.cuda)
    graph_class = torch.cuda.CUDAGraph
    cuda.CUDAGraph.side_effect = lambda: mock.create_autospec(graph_class, instance=True)
    cuda.mem_get_info.side_effect = [(40, 80), (10, 80), (40, 80)]
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(fast_path, "side_stream", mock.Mock())
    step = mock.Mock(side_effect=[None, None, RuntimeError])
    with fast_path.using(compiles=False, records=True):
        replay, first = fast_path.record(step), fast_path.switches.latest_graph
        assert replay == first.replay and not cuda.empty_cache.called
        fast_path.record(step)
        second = fast_path.switches.latest_graph
        assert cuda.empty_cache.call_count == 1  # only when little is free
        with pytest.raises(RuntimeError):
            fast_path.record(step)
    pools = [graph.capture_begin.call_args.args[0] for graph in (first, second)]
    assert pools == [None, first.pool()]
    assert cuda.stream.return_value.__exit__.call_count == 3  # a failure leaves the side stream too


# --------------------------------------------------------------------------------------------------
# torch.compile


@pytest.fixture
def compiler(monkeypatch):
    """compiler(f) makes `f` the function that torch.compile is."""

    def install(function):
        fast_path.through_compiler.cache_clear()
        monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=function))

    yield install
    fast_path.through_compiler.cache_clear()


def first_gradient(monkeypatch, folder, *words):
    words += ("steps=1", "eval_every=0", "lora_rank=2", "max_new_tokens=6")
    return gradients(monkeypatch, "grpo", *arguments("grpo", folder, *words))[0]


@pytest.mark.slow
def test_compiling_changes_no_sample_and_no_gradient(compiler, tmp_path, monkeypatch, capsys):
    """With no graph break. `python -m bench.gpu_check --rehearse` also builds the kernels."""
    compiler(functools.partial(torch.compile, fullgraph=True, backend="aot_eager"))
    found = []
    for wanted in ("auto", "true"):
        found.append(first_gradient(monkeypatch, tmp_path / wanted, f"compile={wanted}"))
        assert torch.compile.called == (wanted == "true")
    assert_same_gradient(*found)
    plain, fused = (lines(tmp_path / name / "samples.jsonl") for name in ("auto", "true"))
    assert [line["completion"] for line in plain] == [line["completion"] for line in fused]
    assert "goes on" not in capsys.readouterr().err


class BackwardFails(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, dy):
        raise torch._dynamo.exc.TorchDynamoException("the backward kernel did not build")


def fails_at_once(function):
    raise RuntimeError("torch.compile is not supported here")


def fails_in_backward(function):
    if function.__name__ != "target_logprobs":
        return function
    return lambda logits, *rest: function(BackwardFails.apply(logits), *rest)


def fails_in_mid_pass(function):
    """The first half of a block keeps other tensors than it does as written. The second fails."""

    def changed(block, x, *rest):
        if torch.is_grad_enabled() and function.__name__ == "after_attention":
            raise RuntimeError("no kernel")
        return function(block, x * torch.ones_like(x).requires_grad_(), *rest)

    return changed if function.__name__.endswith("attention") else function


def draws_wrongly(function):
    def with_other_seeds(logits, forced, seeds, *rest):
        return function(logits, forced, seeds + 1, *rest)

    return with_other_seeds if function.__name__ == "choose" else function


def miscompiles(function):
    if function.__name__ != "after_attention":
        return function
    return lambda block, x, y: function(block, x, -y)


@pytest.mark.parametrize(
    "fault", [fails_at_once, fails_in_backward, fails_in_mid_pass, miscompiles, draws_wrongly]
)
@pytest.mark.usefixtures("few_rows")
def test_a_compiler_that_fails_costs_one_line(fault, compiler, tmp_path, monkeypatch, capsys):
    words = ["activation_checkpointing=true"]
    expected = first_gradient(monkeypatch, tmp_path / "eager", "compile=false", *words)
    compiler(fault)
    found = first_gradient(monkeypatch, tmp_path / "run", "compile=true", *words)
    assert_same_gradient(found, expected, 1e-6)
    assert capsys.readouterr().err.count("the run goes on") == 1


@pytest.mark.slow
def test_with_no_cpp_compiler_compile_true_still_trains(tmp_path):
    hidden = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "kernels")}
    job = command("sft", tmp_path / "run", "compile=true", "steps=1", "eval_every=0")
    shown = finish(job, env=os.environ | hidden).stderr
    [line] = [line for line in shown.splitlines() if "compile" in line]
    assert line.startswith("warning: torch.compile failed") and "C++ compiler" in line
    assert (tmp_path / "run/final/model.safetensors").exists()


def test_a_failed_compiler_leaves_the_graphs(compiler, caplog):
    model = adapted()
    plain = draw(model)
    compiler(fails_at_once)
    with as_on_a_gpu() as recorder:
        fast_path.start_compiling()
        assert_same_samples(draw(model), plain)
    assert len(caplog.messages) == 1 and recorder.call_count > 2


def test_the_compilers_own_warnings_are_not_shown(recwarn):
    with fast_path.using(compiles=True, records=True):
        for module in ("torch._inductor.lowering", "my_reward"):
            warnings.warn_explicit(module, UserWarning, "file.py", 1, module)
    assert [str(warning.message) for warning in recwarn] == ["my_reward"]


@pytest.mark.parametrize(
    ("words", "compiles", "records"),
    [("steps=1", False, True), ("steps=2", True, True), ("steps=2 compile=false", False, False)],
)
@pytest.mark.usefixtures("few_rows")
def test_only_a_long_run_compiles_but_a_short_one_has_graphs(
    words, compiles, records, compiler, tmp_path, monkeypatch
):
    run("grpo", tmp_path / "warm start", "steps=1")
    monkeypatch.setattr("plainloop.plumbing.language.STEPS_WORTH_COMPILING", 2)
    compiler(lambda function: function)
    with as_on_a_gpu() as recorder:
        run("grpo", tmp_path / "run", "eval_every=0", *words.split())
    assert (torch.compile.called, recorder.called) == (compiles, records)
