"""A `main` of your own for sft.py: its loop on your data, with no config file or command line.

docs/python.md says what to copy beside this.
"""

import sys
from pathlib import Path

import torch

import sft
from plainloop import common
from plainloop.models import loading, saving

name = sys.argv[1]  # a checkpoint's folder, or its id on the hub
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = loading.load_tokenizer(name)
model = loading.load_model(name, device, loading.TuningKeys(lora_rank=8))


def chat(question: str, answer: str) -> sft.Chat:
    prompt = tokenizer.prompt_ids([{"role": "user", "content": question}], {})
    reply = tokenizer.encode(answer + tokenizer.turn_end)
    by_assistant = [False] * len(prompt) + [True] * len(reply)
    return sft.Chat(prompt + reply, by_assistant, {"prompt": question, "completion": answer})


chats = [chat(f"What comes after {n}?", f"After {n} comes {n + 1}.") for n in range(10, 90)]
held_out = chats[::10]
training = [one for one in chats if one not in held_out]

cfg = sft.TrainConfig(steps=20, lr=2e-3, rows_per_step=8, eval_every=10)
run = common.Run("runs/my_sft")  # the log and the checkpoints. Run this again, and it resumes
sft.train(cfg, model, training, held_out, run)

saving.save_model(model, tokenizer, Path("runs/my_sft/final"), base=name)
print(f"held-out loss: {run.state['before']['loss']:.3f} -> {run.state['after']['loss']:.3f}")
