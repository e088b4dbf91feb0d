PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo serve standalone test test-gpu lint generated screenshots dist lock offline bench soak fuzz

demo: .venv/installed
	$(BIN)/otelproc demo

serve: .venv/installed
	$(BIN)/otelproc demo --serve

standalone: .venv/installed
	@echo "The pages will be at http://localhost:9465/"
	$(BIN)/otelproc run --config config/standalone.yaml

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

test-gpu: .venv/installed-dev
	$(BIN)/pytest tests/hardware

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict otelproc receivers exporters
	$(BIN)/lint-imports --no-cache

generated: .venv/installed-dev
	$(BIN)/python tools/dashboards.py
	$(BIN)/python tools/reference.py
	$(BIN)/python tools/idle_alert.py

screenshots: .venv/installed-dev
	$(BIN)/python tools/screenshots.py build/screenshots

dist: .venv/installed-dev
	$(BIN)/uv build

lock: .venv/installed-dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.14 --generate-hashes --extra nvml \
		--no-header --no-annotate pyproject.toml >requirements.lock

offline: .venv/installed
	tools/wheelhouse

bench: .venv/installed-dev
	$(BIN)/python benchmarks/side_by_side.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/reload.py
	$(BIN)/python benchmarks/polling.py
	$(BIN)/python benchmarks/discovery.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/pages.py
	$(BIN)/python benchmarks/import_runs.py
	$(BIN)/python benchmarks/past_usage.py
	$(BIN)/python benchmarks/sources.py
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/device_order.py

soak: .venv/installed-dev
	$(BIN)/python benchmarks/soak.py gpu usage health

fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python benchmarks/fuzz.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[nvml]' --group dev
	touch $@
