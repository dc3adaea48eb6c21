# Plain DPO on a real model: SmolLM2-135M-Instruct learns to prefer kind replies to rude ones. Needs the hf extra.
#   python lm_dpo.py configs/lm_dpo_hf.yaml
#   python lm_dpo.py configs/lm_dpo_hf.yaml data=pairs.jsonl    one epoch of your own preferences
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
pairs_per_step: 8
loss: sigmoid
beta: 0.1
lr_warmup: 5
lr_decay: cosine

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: manners
  steps: 50
  lr: 1e-4
  eval_every: 25
  save_every: 25
  show_every: 25
