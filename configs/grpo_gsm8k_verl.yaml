# verl's GRPO recipe for GSM8K, on Qwen2.5-1.5B. NOT RUN: the memory below is arithmetic.
# Needs the hf and datasets extras.
#   torchrun --nproc_per_node=8 grpo.py configs/grpo_gsm8k_verl.yaml
#
#   1.54B float32 weights, their gradients and Adam's state, 16 bytes each      25 GB on each GPU
#   the reference, in float32                                                    6 GB
#   the sampler's copy, in bfloat16                                              3 GB
#   a KV cache for 640 completions of 1,200 tokens, 29 kB a token               22 GB, in turns if need be
#
# So it suits GPUs of 80 GB. For 40 GB, shard=true cuts the first two lines to 4 GB.
# Unlike verl's, the reward also accepts an answer that is stated in another way than after "####".
model: Qwen/Qwen2.5-1.5B-Instruct
data: hub:openai/gsm8k:main:train
eval_data: hub:openai/gsm8k:main:test
prompt_template: '{question} Let''s think step by step and output the final answer after "####".'
rewards: {answer: 1.0}

epochs: 15
prompts_per_step: 1024    # verl's train_batch_size
minibatches: 4            # its ppo_mini_batch_size of 256
group_size: 5
max_new_tokens: 1024
lr: 1e-6
weight_decay: 0.01
beta: 0.001

eval_temperature: 0
eval_every: 5
save_every: 20
