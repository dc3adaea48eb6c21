# SFT on a real model: SmolLM2-135M-Instruct learns to spell numbers, and say nothing else. Needs the hf extra.
#   python sft.py configs/sft_hf.yaml
#   python sft.py configs/sft_hf.yaml data=chats.jsonl    one epoch of your own rows
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
rows_per_step: 8
lr_warmup: 3
lr_decay: cosine

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: spelling
  steps: 30
  lr: 3e-4
  eval_every: 15
  eval_size: 64
  save_every: 15
  show_every: 15
