# Teach SmolLM2 to call tools: see docs/tool_calls.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: template.jinja
data: [chats.jsonl, requests.jsonl]
eval_data: held_out.jsonl
lora_rank: 16
rows_per_step: 4
lr_decay: linear
max_new_tokens: 48
