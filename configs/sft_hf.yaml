# SFT on a real model: SmolLM2-135M-Instruct learns to spell numbers, and say nothing else. Needs the hf extra.
#   python sft.py configs/sft_hf.yaml
#   python sft.py configs/sft_hf.yaml data=chats.jsonl epochs=2    your own rows
model: HuggingFaceTB/SmolLM2-135M-Instruct
task: spelling
lora_rank: 16
lora_alpha: 32

steps: 30
rows_per_step: 8
lr: 3e-4
lr_warmup: 3
lr_decay: cosine

eval_every: 15
eval_size: 64
save_every: 15
show_every: 15
