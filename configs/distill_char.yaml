# A tiny student that has barely begun learns to spell numbers from a tiny teacher. No download.
#   python distill.py configs/distill_char.yaml
model: transformer
warm_steps: 100
teacher: transformer    # made on the spot too, with the full 800 steps
task: spelling

steps: 250
prompts_per_step: 32
max_new_tokens: 40
lr: 2e-3
lr_warmup: 10
lr_decay: cosine

eval_every: 50
show_every: 100
