# Each target sets up .venv by itself. ARGS goes to the command: make demo ARGS="--tokens 4"
PYTHON ?= python3
SETUP = $(PYTHON) scripts/bootstrap.py
RUN = .venv/bin/python -m
PYTEST = OMP_NUM_THREADS=1 $(RUN) pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-exhaustive test-vllm lint docs

demo:
	@$(SETUP) models
	@$(RUN) gemmcore demo $(ARGS)

test:
	@$(SETUP) test
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-exhaustive:
	@$(SETUP) test
	$(PYTEST) -m exhaustive $(ARGS)

test-vllm:
	@$(SETUP) test
	@.venv/bin/python scripts/bootstrap_vllm.py
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= .venv-vllm/bin/python -m pytest -n 2 --dist loadfile tests/serving $(ARGS)

lint:
	@$(SETUP) lint models plot
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	.venv/bin/python -c "from importlinter.cli import lint_imports_command as run; run()"
	.venv/bin/python -c "import clang_format; clang_format.clang_format()" --dry-run --Werror $(wildcard csrc_*/*.* csrc_*/*/*.* gemmcore/jit/*.h examples/*/*.hip examples/*/*/*.cu)
	$(RUN) gemmcore docs --check
	.venv/bin/python scripts/api_reference.py --check

docs:
	@$(SETUP) models docs
	$(RUN) gemmcore docs
	.venv/bin/python scripts/api_reference.py
