# SmolLM2-135M-Instruct learns to score kind replies above rude ones. Needs the hf extra.
#   python reward_model.py configs/reward_model_hf.yaml
#   python reward_model.py configs/reward_model_hf.yaml data=pairs.jsonl    one epoch of your own preferences
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
pairs_per_step: 8
lr_warmup: 5
lr_decay: cosine

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: manners
  steps: 30
  eval_every: 15
  save_every: 15
  show_every: 15
