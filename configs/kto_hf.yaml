# KTO on a real model: SmolLM2-135M-Instruct learns from kind and rude replies, one at a time. Needs the hf extra.
#   python kto.py configs/kto_hf.yaml
#   python kto.py configs/kto_hf.yaml data=thumbs.jsonl    one epoch of rows of prompt, completion and label
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
rows_per_step: 16
beta: 0.1
lr_warmup: 5
lr_decay: cosine

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: manners
  steps: 30
  lr: 1e-4
  eval_every: 15
  save_every: 15
  show_every: 15
