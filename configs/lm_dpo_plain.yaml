# Best against worst: quality rises, and the stories all become the same. No download.
#   python lm_dpo.py configs/lm_dpo_plain.yaml
pairing: plain
weighting: none

# The rest is the same in lm_dpo_plain, lm_dpo_weighted and lm_dpo_divpo.
model: transformer
task: stories
warm_steps: 500
pool_size: 32
max_new_tokens: 48
quality_gate: 0.5

steps: 240
pairs_per_step: 16
beta: 0.1
nll_weight: 5
lr: 3e-4

eval_every: 60
show_every: 50
