# Several turns, with no download: a tiny char model learns to use feedback in guess-the-number.
#   python grpo.py configs/grpo_guess.yaml
model: transformer
task: guess         # its ENVIRONMENT is the game; `environment: file.py:Class` names your own
max_turns: 3
max_new_tokens: 3   # in each turn: two digits and the end token

steps: 700
prompts_per_step: 16
group_size: 8
lr: 1e-3
lr_decay: linear

eval_temperature: 0
eval_every: 100
show_every: 100
