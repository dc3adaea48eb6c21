"""Sizes are measured, and running out of memory loses neither the run nor the step's gradient."""

import itertools
import random
import sys
import weakref
from unittest import mock

import pytest
import torch
from families import FAMILIES, build
from helpers import (
    ROOT,
    arguments,
    assert_same_gradient,
    gradients,
    lines,
    randomise,
    write_rows,
)
from test_cuda_path import assert_same_samples, draw
from test_endings import saved_steps
from test_hub import load
from test_models import PROMPTS, sample, saved_bytes, tiny, tokens

import grpo
from plainloop.models import checkpoints, decoder, kv_cache, lora, memory, rows, sampler, sizes
from plainloop.models.decoder import Decoder
from plainloop.models.tiny import LSTM
from plainloop.models.transformers_lm import TransformersLM
from plainloop.plumbing.launch import launch

# --------------------------------------------------------------------------------------------------
# Sizes


def cut(table, *limits, is_flat=True):
    model = tiny()
    model.is_flat = is_flat
    return list(sizes.micro_batches(model, dict(enumerate(table)), *limits))


def test_a_pass_is_bounded_by_rows_and_tokens_and_pays_for_a_prompt_once():
    a, b = [1] * 10, [2] * 10
    table = [(a, [0] * 5)] * 3 + [(b, [0] * 2, [0] * 3), (b, [0] * 40), (b,)]
    assert cut(table, 2) == [[0, 1], [2, 3], [4, 5]] and cut([], 2) == []
    assert cut(table, 8, 25) == [[0, 1, 2], [3], [4], [5]]
    assert cut(table, 8, 24) == [[0, 1], [2], [3], [4], [5]]
    assert cut(table, 8, 40) == [[0, 1, 2, 3], [4], [5]]
    assert cut(table, 8, 40, is_flat=False) == [[0, 1], [2, 3], [4], [5]]  # it shares nothing
    assert cut([([1] * 160, [0])] * 4, 8, 183) == [[0, 1], [2, 3]]
    assert cut([([1] * 160, [0])] * 3, 8, 183) == [[0, 1, 2]]  # 161, and 11 for each copy
    assert cut([([1] * 160, [0])] * 3, 8, 182) == [[0, 1], [2]]


def test_two_groups_that_need_two_passes_get_one_each():
    table = [([1] * 10, [0] * 20)] * 4 + [([2] * 10, [0] * 20)] * 4  # 90 tokens a group
    assert cut(table, 8, 179) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert cut(table, 8, 180) == [[0, 1, 2, 3, 4, 5, 6, 7]]


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cut_has_fewer_passes_or_as_many_with_a_smaller_largest(seed):
    dice = random.Random(seed)
    prompts = sorted([dice.randint(1, 3)] * 8 for _ in range(8))
    table = [(prompt, [0] * dice.randint(1, 12)) for prompt in prompts]
    most_rows, most_tokens = dice.randint(2, 8), dice.randint(20, 70)

    def size(rows):
        return 8 * len({prompts[i][0] for i in rows}) + sum(len(table[i][1]) for i in rows)

    def fits(passes):
        return all(len(rows) <= most_rows and size(rows) <= most_tokens for rows in passes)

    def cost(passes):
        return len(passes), max(map(size, passes))

    every_cut = [
        [range(*ends) for ends in itertools.pairwise([0, *places, 8])]
        for count in range(8)
        for places in itertools.combinations(range(1, 8), count)
    ]
    ours = cut(table, most_rows, most_tokens)
    assert list(itertools.chain(*ours)) == list(range(8)) and fits(ours)
    assert cost(ours) == min(map(cost, filter(fits, every_cut)))


def test_a_long_row_is_kept_apart():
    assert rows.rectangles([20, 20, 1500, 20, 1500]) == [[0, 1, 3], [2, 4]]


def held_by(cache):
    states = [tensor for state in cache.states.values() for tensor in state.values()]
    return sum(tensor.nbytes for tensor in [*cache.layers.values(), *states])


@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3_5", "granitemoehybrid"])
@pytest.mark.slow
def test_the_cache_is_counted_to_the_byte_and_stays_in_its_budget(
    name, checkpoint, tmp_path, monkeypatch
):
    model, caches = load(build(name, checkpoint, tmp_path)), []
    sampler.measure(model)
    new = lambda *args: caches.append(kv_cache.KVCache(*args)) or caches[-1]  # noqa: E731
    monkeypatch.setattr(decoder, "KVCache", new)
    no_end = mock.Mock(eos_ids=[-5])
    whole = sample(model, PROMPTS * 2, no_end, max_new_tokens=9)
    logits = 8 * 16 * model.vocab_size
    assert sizes.cache_bytes(model, 8, 5 + 9) == held_by(caches[-1]) + logits

    budget = held_by(caches[-1]) // 2
    caches.clear()
    monkeypatch.setattr(memory, "CPU_MEMORY", 3 * budget)
    assert_same_samples(sample(model, PROMPTS * 2, no_end, max_new_tokens=9), whole)
    assert 0 < max(map(held_by, caches)) <= budget


def kept_by_the_largest_pass(model, table):
    """Beside the weights. A pass of one short row keeps those too."""
    batches = list(sizes.micro_batches(model, dict(enumerate(table))))
    assert len(batches) > 1
    prompts, replies = zip(*[table[i] for i in max(batches, key=len)], strict=True)
    weights = sum(weight.nbytes for weight in model.parameters() if weight.dim() > 1)
    return saved_bytes(lambda: model.read(prompts, replies))[1] - weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "qwen3_moe", "gpt_oss", "gemma4", "lfm2"])
def test_the_default_pass_keeps_about_its_budget(name, checkpoint, tmp_path, monkeypatch):
    model = load(build(name, checkpoint, tmp_path), lora_rank=2)
    budget = 2500 * sizes.cost_of(model).token
    monkeypatch.setattr(memory, "CPU_MEMORY", int(budget / sizes.PASS_SHARE))
    long = [(tokens(150, seed), tokens(250)) for seed in range(12)]
    assert 0.6 * budget < kept_by_the_largest_pass(model, long) < 1.1 * budget
    short = [(tokens(6, seed), tokens(3)) for seed in range(3000)]  # less than a chunk each
    assert 0.5 * budget < kept_by_the_largest_pass(model, short) < 1.2 * budget


def test_with_checkpointing_a_pass_counts_each_blocks_input_and_one_whole_block():
    model = Decoder(tiny().config | {"hidden_size": 32, "num_hidden_layers": 8})
    lora.add_lora(model, 1, 1)
    whole = sizes.cost_of(model).token
    model.checkpointing = True
    inputs = 8 * 32 * 4
    assert inputs < sizes.cost_of(model).token - whole / 8 < 1.5 * inputs


def test_measuring_leaves_no_gradient_and_works_on_a_frozen_model():
    model = tiny()
    trained = sizes.cost_of(model).token
    frozen = lora.frozen_copy(tiny())
    with torch.inference_mode():
        assert trained / 2 < sizes.cost_of(frozen).token < trained
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("gib", "fewest", "most"), [(77, 8000, 16384), (9, 1000, 2000)])
def test_a_pass_grows_with_the_gpu(gib, fewest, most, monkeypatch):
    from bench.random_models import QWEN_1_5B

    with torch.device("meta"):
        model = Decoder({"model_type": "qwen2"} | QWEN_1_5B | {"num_hidden_layers": 2})
    model.compute_dtype = torch.bfloat16
    monkeypatch.setattr(sizes, "spare_memory", lambda _: (gib << 30) * 2 / 28)
    assert fewest < sizes.tokens_in_a_pass(model) <= most


def test_a_gpus_pass_leaves_room_for_the_gradients(monkeypatch):
    model = tiny()
    weights, token = sum(map(torch.numel, model.parameters())), sizes.cost_of(model).token
    monkeypatch.setattr(Decoder, "device", torch.device("cuda"))
    monkeypatch.setattr(sizes, "spare_memory", lambda _: 6 * weights + 1000 * token)
    assert sizes.tokens_in_a_pass(model) == pytest.approx(450, abs=1)


def test_what_other_processes_hold_is_not_spare(monkeypatch):
    """Of 80, another process has 50. We have 10, of which 4 lie idle."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 6)
    assert memory.spare_memory(torch.device("cuda")) == 24


# --------------------------------------------------------------------------------------------------
# Running out


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def limit_passes(monkeypatch, most_rows, in_backward):
    """A pass of more rows runs out: at once, or when the last layers have their gradients."""
    refused = []
    for kind in (Decoder, LSTM, TransformersLM):

        def forward(model, tokens, own=kind.forward):
            is_too_large = type(tokens) is rows.PackedBatch and len(tokens.reply_places) > most_rows
            if not is_too_large:
                return own(model, tokens)
            refused.append(tokens)
            if not (in_backward and torch.is_grad_enabled()):
                run_out()
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            hook = trained[0].register_hook(lambda _: hook.remove() or run_out())
            return own(model, tokens)

        monkeypatch.setattr(kind, "forward", forward)
    return refused


def limit_sampling(monkeypatch, most_rows):
    """A batch of more rows runs out in its third step."""
    step = sampler.Decoding.step

    def limited(batch):
        if len(batch.prompts) > most_rows and batch.t == 3:
            run_out()
        step(batch)

    monkeypatch.setattr(sampler.Decoding, "step", limited)


PAIRS = f"data={ROOT}/docs/examples/capitals.csv"


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("sft", ""),
        ("lm_dpo", PAIRS),
        ("kto", PAIRS),
        ("reward_model", PAIRS),
        ("distill", ""),
        ("grpo", "beta=0.1 minibatches=2 updates_per_rollout=2 explore=true"),
        ("reinforce", "search_chains=0"),
    ],
)
@pytest.mark.usefixtures("few_rows")
def test_every_step_gets_the_gradient_that_it_would_have_had(
    script, words, in_backward, tmp_path, monkeypatch, capsys
):
    words = [*words.split(), "steps=2", "eval_size=4", "lr=1e-4"]
    expected = gradients(monkeypatch, script, *arguments(script, tmp_path / "roomy", *words))
    capsys.readouterr()
    refused = limit_passes(monkeypatch, 2, in_backward)
    limit_sampling(monkeypatch, 3)
    found = gradients(monkeypatch, script, *arguments(script, tmp_path / "tight", *words))

    for ours, theirs in zip(found, expected, strict=True):
        if any(tensor.any() for tensor in theirs.values()):
            assert_same_gradient(ours, theirs, 1e-3)
    tight, roomy = (lines(tmp_path / name / "samples.jsonl") for name in ("tight", "roomy"))
    assert [line.get("completion") for line in tight] == [line.get("completion") for line in roomy]
    # It is said each time, and a size that has failed is not tried again at the next step.
    said = capsys.readouterr().err.count("tokens in a forward pass")
    assert 0 < len(refused) == said < 9


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_survives_running_out(name, checkpoint, tmp_path, monkeypatch):
    model = randomise(load(build(name, checkpoint, tmp_path), lora_rank=2), only="lora_B")
    cfg = grpo.Config(group_size=4)
    records = [{"tokens": 1, "length_capped": False}] * 8

    def a_step():
        drawn = draw(model)
        every = torch.ones(8, dtype=torch.bool)
        completions = dict(enumerate(drawn))
        [batch] = grpo.make_minibatches(
            cfg, model, completions, records, every.float(), every, every
        )
        model.zero_grad()
        grpo.accumulate_gradient(cfg, model, batch, 1.0)
        return drawn, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}

    samples, gradient = a_step()
    refused = limit_passes(monkeypatch, 4, in_backward=True)
    limit_sampling(monkeypatch, 4)
    samples_again, gradient_again = a_step()
    assert refused and model.sizes.most_cache_bytes < float("inf")
    assert_same_samples(samples_again, samples)
    assert_same_gradient(gradient_again, gradient)


def with_one_long_row(tmp_path, name):
    table = [{"prompt": f"{i}+1=", "completion": str(i + 1)} for i in range(7)]
    table.append({"prompt": "1+" * 300, "completion": "300"})
    words = [f"data={write_rows(tmp_path / 'rows.jsonl', table)}", "rows_per_step=8"]
    return arguments("sft", tmp_path / name, *words, "steps=2", "eval_every=0")


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_one_long_row_is_recomputed_and_the_others_are_left_as_they_were(
    is_foreseen, tmp_path, monkeypatch, capsys
):
    expected = gradients(monkeypatch, "sft", *with_one_long_row(tmp_path, "roomy"))
    passes, forward = [], Decoder.forward

    def watched(model, tokens):
        if model.sizes.now.rows:  # not while it is measured
            if tokens.longest > 500 and not model.recomputes:
                run_out()
            passes.append((tokens.longest > 500, model.recomputes, model.sizes.now.rows))
        return forward(model, tokens)

    monkeypatch.setattr(Decoder, "forward", watched)
    monkeypatch.setattr(memory, "CPU_MEMORY", 1 << 20)
    if is_foreseen:
        monkeypatch.setattr(sizes, "usable_memory", lambda _: 1 << 20)
    found = gradients(monkeypatch, "sft", *with_one_long_row(tmp_path, "tight"))
    for pair in zip(found, expected, strict=True):
        assert_same_gradient(*pair)
    assert {one[:2] for one in passes} == {(True, True), (False, False)}
    assert max(rows for _, _, rows in passes[-3:]) > 1
    assert capsys.readouterr().err.count("out of memory") == (not is_foreseen)


def test_a_second_attempt_at_sampling_leaves_the_generators_as_one_would(monkeypatch):
    """An environment's next turn draws from them."""
    model = tiny()
    with mock.patch.object(sampler, "generate", wraps=sampler.generate) as generate:
        roomy = draw(model, noise=0.5)
        limit_sampling(monkeypatch, 2)
        assert_same_samples(draw(model, noise=0.5), roomy)
    first, second = ([rng.random() for rng in call.args[3]] for call in generate.call_args_list)
    assert first == second


def too_large_for_a_cpu(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("owner", "name", "advice", "other_advice"),
    [
        (sampler, "decode", "Lower max_new_tokens", "lora_rank"),
        (grpo, "grpo_loss", "Shorten the rows with max_length", "shard"),
        (grpo, "sync_gradients", "Set lora_rank=16, quantize=nf4 or shard=true", "max_new_tokens"),
    ],
)
@pytest.mark.usefixtures("few_rows")
def test_when_nothing_fits_the_last_step_is_saved_and_the_option_named(
    owner, name, advice, other_advice, tmp_path, monkeypatch
):
    words = arguments("grpo", tmp_path, "save_every=0", "eval_every=0")
    own = getattr(owner, name)

    held = []  # by the attempts that fail

    def from_step_3(*args, **options):
        activations = torch.zeros(1)
        held.append(weakref.ref(activations))
        is_late = len(lines(tmp_path / "metrics.jsonl")) == 2
        return (too_large_for_a_cpu if is_late else own)(*args, **options)

    def save(*args):
        assert not any(reference() is not None for reference in held), "there is no room to save"
        write_checkpoint(*args)

    write_checkpoint = checkpoints.write_or_send
    monkeypatch.setattr(checkpoints, "write_or_send", save)
    monkeypatch.setattr(owner, name, from_step_3)
    monkeypatch.setattr(sys, "argv", ["grpo.py", *words])
    with pytest.raises(SystemExit, match="^error: out of memory") as caught:
        launch(grpo.main, grpo.Config)
    message = str(caught.value)
    assert advice in message and other_advice not in message and "Step 2 is saved" in message
    assert saved_steps(tmp_path) == [2]
