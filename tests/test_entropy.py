"""What someone who edits grpo.py's loss needs: an entropy with a gradient, and token advantages."""

import pytest
import torch
from helpers import assert_same_gradient, logged, logits_of, randomise, run
from test_rewards import reward_key

from grpo import grpo_loss
from plainloop.models import logprobs, lora
from plainloop.models.decoder import Decoder


@pytest.mark.parametrize("has_adapter", [False, True])
def test_the_entropy_and_its_gradient_are_torchs(has_adapter, monkeypatch):
    monkeypatch.setattr(logprobs, "tokens_in_a_chunk", lambda model: 2)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = Decoder({"model_type": "llama", "vocab_size": 11, "num_hidden_layers": 1} | sizes)
    if has_adapter:
        lora.add_lora(model, 2, 4)
    randomise(model)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    scale = torch.tensor([1.0, -2.0, 3.0])

    def gradient(logp, entropy):
        loss = (scale * logp).sum() + (scale.flip(0) * entropy).sum()
        return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))

    logp, entropy = model.logprobs_and_entropy([[1, 2], [1, 2]], [[3, 4, 5], [6]], 0.7)
    theirs = torch.distributions.Categorical(
        logits=logits_of(model, torch.tensor([[1, 2, 3, 4]]))[1:] / 0.7
    )
    torch.testing.assert_close(entropy[0], theirs.entropy())
    assert entropy[1, 1:].tolist() == [0, 0]
    expected = gradient(theirs.log_prob(torch.tensor([3, 4, 5])), theirs.entropy())
    assert_same_gradient(gradient(logp[0], entropy[0]), expected)


@pytest.mark.parametrize("cispo", [False, True])
def test_each_token_may_have_its_own_advantage(cispo):
    logp = torch.zeros(2, 3, requires_grad=True)
    advantages = torch.tensor([[1.0, -2.0, 3.0], [4.0, 5.0, 9.0]])
    mask = torch.tensor([[True, True, True], [True, True, False]])
    losses, _, _ = grpo_loss(logp, logp.detach(), None, advantages, mask, cispo=cispo)
    losses.sum().backward()
    assert losses.shape == (2,) and logp.grad.tolist() == [[-1, 2, -3], [-4, -5, 0]]


def test_the_bonus_acts_in_tied_groups_too(tmp_path):
    constant = reward_key(tmp_path, "def f(texts): return [1] * len(texts)")
    run(
        "grpo", tmp_path / "run", constant, "entropy_weight=1", "steps=8", "eval_every=8", "lr=0.02"
    )
    first, last = logged(tmp_path / "run", "entropy", "eval")
    assert min(logged(tmp_path / "run", "tied_groups")) == 1 and last > first + 0.1
