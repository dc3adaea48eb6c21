# A tiny model learns from its own stories, each marked good or bad. No download.
#   python kto.py configs/kto_char.yaml
model: transformer
task: stories
warm_steps: 500
pool_size: 8
max_new_tokens: 48

steps: 120
rows_per_step: 32
beta: 0.5
lr: 1e-4

eval_every: 40
show_every: 40
