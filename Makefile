BIN := .venv/bin
TOOLS := $(CURDIR)/.venv/bootstrap
UV := "$(TOOLS)/bin/uv"

.PHONY: setup test demo bench

setup: .venv/installed

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

demo: setup
	$(BIN)/bma-pp models/demo.py --report build/report.html

# BENCH="evidence --quick" runs part of it. The `subsets` benchmark needs R with BMS.
bench: setup
	$(UV) pip install -q --python $(BIN)/python --group bench
	$(BIN)/python -m benchmarks $(BENCH)

# Any Python can hold uv, which then finds or fetches the one in .python-version. It is called from
# outside this folder, where pyenv would insist on that version.
.venv/installed: pyproject.toml .python-version
	cd / && python3 -m venv "$(TOOLS)"
	"$(TOOLS)/bin/pip" install -q --disable-pip-version-check "uv>=0.7"
	$(UV) venv -q --seed --allow-existing .venv
	$(UV) pip install -q --python $(BIN)/python --compile-bytecode -e ".[dask,plotly,sklearn]" --group dev
	touch $@
