# QLoRA: SFT of an 8B model on one GPU of 16 GB. NOT RUN: the memory below is arithmetic.
# Needs the bitsandbytes extra.
#   python sft.py configs/sft_qlora_8b.yaml data=chats.jsonl
#
#   6.95B weights in 4 bits, with a float32 scale for every 64       3.9 GB
#   the embedding and the head, 1.24B weights in bfloat16            2.5 GB, or 5.0 on a T4
#   44M of LoRA, with gradients and Adam's state, 16 bytes each      0.7 GB
#   2,048 tokens: the input of each of 36 blocks, and one block      1.2 GB, or 2.4 on a T4
#   in all                                                           8.3 GB, or 12 on a T4
model: Qwen/Qwen3-8B
quantize: nf4
lora_rank: 16
lora_alpha: 32
activation_checkpointing: true
max_length: 2048    # a longer row is cut. Each further 1,000 tokens take 0.6 GB, or 1.2 on a T4
micro_tokens: 2048

rows_per_step: 16
lr: 2e-4
lr_warmup: 10
lr_decay: cosine
