"""SFT in one file, on a plain transformers model. It learns to answer capitals in one word.

Put a copy of models/lora.py beside this file, then:

    pip install torch transformers
    python whole_sft.py [MODEL] [STEPS]

`sft_loss` is pasted from sft.py, whose docstring works one row by hand. The adapter is saved in
peft's layout. Shapes: B rows, T tokens, V vocabulary.
"""

import random
import sys

import lora
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS_PER_STEP = 4
LEARNING_RATE = 2e-4
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Canada": "Ottawa",
    "Egypt": "Cairo",
    "Norway": "Oslo",
    "New Zealand": "Wellington",
}
# Put your own (question, reply) rows here.
ROWS = [(f"What is the capital of {land}?", f"{city}.") for land, city in CAPITALS.items()]


def sft_loss(
    logp: torch.Tensor,  # (B, T) log p of each token, given those before it. It has the gradient
    taught: torch.Tensor,  # (B, T) the loss mask: True on the tokens to learn, False on padding
    count: int,  # the tokens in the whole step's loss mask. These B rows may be only a part of it
) -> torch.Tensor:
    """These rows' part of the step's loss: one number."""
    # Why not take the mean over these rows? A token in a micro-batch of short replies would then
    # weigh more than one among long replies, and the gradient would depend on how the step was
    # split. With one count for the whole step, the parts add up to the mean over all its tokens.
    return -logp[taught].sum() / count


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
        # 1. Draw some rows, and turn them into token ids.
        rows = random.sample(ROWS, ROWS_PER_STEP)
        prompts = [encode_prompt(tokenizer, question) for question, _ in rows]
        replies = [encode_reply(tokenizer, reply) for _, reply in rows]

        # 2. The loss is the mean of -log p over the replies' tokens. The prompts' do not count.
        logp, taught = token_logprobs(model, prompts, replies)
        loss = sft_loss(logp, taught, count=int(taught.sum()))

        # 3. Take the gradient, shorten it if it is long, and step.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")

    lora.save_adapter(model, "adapter", base=name, task_type="CAUSAL_LM")

    # Try a question that it was not trained on.
    ids = torch.tensor([encode_prompt(tokenizer, "What is the capital of Spain?")]).to(model.device)
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16)
    print("Spain:", tokenizer.decode(whole[0, ids.size(1) :], skip_special_tokens=True))


if __name__ == "__main__":
    main(*sys.argv[1:])
