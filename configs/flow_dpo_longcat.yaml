# LongCat-AudioDiT learns to say your sentences clearly, judged by Whisper. For one large GPU or
# more. NOT RUN ON REAL WEIGHTS: these are starting values. Needs the diffusers extra.
#   python flow_dpo.py configs/flow_dpo_longcat.yaml model=FOLDER_OR_HUB_ID data=sentences.txt
model: LongCat-AudioDiT   # the pipeline in diffusers' layout, with a model_index.json
clip_seconds: 5
lora_rank: 32
lora_alpha: 32
lora_targets: [to_q, to_k, to_v, to_out.0]

task: listeners
task_args: {whisper: openai/whisper-small}
rewards: {transcript: 1}
overlap_rewards: true

steps: 1000
prompts_per_step: 16
group_size: 8
euler_steps: 16
eval_euler_steps: 16
guidance: 4
min_gap: 0.05
draws_per_pair: 2
beta: 500
anchor_weight: 0.5
lr: 1e-5
lr_warmup: 20
micro_batch: 4
sample_batch: 16

eval_every: 100
eval_size: 64
show_every: 100
