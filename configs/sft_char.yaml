# The first lesson: a tiny model starts from random weights and learns to spell numbers. No download.
#   python sft.py configs/sft_char.yaml
#   python sft.py configs/sft_char.yaml mode=sample "prompt=Spell out 417:"
model: transformer
warm_steps: 0
task: spelling

steps: 500
rows_per_step: 32
lr: 5e-3
lr_warmup: 20
lr_decay: cosine

eval_every: 100
save_every: 100
show_every: 100
