PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test check

demo: .venv/demo.installed
	$(BIN)/tegula bench matmul --quick

test: check
	$(BIN)/pytest -n auto

check: .venv/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# On a GPU, PyTorch brings the peers: cuBLAS and Triton.
.venv/demo.installed: pyproject.toml | $(BIN)/python
	if nvidia-smi -L >/dev/null 2>&1; then $(INSTALL) -e '.[cuda]' torch; else $(INSTALL) -e .; fi
	touch $@

.venv/test.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[test]'
	$(INSTALL) --no-deps liger-kernel==0.8.7 # its dependencies would bring Triton
	touch $@
