# flow_dpo_speech.yaml by GRPO, with as many calls of the reward. Watch `judge_accuracy`, not only
# `reward`. Needs the hf extra, and the recordings:
#   git clone --depth 1 https://github.com/Jakobovski/free-spoken-digit-dataset
#   python flow_grpo.py configs/flow_grpo_speech.yaml
model: speech
task: speech
task_args: {recordings: free-spoken-digit-dataset/recordings}
warm_steps: 1200

steps: 100
prompts_per_step: 8
group_size: 4
euler_steps: 8
guidance: 2
noise_level: 0.7
noisy_steps: 2
beta: 0.4    # the best on average under the judge in docs/results.md
lr: 1e-3
micro_batch: 32

eval_every: 100
eval_samples: 5
show_every: 50
