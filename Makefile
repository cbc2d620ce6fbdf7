BIN := .venv/bin
# A new folder for each run, because training resumes from a folder that it has used before.
DIR := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: setup test test-all demo lint

# Always run: the script itself knows what is missing, and returns at once when nothing is.
setup:
	@bash scripts/setup.sh

test: setup
	$(BIN)/python -m pytest

test-all: setup
	$(BIN)/python -m pytest --exhaustive

demo: setup
	$(BIN)/horovodrun -np 2 $(BIN)/python -m hvtrain demo --output_dir "$(DIR)"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
