# A tiny model learns to tell good stories from bad, from pairs of its own. No download.
#   python reward_model.py configs/reward_model_char.yaml
#   python grpo.py model=transformer task=stories warm_steps=500 max_new_tokens=48 lr=3e-4 \
#       "rewards={runs/reward_model_char/final: 1}"
model: transformer
task: stories
warm_steps: 500
pool_size: 4
max_new_tokens: 48

steps: 150
pairs_per_step: 16
lr: 1e-3
lr_warmup: 10
lr_decay: cosine

eval_every: 50
show_every: 50
