PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# A student's environment is the smaller one, without the grading and testing tools.
STUDENT_READY := $(VENV)/.student
READY := $(VENV)/.ready
DEVICE ?= cpu
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 TQDM_DISABLE=1 $(BIN)/python -m pytest -n 2 --dist worksteal --device $(DEVICE)

.PHONY: demo setup test test-slow lint bench calibrate

demo: $(STUDENT_READY)
	mkdir -p build
	$(BIN)/steadfit fit src/steadfit/datasets/files/hogg2010.csv \
		--x x --y y --yerr sigma_y --outliers --plot build/demo.png
	@echo "The figure is build/demo.png."

setup: $(READY)

$(STUDENT_READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[course]"
	touch $@

$(READY): $(STUDENT_READY)
	$(INSTALL) --editable ".[test]"
	touch $@

$(VENV)/.bench: $(READY)
	$(INSTALL) --editable ".[bench]"
	touch $@

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# One after another: each needs the machine to itself.
BENCHMARKS ?= posterior regression estimates sweep lines calls waterfall flagging reading command
bench: $(VENV)/.bench
	for name in $(BENCHMARKS); do TQDM_DISABLE=1 $(BIN)/python benchmarks/$$name.py || exit 1; done

calibrate: $(READY)
	TQDM_DISABLE=1 $(BIN)/python tests/calibration.py

include lectures/targets.mk homework/targets.mk
