PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test check neon lowest

demo: .venv/demo.installed
	$(BIN)/tegula bench matmul fused --quick

test: check
	$(BIN)/pytest -n auto

check: .venv/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The language's tests on ARM64 code. It needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
neon: .venv/test.installed
	$(BIN)/pytest -n auto --backends neon -k neon tests/language

# The oldest version of each dependency that pyproject.toml allows, on the tests that touch them and need no PyTorch.
LOWEST ?= build/lowest
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -r pyproject.toml \
		--extra cuda12 --extra plot --extra lowest
	$(LOWEST)/bin/pytest --backends cpu tests/test_requirements.py tests/test_cli.py tests/bench/test_session.py \
		tests/driver/cuda/test_device.py tests/driver/cuda/test_nvrtc.py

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
