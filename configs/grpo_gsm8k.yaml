# Grade-school maths on 8 GPUs. NOT RUN AT FULL SIZE: these are usual settings, not measured ones.
# Fetch train.jsonl and test.jsonl from github.com/openai/grade-school-math into data/gsm8k/, then
#   torchrun --nproc_per_node=8 grpo.py configs/grpo_gsm8k.yaml
model: Qwen/Qwen2.5-1.5B-Instruct
data: data/gsm8k/train.jsonl
eval_data: data/gsm8k/test.jsonl
system_prompt: Think step by step, then give the final answer as \boxed{number}.
rewards: {answer: 1.0}
lora_rank: 32
lora_alpha: 64

steps: 500
prompts_per_step: 64
group_size: 8
max_new_tokens: 512
lr: 2e-5
lr_warmup: 10
lr_decay: cosine
beta: 0
clip_high: 0.28

eval_every: 50
save_every: 25
