# Every target sets up .venv by itself. TORCH picks a build, as in: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
BIN = .venv/bin

.PHONY: demo test quick lint bench results gpu-check gpu-bench

demo: .venv/.base
	$(BIN)/python -m pip install --quiet -e ".[hf]"
	$(BIN)/python sft.py model=HuggingFaceTB/SmolLM2-135M-Instruct data=docs/examples/times.csv \
		system_prompt="Convert to 24-hour time." lora_rank=16 lr=1e-3 out_dir=runs/times
	$(BIN)/python sft.py runs/times mode=sample prompt="quarter after nine in the evening" max_new_tokens=16 weights=base
	$(BIN)/python sft.py runs/times mode=sample prompt="quarter after nine in the evening"

test: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal

quick: .venv/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m bench.speed
	$(BIN)/python -m bench.scoring
	$(BIN)/python -m bench.scaling
	$(BIN)/python -m bench.large_data
	$(BIN)/python -m bench.kept_bytes

results: .venv/.dev
	$(BIN)/python -m bench.results
	$(BIN)/python -m bench.comparisons
	$(BIN)/python -m bench.controller

gpu-check: .venv/.base
	$(BIN)/python -m pip install --quiet -e ".[hf,bitsandbytes]"
	$(BIN)/python -m bench.gpu_check

gpu-bench: .venv/.dev
	$(BIN)/python -m bench.gpu_bench

.venv/.base: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install "$(TORCH)" -r requirements.txt
	touch $@

.venv/.dev: .venv/.base pyproject.toml
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@
