# distilgpt2 learns to write happy film reviews, and `sequence_kl` shows how far it strays to do so.
# Needs the hf extra. docs/results.md compares it with DPO.
#   python grpo.py configs/grpo_sentiment.yaml
model: distilbert/distilgpt2
task: sentiment
lora_rank: 16
lora_alpha: 32
max_new_tokens: 16

steps: 40
prompts_per_step: 6
group_size: 4
beta: 0.1
lr: 1e-3

eval_every: 10
eval_size: 32
eval_samples: 4
save_every: 20
show_every: 10
