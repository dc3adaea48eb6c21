# A real gain on a laptop: SmolLM2-135M-Instruct learns to say what a question asks for, in one
# token. Needs the hf extra. The questions are TREC's, labelled by Li and Roth (2002). Fetch and
# convert them once:
#   curl -fL --create-dirs -o 'data/TREC.#1' 'https://raw.githubusercontent.com/harvardnlp/sent-conv-torch/d61ded0/data/raw/TREC.{train,test}'
#   python docs/examples/convert_trec.py data
# Then:
#   python grpo.py configs/grpo_trec.yaml data=data/trec_train.jsonl eval_data=data/trec_test.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The wording matters. GRPO can only strengthen a class that gets sampled, and under this prompt
# "thing" and "description" start level. If one starts far ahead, the other dies: docs/results.md.
prompt_template: "{question}\nIs this asking for a thing, number, place, person, description or abbreviation? The question is asking for a"
chat: false
lora_rank: 16
lora_alpha: 32

steps: 130
prompts_per_step: 8
group_size: 32      # a prompt is computed once, so one-token completions are nearly free
max_new_tokens: 1
temperature: 1.3    # keeps the less likely classes in play for longer
lr: 3e-4
lr_warmup: 20
lr_decay: linear
micro_batch: 256
sample_batch: 256

eval_temperature: 0
eval_every: 65
show_every: 0
