PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup demo test bench lock

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml requirements.lock .python-version
	test -x $(BIN)/$(notdir $(PYTHON)) || $(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/whynext demo

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --cov

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed/run.py $(BENCH)
ifdef INVOICES
	$(BIN)/python benchmarks/speed/fits.py --invoices "$(INVOICES)"
endif
ifdef DATA
	$(BIN)/python benchmarks/speed/fits.py --beauty "$(DATA)/beauty"
	$(BIN)/python benchmarks/race/run.py "$(DATA)" ml-100k
	$(BIN)/python benchmarks/race/run.py "$(DATA)" beauty
endif

# PyTorch brings the GPU libraries that suit its build, so they are not pinned.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/python -m pip install --quiet '.[dev]'
	build/lock/bin/python -m pip freeze --exclude whynext | sed -E '/^(nvidia-|cuda-|triton=)/d; s/\+.*//' > requirements.lock
