BIN := .venv/bin
# A new folder for each run, because training resumes from a folder that it has used before.
DIR := runs/demo-$(shell date +%Y%m%d-%H%M%S)
# Whole files at a time, because many tests of a file share one job's results.
IN_PARALLEL := --maxprocesses 4 --dist loadfile
PYTEST := $(BIN)/python -m pytest $(IN_PARALLEL) --numprocesses auto
CUDA_WORKERS := auto
COMPOSE := docker compose

.PHONY: setup setup-cuda test test-cuda test-all test-gpu accidents demo bench lint image lint-docker

# Always run: the script itself knows what is missing, and returns at once when nothing is.
setup:
	@bash scripts/setup.sh

test: setup
	$(PYTEST)

setup-cuda: setup
	$(BIN)/python tests/cuda/build.py

# The GPU tests, on a stand-in for the cards.
test-cuda: setup-cuda
	.venv/cuda/bin/python -m pytest $(IN_PARALLEL) --numprocesses $(CUDA_WORKERS) -m gpu

test-all: setup
	$(PYTEST) --exhaustive

test-gpu: setup
	@bash scripts/test_gpu.sh

accidents: setup
	$(BIN)/python -m pytest --exhaustive tests/training/test_accidents.py

demo: setup
	$(BIN)/horovodrun -np 2 $(BIN)/python -m hvtrain demo --output_dir "$(DIR)"

bench: setup
	$(BIN)/python -m benchmarks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root, buildah and debootstrap, and no Docker engine.
image:
	bash scripts/check_image.sh $(BUILD_FLAGS)

lint-docker:
	hadolint docker/Dockerfile.cpu docker/Dockerfile.cuda
	shellcheck docker/*.sh scripts/*.sh
	OUTPUT=. SSH_KEY=key $(COMPOSE) --file docker/compose.yaml config --quiet
	OUTPUT=. SSH_KEY=key $(COMPOSE) --file docker/compose.yaml --file docker/compose.gpu.yaml \
		config --quiet
