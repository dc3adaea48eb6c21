# The six sounds of flow_dpo_online.yaml, learned by GRPO in a quarter of the steps. No download.
#   python flow_grpo.py configs/flow_grpo_tiny.yaml    then listen to the run's audio/eval-* folders
model: flow
task: sounds

steps: 60
prompts_per_step: 8
group_size: 8
euler_steps: 8
guidance: 2
noise_level: 0.7
noisy_steps: 2
beta: 0.04
lr: 1e-3
micro_batch: 64

eval_every: 20
eval_size: 96
show_every: 30
