# distilgpt2 writes four reviews for each opening, then learns from the happiest and the saddest.
# Needs the hf extra. docs/results.md compares it with GRPO.
#   python lm_dpo.py configs/lm_dpo_sentiment.yaml
model: distilbert/distilgpt2
task: sentiment
lora_rank: 16
lora_alpha: 32
max_new_tokens: 16
pool_size: 4

steps: 24
pairs_per_step: 8
beta: 0.5
lr: 5e-4

eval_every: 6
eval_size: 32
save_every: 12
show_every: 6
