# Plain DPO on a real model: SmolLM2-135M-Instruct learns to prefer kind replies to rude ones. Needs the hf extra.
#   python lm_dpo.py configs/lm_dpo_hf.yaml
#   python lm_dpo.py configs/lm_dpo_hf.yaml data=pairs.jsonl epochs=1    your own preferences
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: manners
lora_rank: 16
lora_alpha: 32

steps: 50
pairs_per_step: 8
loss: sigmoid
beta: 0.1
lr: 1e-4
lr_warmup: 5
lr_decay: cosine

eval_every: 25
save_every: 25
show_every: 25
