"""DPO in one file, on a plain transformers model. It learns to prefer a kind reply to a rude one.

Put a copy of models/lora.py beside this file, then:

    pip install torch transformers
    python whole_dpo.py [MODEL] [STEPS]

`dpo_loss` is pasted from lm_dpo.py, whose docstring derives it and works one pair by hand. The
adapter is saved in peft's layout. Shapes: B rows, T tokens, V vocabulary.
"""

import random
import sys

import lora
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

PAIRS_PER_STEP = 4
LEARNING_RATE = 1e-4
BETA = 0.1
# Put your own (question, chosen reply, rejected reply) rows here.
ROWS = [
    (f"How many days are in {n} weeks?", f"Happy to help: {7 * n}.", f"Ugh. {7 * n}, obviously.")
    for n in range(2, 30)
]


def dpo_loss(
    logp: torch.Tensor,  # (B, 2) of the chosen and the rejected reply. It carries the gradient
    ref_logp: torch.Tensor,  # (B, 2) the same under the starting model
    lengths: torch.Tensor,  # (B, 2) the replies' token counts
    beta: float = 0.1,
    kind: str = "sigmoid",
    label_smoothing: float = 0.0,
    length_normalize: bool = False,
    nll_weight: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's loss (B,), and for the log its margin beta * h (B,). Average the losses."""
    # beta * log_ratio is the reward that the model implies, less the Z term: see the file's top.
    # Subtracting the reference also starts every pair level. A logp alone mostly tells how short
    # and how ordinary a reply is. A log-ratio tells only what training has changed.
    log_ratio = logp - ref_logp
    if length_normalize or kind == "ipo":
        # A long reply's log-ratio can grow just by its having more tokens, so compare per token.
        log_ratio = log_ratio / lengths
    h = log_ratio[:, 0] - log_ratio[:, 1]

    def penalty(h: torch.Tensor) -> torch.Tensor:
        if kind == "sigmoid":
            # Where did the KL cost go? Into beta. The loss flattens once h is a few times
            # 1 / beta, so a high beta stops pushing while the model is still near its reference.
            return -F.logsigmoid(beta * h)
        if kind == "hinge":
            # The sigmoid never quite stops pushing. This stops dead at h = 1 / beta.
            return F.relu(1 - beta * h)
        if kind == "ipo":
            # This aims at h = 1 / (2 beta), and pulls back a pair that has gone further.
            return (h - 1 / (2 * beta)) ** 2
        raise ValueError(f"kind must be sigmoid, hinge or ipo, not {kind!r}")

    # If one label in ten is wrong, a tenth of the loss should be that of the swapped pair: -h.
    loss = (1 - label_smoothing) * penalty(h) + label_smoothing * penalty(-h)

    # h also grows if both replies become less likely, the rejected one faster. The lost probability
    # moves to other replies, perhaps gibberish. Adding the supervised loss of the chosen reply,
    # -logp / length, holds that reply up. NLL stands for negative log-likelihood.
    loss = loss - nll_weight * logp[:, 0] / lengths[:, 0]
    return loss, beta * h.detach()


def encode_prompt(tokenizer, question):
    """The question in the model's chat template, up to where the assistant starts to write."""
    messages = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)  # the template has written those


def encode_reply(tokenizer, reply):
    """The end token is part of the reply, or the model would never learn to stop."""
    return tokenizer.encode(reply, add_special_tokens=False) + [tokenizer.eos_token_id]


def token_logprobs(model, prompts, replies):
    """log p of each token given those before it, and a mask of the replies' tokens: (B, T - 1)."""
    rows = []
    masks = []
    for prompt, reply in zip(prompts, replies, strict=True):
        rows.append(torch.tensor(prompt + reply))
        masks.append(torch.tensor([False] * len(prompt) + [True] * len(reply)))
    # Pad on the right. No token looks at those after it, so this needs no attention mask.
    ids = pad_sequence(rows, batch_first=True).to(model.device)  # (B, T)
    in_reply = pad_sequence(masks, batch_first=True).to(model.device)  # False on padding too

    # The shift: the logits at position t are a guess at the token at t + 1. So drop the last logits
    # and the first token. The mask marks the tokens that are guessed, so it goes with the tokens.
    logits = model(ids, use_cache=False).logits[:, :-1]  # (B, T - 1, V)
    targets = ids[:, 1:]
    logp = logits.float().log_softmax(dim=-1).gather(2, targets[:, :, None]).squeeze(2)
    return logp, in_reply[:, 1:]


def pair_logprobs(model, prompts, replies):
    """A reply's log p is the sum of its tokens'. Rows alternate chosen and rejected: (pairs, 2)."""
    logp, in_reply = token_logprobs(model, prompts, replies)
    return (logp * in_reply).sum(dim=1).view(-1, 2)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps="20"):
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    lora.add_lora(model, rank=16, alpha=32)  # freezes the model, and adds small matrices to train
    reference = lora.frozen_copy(model)  # the model as it is now. The frozen weights are shared
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=LEARNING_RATE, weight_decay=0.0)

    for step in range(1, int(steps) + 1):
        # 1. Draw some pairs, and turn each into two rows of token ids.
        prompts = []
        replies = []
        for question, chosen, rejected in random.sample(ROWS, PAIRS_PER_STEP):
            prompts += [encode_prompt(tokenizer, question)] * 2
            replies += [encode_reply(tokenizer, chosen), encode_reply(tokenizer, rejected)]

        # 2. Score both replies under the model and under its reference, and compare.
        logp = pair_logprobs(model, prompts, replies)
        with torch.no_grad():
            ref_logp = pair_logprobs(reference, prompts, replies)
        lengths = logp.new_tensor([len(reply) for reply in replies]).view(-1, 2)
        losses, margins = dpo_loss(logp, ref_logp, lengths, BETA)
        loss = losses.mean()

        # 3. Take the gradient, shorten it if it is long, and step.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}, margin {margins.mean().item():.3f}")

    lora.save_adapter(model, "adapter", base=name, task_type="CAUSAL_LM")


if __name__ == "__main__":
    main(*sys.argv[1:])
