"""A whole reinforcement-learning loop on the core, with nothing else of plainloop.

Copy common.py and models/ beside this.
A tiny decoder with random weights learns, from rewards alone, to answer a digit with the next one.
"""

from types import SimpleNamespace

import torch

import common
from models import lora, sampler
from models.decoder import Decoder
from models.rows import pad

DIGITS = 10
GROUP_SIZE = 16
STEPS = 60

# The sampler asks only two things of a tokenizer. Here a token is a digit, and none ends a reply.
tokenizer = SimpleNamespace(eos_ids=[DIGITS], decode=lambda ids: "".join(map(str, ids)))

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = Decoder({"model_type": "llama", "vocab_size": DIGITS, "num_hidden_layers": 2} | sizes)
lora.add_lora(model, rank=8, alpha=16)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
prompts = [[digit] for digit in range(DIGITS) for _ in range(GROUP_SIZE)]

for step in range(1, STEPS + 1):
    # Sample a group of replies to each prompt, and score them.
    rngs = [common.rng(0, "tokens", step, row) for row in range(len(prompts))]
    replies = sampler.generate(model, tokenizer, prompts, rngs, max_new_tokens=1)
    right = [reply.text == str((reply.prompt[0] + 1) % DIGITS) for reply in replies]
    rewards = torch.tensor(right).float().view(DIGITS, GROUP_SIZE)
    advantages = common.group_advantages(rewards).flatten()

    # The plain policy gradient: raise each reply's log p in proportion to its advantage.
    logp = model.logprobs(prompts, [reply.ids for reply in replies])
    mask, _ = pad([reply.sampled for reply in replies], model.device)
    loss = -(advantages[:, None] * logp)[mask].mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: reward {rewards.mean():.2f}")
