PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
ASK := --prompt "Why is the sea salty?" --max_new_tokens 60
WORKERS ?= 2
# transformers 4.57, in which the tests open saved models. It borrows torch from the environment.
VERSION_4 = $(dir $(BIN))transformers-4
# Without cached bytecode, each process that a test starts would compile the project again.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: install demo quick test oldest gpu lint docs

install: .venv/.core

demo: .venv/.core
	@echo "Before:"
	$(BIN)/python generate.py --model $(MODEL) $(ASK)
	$(BIN)/python train.py --model $(MODEL) --data examples/pirate.jsonl --output_dir runs/demo --overwrite_output_dir \
		--max_seq_length 256 --global_batch_size 2 --num_train_epochs 2 --learning_rate 3e-4
	@echo "After:"
	$(BIN)/python generate.py --model runs/demo $(ASK)

quick: .venv/.dev $(VERSION_4)/.installed
	$(PYTEST) -m "not (distributed or compile or lengthy)"

test: .venv/.dev $(VERSION_4)/.installed
	$(PYTEST)

# The suite on the oldest versions that pyproject.toml accepts, in an environment of its own.
oldest: .venv-oldest/.dev
	$(MAKE) test BIN=.venv-oldest/bin --assume-old=.venv/.dev

# It installs nothing, and needs no network: it uses .venv if there is one, and else the Python in hand.
gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) tests/gpu_report.py

docs: .venv/.core
	$(BIN)/python -m packtrain flag_reference --output_file docs/flags.md

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

.venv-oldest/.dev: pyproject.toml constraints.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	grep -vE '^(torch|transformers)==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet -c $(@D)/constraints.txt torch==2.11.0 transformers==5.17.0 -e ".[dev]"
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

$(VERSION_4)/.installed: Makefile | .venv/.dev
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	touch $@
