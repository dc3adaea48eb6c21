# Gold injection: a tiny model that has hardly ever seen a submit learns to edit a file and submit. No download.
#   python grpo.py configs/grpo_gold.yaml
#   python grpo.py configs/grpo_gold.yaml inject_gold=false    the same run on its own samples alone
model: transformer
task: shell_edit
warm_steps: 400
lora_rank: 8
lora_alpha: 16
inject_gold: true
batch_fallback: true

steps: 240
prompts_per_step: 8
group_size: 8
max_new_tokens: 48
lr: 3e-3

eval_every: 30
