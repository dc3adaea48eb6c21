# The first run, with no download: a tiny char model learns to call a calculator and a dictionary.
#   python grpo.py configs/grpo_char.yaml
#   python grpo.py configs/grpo_char.yaml model=lstm    the same with an LSTM
model: transformer
task: lookup

steps: 200
curriculum_steps: 25
prompts_per_step: 8
group_size: 8
max_new_tokens: 24
optimizer: adamw    # or soap, with lr=1e-3
lr: 3e-4
beta: 1e-4

eval_every: 20
