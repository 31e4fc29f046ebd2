# Every target installs what it needs into .venv, at the versions in uv.lock.

# PYTHON only installs uv, if uv is not on PATH. uv selects the interpreter by .python-version.
PYTHON ?= python3
LOCAL_UV := .tools/uv/bin/uv
UV ?= $(or $(shell command -v uv),$(LOCAL_UV))
UV_REQUIREMENT := uv>=0.14.1
PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
export PATH := $(CURDIR)/.tools/bin:$(PATH)
export UV_PROJECT_ENVIRONMENT := .venv

# Only a GPU needs torch, which [server] adds to [cpu].
NVIDIA_GPU ?= $(or $(wildcard /dev/nvidiactl),$(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'))
DEMO_EXTRAS = $(if $(NVIDIA_GPU),server,cpu)
# A video with no boxes needs the detector.
DEMO_EXTRAS += $(if $(VIDEO),$(if $(BOXES),,detect))

.PHONY: demo test lint format gpu-check deploy-check drills graphs lock proto setup tools interpreter

# --inexact keeps the packages that other targets installed.
demo: interpreter
	$(UV) sync --frozen --inexact --no-dev $(addprefix --extra=,$(DEMO_EXTRAS))
	$(BIN)/siamfast demo $(if $(VIDEO),"$(VIDEO)") $(foreach box,$(BOXES),--box=$(box))

test: setup
	$(BIN)/pytest $(ARGS)

lint: setup
	$(UV) lock --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check --json out/gpu-check.json $(ARGS)

deploy-check: setup tools
	$(BIN)/pytest tests/deploy tests/server/test_access.py $(ARGS)

drills: setup tools
	$(BIN)/python -m benchmarks.drills $(ARGS)

graphs: setup
	$(BIN)/python -m siamfast_model.runtime.backends.onnx.graph_cache

# Run after a change to the dependencies. ARGS=--upgrade selects the latest releases.
lock: interpreter
	$(UV) lock $(ARGS)

proto: interpreter
	UV="$(UV)" proto/generate.sh

setup: interpreter
	$(UV) sync --frozen --inexact

tools: .tools/stamp

.tools/stamp: deploy/install-tools.sh
	deploy/install-tools.sh .tools
	touch $@

interpreter: $(filter $(LOCAL_UV),$(UV))
	@$(UV) python find --quiet >/dev/null || $(UV) python install --no-bin || { \
	    echo "Install Python $(PYTHON_VERSION) as python$(PYTHON_VERSION) on PATH, and run make again." >&2; \
	    exit 1; }

# Debian's python3 can have either venv or pip without the other. The commands run outside the
# checkout, where pyenv's python3 would fail if it lacks the version in .python-version.
$(LOCAL_UV):
	@prefix="$(CURDIR)/.tools/uv"; cd /; \
	{ $(PYTHON) -m venv --clear "$$prefix" >/dev/null \
	    && "$$prefix/bin/python" -m pip install --quiet "$(UV_REQUIREMENT)"; } \
	|| $(PYTHON) -m pip install --quiet --upgrade --target "$$prefix" "$(UV_REQUIREMENT)" \
	|| { echo "Install uv (https://docs.astral.sh/uv/), and run make again." >&2; exit 1; }
