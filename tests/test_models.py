"""The tiny models, the sampler, LoRA and SOAP, with nothing downloaded."""

import copy
import functools
import math
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import CPU, assert_same_gradient, randomise, tool_session

from plainloop import common
from plainloop.models import logprobs, lora, memory, rows, sampler, soap
from plainloop.models.tiny import build
from plainloop.models.tokenizer import CharTokenizer
from plainloop.plumbing.keys import RunConfig

TOKENIZER = CharTokenizer(["<calc>", "<stop>"])
PROMPTS = [[5, 6, 7, 8, 9], [0], [5, 6, 7, 8, 9], [3, 0, 4]]
REPLIES = [[1, 2, 256], [0, 0, 0, 4, 256], [256], [9, 9]]
both_kinds = pytest.mark.parametrize("kind", ["llama", "char_lstm"])


def tiny(kind="llama", vocab=TOKENIZER.size):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    return build({"model_type": kind, "vocab_size": vocab, "num_key_value_heads": 2} | sizes)


def tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def grads(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def by_formula(layer, q, k, v):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    scores = torch.einsum("the,she->hts", q, k) / q.size(2) ** 0.5
    future = torch.ones(len(q), len(q), dtype=torch.bool).triu(1)
    return torch.einsum("hts,she->the", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def one_by_one(model, prompt, reply):
    """No padding, no cache, no shared prompt, no chunks."""
    ids = torch.tensor(prompt + reply)
    alone = SimpleNamespace(ids=ids, positions=torch.arange(len(ids)), predictors=None)
    alone.attend = by_formula
    alone.scan = lambda layer, recurrence, x: recurrence(x[None], None, {})[0][0]
    hidden = model(alone)
    logits = model.head(hidden[len(prompt) - 1 : -1])
    return logits.log_softmax(-1)[range(len(reply)), reply]


@both_kinds
def test_shared_prompts_give_the_values_and_gradients_of_plain_rows(kind):
    model = tiny(kind)
    shared, alone = (
        model.logprobs(PROMPTS, REPLIES),
        list(map(one_by_one, [model] * 4, PROMPTS, REPLIES)),
    )
    torch.testing.assert_close(shared, torch.nn.utils.rnn.pad_sequence(alone, batch_first=True))
    assert_same_gradient(grads(model, shared.sum()), grads(model, torch.cat(alone).sum()))


def test_a_prompt_is_computed_once():
    model, counted = tiny(), []
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, inputs, __: counted.append(len(inputs[0]))
    )
    model.logprobs(PROMPTS, REPLIES)
    assert counted == [5 + 1 + 3 + sum(len(reply) - 1 for reply in REPLIES)]


def sample(model, prompts, tokenizer=TOKENIZER, first=0, **options):
    rngs = [common.rng(0, "test", first + i) for i in range(len(prompts))]
    return sampler.generate(model, tokenizer, prompts, rngs, **{"max_new_tokens": 40} | options)


def assert_sampler_agrees_with_trainer(model, prompts, drawn, temperature):
    recomputed = model.logprobs(prompts, [c.ids for c in drawn], temperature)
    torch.testing.assert_close(
        recomputed, rows.pad([c.logprobs for c in drawn], CPU)[0], atol=1e-4, rtol=1e-4
    )


@both_kinds
def test_the_sampler_stops_at_any_end_token_and_its_logprobs_are_the_trainers(kind):
    model, tokenizer = tiny(kind), copy.copy(TOKENIZER)
    tokenizer.eos_ids = list(range(0, 259, 20))
    drawn = sample(model, PROMPTS * 6, tokenizer, temperature=0.7)
    assert_sampler_agrees_with_trainer(model, PROMPTS * 6, drawn, 0.7)
    assert len({c.ids[-1] for c in drawn if c.finished}) > 3 and not all(c.finished for c in drawn)
    for c in drawn:
        assert [i in tokenizer.eos_ids for i in c.ids] == [False] * (len(c.ids) - 1) + [c.finished]
    for i in (1, 7):  # a row draws the same alone as in a batch
        assert (
            sample(model, [PROMPTS[i % 4]], tokenizer, first=i, temperature=0.7)[0].ids
            == drawn[i].ids
        )


def test_logprobs_under_noise_are_those_of_the_noisy_distribution():
    model = tiny()
    drawn = sample(model, PROMPTS[:1], max_new_tokens=1, noise=0.5)[0]
    logits = model.head(model.read(PROMPTS[:1], [[0]]))[0]
    noise = 0.5 * torch.from_numpy(
        common.rng(0, "test", 0).standard_normal(TOKENIZER.size, np.float32)
    )
    assert drawn.logprobs[0] == pytest.approx(
        (logits + noise).log_softmax(0)[drawn.ids[0]].item(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("top_p", "expected"), [(1, [0.1, 0.4, 0, 0.2, 0.3]), (0.65, [0, 4 / 7, 0, 0, 3 / 7])]
)
def test_tokens_are_drawn_with_their_probabilities(top_p, expected):
    """Over rows, and over one row's positions."""
    logits = torch.tensor([0.1, 0.4, 0, 0.2, 0.3]).log().expand(40000, 5)
    free, many, one = torch.full((40000,), sampler.FREE), torch.arange(40000), torch.tensor([7])
    for seeds, t in ((many, one), (one, many)):
        drawn, _, _ = sampler.choose(logits, free, seeds, t, 1.0, top_p)
        assert (drawn.bincount(minlength=5) / 40000).tolist() == pytest.approx(expected, abs=0.01)
        repeats = (drawn[1:] == drawn[:-1]).float().mean()  # neighbours are independent
        assert repeats.item() == pytest.approx(sum(p**2 for p in expected), abs=0.01)


@both_kinds
def test_greedy_sampling_takes_the_likeliest_token(kind):
    model = tiny(kind)
    for prompt, drawn in zip(PROMPTS, sample(model, PROMPTS, temperature=0), strict=True):
        assert model.head(model.read([prompt], [drawn.ids])).argmax(dim=1).tolist() == drawn.ids


@both_kinds
def test_logprobs_agree_across_a_tool_call_and_its_output_gets_no_gradient(kind):
    from grpo import grpo_loss

    model = tiny(kind)
    model.lm_head = type(model.lm_head)(16, TOKENIZER.size)
    model.lm_head.bias.data[[257, 258]] += 4  # make the markers likely
    model.head_for_chunks = lambda: model.head  # a real head has no bias
    drawn = sample(
        model,
        PROMPTS * 2,
        temperature=0.7,
        tools=lambda: tool_session({"<calc>": lambda _: "RESULT"}, "<stop>", TOKENIZER),
    )
    assert_sampler_agrees_with_trainer(model, PROMPTS * 2, drawn, 0.7)
    assert sum(len(c.tool_calls) for c in drawn) > 4
    for c in drawn:
        forced = TOKENIZER.decode([i for i, own in zip(c.ids, c.sampled, strict=True) if not own])
        assert ("RESULT<stop>" * len(c.tool_calls)).startswith(forced) and forced.count(
            "<stop>"
        ) >= len(c.tool_calls) - 1
    logp, mask = (
        model.logprobs(PROMPTS * 2, [c.ids for c in drawn]),
        rows.pad([c.sampled for c in drawn], CPU)[0],
    )
    loss = grpo_loss(logp, logp.detach(), logp.detach() - 1, torch.ones(8), mask, beta=0.1)[0].sum()
    assert torch.equal(torch.autograd.grad(loss, logp)[0] != 0, mask)


def saved_bytes(function):
    """(its result, the bytes that its graph still holds for the backward pass)"""
    held = weakref.WeakSet()

    def pack(t):
        held.add(saved := functools.partial(t.detach().detach))
        saved.storage = t.untyped_storage()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved()):
        result = function()
    return result, sum({one.storage.data_ptr(): one.storage.nbytes() for one in held}.values())


@pytest.mark.parametrize("frozen", [False, True])
def test_chunked_logprobs_are_the_plain_ones_and_keep_far_less(frozen, monkeypatch):
    model, hidden, targets = (
        tiny(vocab=2000),
        torch.randn(700, 16, requires_grad=True),
        torch.randint(2000, (700,)),
    )
    model.requires_grad_(not frozen)
    plain, plain_bytes = saved_bytes(
        lambda: (model.head(hidden) / 0.7).log_softmax(-1)[range(700), targets]
    )
    monkeypatch.setattr(memory, "CPU_MEMORY", 1)
    chunked, chunked_bytes = saved_bytes(
        lambda: logprobs.per_token(model, hidden, targets, 0.7, [logprobs.target_logprobs])[:, 0]
    )
    torch.testing.assert_close(chunked, plain)
    inputs, weights = [hidden] if frozen else [hidden, model.lm_head.weight], torch.randn(700)
    gradients = (torch.autograd.grad(y, inputs, weights) for y in (chunked, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert chunked_bytes < plain_bytes / 20


def test_activation_checkpointing_keeps_less_and_gives_lora_the_same_gradient():
    model, results = tiny(), []
    lora.add_lora(model, 4, 8)
    randomise(model, only="lora_B")
    for model.checkpointing in (False, True):
        logp, size = saved_bytes(lambda: model.logprobs(PROMPTS, REPLIES))
        results.append((grads(model, logp.sum()), size))
    assert_same_gradient(results[1][0], results[0][0], 1e-6)
    assert results[1][1] < results[0][1] * 0.7


def test_merging_equals_the_adapter_and_leaves_the_live_weights_alone():
    model, merged = tiny(), tiny()
    lora.add_lora(model, 4, 12, ["q_proj", "mlp.down_proj"])
    before = copy.deepcopy(randomise(model, only="lora_B").state_dict())
    merged.load_state_dict(lora.merged_weights(model))
    assert len(lora.lora_layers(model)) == 4
    torch.testing.assert_close(merged.logprobs(PROMPTS, REPLIES), model.logprobs(PROMPTS, REPLIES))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="qproj matches no layer"):
        lora.add_lora(tiny(), 4, 8, ["v_proj", "qproj"])


def test_dropout_is_one_mask_for_the_sampler_and_the_loss():
    model = tiny()
    lora.add_lora(model, 4, 8)
    plain = randomise(model, only="lora_B").logprobs(PROMPTS, REPLIES)
    lora.set_dropout(model, 0.5, seed=3)
    assert not torch.allclose(plain, model.logprobs(PROMPTS, REPLIES), atol=1e-3)
    assert_sampler_agrees_with_trainer(model, PROMPTS, sample(model, PROMPTS), 1.0)
    lora.set_dropout(model, 0)
    assert torch.equal(plain, model.logprobs(PROMPTS, REPLIES))


@pytest.mark.slow
def test_soap_follows_pytorch_optimizers():
    from pytorch_optimizer import SOAP

    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in [(6, 6), (5,), (4, 40)]]
    theirs = copy.deepcopy(ours)
    optimizers = (
        soap.SOAP(ours, 0.01, weight_decay=0.1, max_side=10),
        SOAP(theirs, 0.01, weight_decay=0.1, max_precondition_dim=10),
    )
    for _ in range(35):  # past three refreshes
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_soap_does_not_precondition_embeddings():
    model = tiny()
    optimizer = soap.SOAP(soap.param_groups(model))
    grads(model, model.logprobs(PROMPTS, REPLIES).sum())
    optimizer.step()
    assert "basis0" in optimizer.state[model.lm_head.weight]
    assert set(optimizer.state[model.model.embed_tokens.weight]) == {"step", "mean", "variance"}


def test_the_char_tokenizer_round_trips():
    text = "é<calc>1+1<stop>\u2028<cal"
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == text
    assert TOKENIZER.encode("a<stop><eos>") == [97, 258, 256]


def test_advantages():
    advantages = common.group_advantages
    rewards = torch.tensor([[0.0, 1.0, 2.0], [1.0, math.nan, 5.0], [math.nan] * 3])
    assert advantages(rewards, "none").tolist() == [
        [-1, 0, 1],
        [-2, 0, 2],
        [0, 0, 0],
    ]  # None is left out of its group
    assert advantages(rewards)[:2, 2].tolist() == pytest.approx([1, 2 / 8**0.5], abs=2e-4)
    assert advantages(rewards, "batch")[0, 2].item() == pytest.approx(1 / 3.7**0.5, abs=2e-4)
    torch.testing.assert_close(
        advantages(rewards + torch.tensor([[100.0], [0], [0]])), advantages(rewards)
    )
    for value, count in ((0.35, 7), (21.2, 32)):
        assert not advantages(torch.full((2, count), value), fallback=True).any()
    tied = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    assert advantages(tied, fallback=True).flatten().tolist() == pytest.approx(
        [-0.866, -0.866, 0.866, 0.866], abs=1e-3
    )
    assert not advantages(tied).any()
    assert torch.equal(advantages(rewards, fallback=True), advantages(rewards))


def test_every_epoch_draws_every_row_once():
    drawn = [i for step in range(1, 8) for i in common.draw_rows(7, 3, 0, step)]
    assert [sorted(epoch) for epoch in common.batches(drawn, 7)] == [list(range(7))] * 3
    assert drawn[:7] != drawn[7:14]


def test_learning_rate_schedules():
    def rates(decay):
        return [
            common.learning_rate(RunConfig(lr=1, steps=6, lr_warmup=2, lr_decay=decay), s)
            for s in range(1, 7)
        ]

    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_trainable_layer_with_weight_norm_has_a_frozen_copy_that_stays_put():
    model = torch.nn.Sequential(torch.nn.utils.weight_norm(torch.nn.Linear(3, 2)))
    twin, x = lora.frozen_copy(model), torch.ones(3)
    at_first = model(x).detach()
    with torch.no_grad():
        model[0].weight_g += 1
    assert torch.equal(twin(x), at_first) and not torch.equal(model(x), at_first)
