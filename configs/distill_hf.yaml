# SmolLM2-135M-Instruct learns from the 360M model how to answer small sums. Needs the hf extra.
#   python distill.py configs/distill_hf.yaml
#   python distill.py configs/distill_hf.yaml data=prompts.jsonl    on your own prompts
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
lora_alpha: 32
teacher: HuggingFaceTB/SmolLM2-360M-Instruct

# The demo. With `data`, this section is left out, and the defaults for such a job apply.
without_data:
  task: sums
  rewards: {last_number: 1}    # only measured
  steps: 24
  prompts_per_step: 4
  group_size: 4
  max_new_tokens: 24
  lr: 3e-4
  eval_samples: 4
  eval_every: 24
  show_every: 12
