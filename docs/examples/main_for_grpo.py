"""A `main` of your own for grpo.py: its loop on your reward, with no config file or command line.

docs/python.md says what to copy beside this.
"""

import sys
from pathlib import Path

import torch

import grpo
from plainloop import common
from plainloop.models import loading, saving

name = sys.argv[1]  # a checkpoint's folder, or its id on the hub
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = loading.load_tokenizer(name)
model = loading.load_model(name, device, loading.TuningKeys(lora_rank=8))


def problem(question: str) -> common.Example:
    prompt_ids = tokenizer.prompt_ids([{"role": "user", "content": question}], {})
    return common.Example(prompt_ids, columns={"prompt": question})


def reward(problems, completions, groups, steps_done):
    """The share of a completion's characters that are digits."""
    texts = [completion.text for completion in completions]
    return [{"reward": sum(map(str.isdigit, text)) / max(len(text), 1)} for text in texts]


problems = [problem(f"What comes after {n}?") for n in range(10, 90)]
setup = grpo.Setup(tokenizer, problems[16:], held_out=problems[:16], reward=reward)

cfg = grpo.TrainConfig(steps=20, lr=2e-3, prompts_per_step=2, max_new_tokens=6, eval_every=10)
run = common.Run("runs/my_grpo")  # the log and the checkpoints. Run this again, and it resumes
grpo.train(cfg, model, setup, run)

saving.save_model(model, tokenizer, Path("runs/my_grpo/final"), base=name)
print(f"held-out reward: {run.state['before']['reward']:.3f} -> {run.state['after']['reward']:.3f}")
