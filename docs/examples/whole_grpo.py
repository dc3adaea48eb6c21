"""GRPO in one file, on a plain transformers model. It learns to give a sum, and say little else.

Put a copy of models/lora.py beside this file, then:

    pip install torch transformers
    python whole_grpo.py [MODEL] [STEPS]

`grpo_loss` is pasted from grpo.py, whose docstring works one group by hand. The adapter is saved in
peft's layout. Shapes: P prompts, G samples of each, B = P * G rows, T tokens, V vocabulary.
"""

import random
import re
import sys

import lora
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS_PER_STEP = 2
GROUP_SIZE = 6
MAX_NEW_TOKENS = 16
LEARNING_RATE = 2e-4
# Put your own (question, answer) rows here, and change `reward` to suit them.
ROWS = [(f"What is {a} + {b}?", str(a + b)) for a in range(1, 16) for b in range(1, 16)]


def reward(text, answer):
    """1 if the last number in the text is the answer, less a little for each character."""
    numbers = re.findall(r"\d+", text)
    is_right = numbers[-1:] == [answer]
    return float(is_right) - 0.01 * len(text)


def grpo_loss(
    logp: torch.Tensor,  # (B, T) log p of each completion token now; only this has a gradient
    old_logp: torch.Tensor,  # (B, T) the same under the policy that sampled it, before any top_p
    ref_logp: torch.Tensor | None,  # (B, T) the same under the starting model; None if beta is 0
    advantages: torch.Tensor,  # (B,), or (B, T) for an advantage of each token's own
    mask: torch.Tensor,  # (B, T) True on tokens that the model chose: not padding or a tool's
    beta: float = 0.0,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    sequence_ratio: bool = False,
    importance: torch.Tensor | float = 1.0,  # (B, T) corrects for a sampler that is not quite p_old
    cispo: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns three (B,) tensors: each row's loss, KL and clipped tokens, summed over the row."""
    largest_exponent = 20  # exp(20) is 5e8. Much more would overflow, and spoil the whole gradient

    if advantages.dim() == 1:
        advantages = advantages[:, None]

    # Why a ratio? Sampling is slow, so we may want several updates from one batch. After the first,
    # the samples come from an older policy than the one we are improving. Weighting each token by
    # p / p_old corrects for that. In the first update the ratio is 1, and its gradient is that of
    # log p, which leaves the plain policy gradient: A * grad log p.
    log_ratio = torch.where(mask, logp - old_logp, 0.0)  # mask before exp: inf * 0 would be NaN
    if sequence_ratio:  # GSPO: the reward judged the whole completion, so its tokens share a ratio
        token_counts = mask.sum(dim=1, keepdim=True).clamp(min=1)
        log_ratio = log_ratio.sum(dim=1, keepdim=True) / token_counts
    ratio = log_ratio.clamp(max=largest_exponent).exp()

    # Why clip? Old samples can be trusted only near the policy that drew them. Say a token's ratio
    # has reached 1.3. With A = +1, min(1.3, 1.2) is the constant 1.2: it has risen enough, and gets
    # no more gradient. With A = -1, min(-1.3, -1.2) keeps the gradient, which pulls it back down.
    plain = ratio * advantages
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    policy_loss = -torch.minimum(plain, clipped) * importance
    was_clipped = (clipped < plain) & mask
    if cispo:
        # A rare token, such as "Wait", soon passes the clip and stops learning. CISPO (arXiv
        # 2506.13585) keeps every token's gradient, A * grad log p, and only caps its weight.
        cap = 5
        weight = ratio.clamp(max=cap).detach()
        policy_loss = -weight * advantages * logp * importance
        was_clipped = (ratio > cap) & mask

    # Why a KL term? A policy that only chases a reward will find its flaws: for a sentiment
    # classifier, "great great great". The term charges it for drifting from the starting model.
    # It is off by default because a checked answer is hard to fool, and the term costs a second
    # forward pass and holds learning back. Turn it on when the reward is a learned model.
    kl = torch.zeros_like(logp)
    if ref_logp is not None:
        # With d = log(p_ref / p), the mean of -d over tokens drawn from p is the KL. The mean of
        # exp(d) is the sum of p * p_ref / p, which is 1. So exp(d) - 1 - d has the same mean as -d,
        # and unlike -d it is never negative.
        d = torch.where(mask, ref_logp - logp, 0.0)
        # This is exp(d), except that past the largest exponent it goes on as a straight line.
        exp_d = d.clamp(max=largest_exponent).exp() * (1 + F.relu(d - largest_exponent))
        kl = exp_d - d - 1

    token_losses = (policy_loss + beta * kl) * mask
    losses = token_losses.sum(dim=1)
    return losses, kl.sum(dim=1).detach(), was_clipped.sum(dim=1)


def encode_prompt(tokenizer, question):
    """The question in the model's chat template, up to where the assistant starts to write."""
    messages = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)  # the template has written those


def sample_group(model, tokenizer, prompt):
    """G replies to one prompt, as lists of token ids."""
    ids = torch.tensor([prompt] * GROUP_SIZE, device=model.device)
    end = tokenizer.eos_token_id
    # The loss scores the model's own distribution, so sample from just that. A checkpoint's
    # generation settings often narrow it, and must be turned off.
    plain = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    limits = {"max_new_tokens": MAX_NEW_TOKENS, "eos_token_id": end, "pad_token_id": end}
    rows = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=True, **plain | limits
    )
    replies = []
    for reply in rows[:, len(prompt) :].tolist():
        if end in reply:  # keep the first end token, which the model chose. The rest is padding
            reply = reply[: reply.index(end) + 1]
        replies.append(reply)
    return replies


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


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps="20"):
    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    lora.add_lora(model, rank=16, alpha=32)  # freezes the model, and adds small matrices to train
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=LEARNING_RATE, weight_decay=0.0)

    for step in range(1, int(steps) + 1):
        # 1. Sample G replies to each of P prompts, and score them. Keep the very ids that were
        # sampled for the loss: their text might encode to others.
        prompts = []
        replies = []
        scores = []
        for question, answer in random.sample(ROWS, PROMPTS_PER_STEP):
            prompt = encode_prompt(tokenizer, question)
            for reply in sample_group(model, tokenizer, prompt):
                prompts.append(prompt)
                replies.append(reply)
                scores.append(reward(tokenizer.decode(reply, skip_special_tokens=True), answer))

        # 2. Compare each reward with the others of its group. In float32 the mean of equal rewards
        # can be off by a rounding error, which the division would blow up.
        rewards = torch.tensor(scores, dtype=torch.float64).view(-1, GROUP_SIZE)  # (P, G)
        centred = rewards - rewards.mean(dim=1, keepdim=True)
        advantages = (centred / (rewards.std(dim=1, keepdim=True) + 1e-4)).flatten()  # (B,)

        # 3. We make one update for each batch of samples, so the policy that sampled them is this
        # very one: p_old is p, without its gradient. With no KL term there is no reference.
        logp, in_reply = token_logprobs(model, prompts, replies)
        losses, _, _ = grpo_loss(logp, logp.detach(), None, advantages.to(logp), in_reply)
        loss = losses.sum() / in_reply.sum()  # the mean over all the replies' tokens

        # 4. Take the gradient, shorten it if it is long, and step.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: reward {rewards.mean().item():.3f}")

    lora.save_adapter(model, "adapter", base=name, task_type="CAUSAL_LM")


if __name__ == "__main__":
    main(*sys.argv[1:])
