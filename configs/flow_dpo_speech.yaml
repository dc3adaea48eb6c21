# A tiny text-to-speech model learns to say two digits clearly. Whisper rewards it, and wav2vec2,
# which is never rewarded, judges it. Needs the hf extra, and the recordings:
#   git clone --depth 1 https://github.com/Jakobovski/free-spoken-digit-dataset
#   python flow_dpo.py configs/flow_dpo_speech.yaml
model: speech
task: speech
task_args: {recordings: free-spoken-digit-dataset/recordings}
warm_steps: 1200

steps: 100
prompts_per_step: 8
group_size: 4
euler_steps: 8
guidance: 2
min_gap: 0.02
draws_per_pair: 4
beta: 15
anchor_weight: 0.5
lr: 1e-3
micro_batch: 32

eval_every: 100
eval_samples: 5
show_every: 50
