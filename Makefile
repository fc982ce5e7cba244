# Every target sets up what it needs under .venv. Any python3 will do: it only installs uv, which finds or downloads
# the Python that .python-version names.
CUDA ?= 13
# What `bench` times, and the maximum number of faces in a frame, which MediaPipe has to be told.
VIDEOS ?= demo/astronaut.mp4
FACES ?= 1
# The clip from which `bench` makes the inputs of the other commands.
CLIP ?= demo/astronaut.mp4

PYTHON_VERSION := $(shell cat .python-version)
UV := .uv/bin/uv
BIN := .venv/bin
# A separate environment, because the CUDA 12 extra needs an older torch than constraints.txt pins.
GPU_VENV := .venv/cuda$(CUDA)

# Only what is imported gets compiled, and only once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint wheel-check lock overlay bench gpu-check

demo: .venv/installed
	$(BIN)/facetrail run demo/astronaut.mp4 -o out/

test: .venv/installed-dev
	$(BIN)/facetrail run demo/ -o .venv/out --overwrite --quiet  # compiles the kernels once, for all
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The wheel with only the libraries that it requires, at their latest releases.
wheel-check: $(UV)
	.ci/wheel-check $(abspath $(UV)) $(PYTHON_VERSION)

# Pin the latest release of every library for development and CI.
lock: $(UV)
	$(UV) pip compile pyproject.toml --extra dev --extra cuda13 --universal --upgrade --no-annotate --quiet \
	--custom-compile-command 'make lock' --output-file constraints.txt

overlay: .venv/installed
	$(BIN)/facetrail render demo/astronaut.mp4 -o - \
	| ffmpeg -v error -y -i - -vf 'select=not(mod(n\,18)),tile=3x1' -frames:v 1 -q:v 3 docs/overlay.jpg

bench: .venv/installed-dev .venv/mediapipe/installed
	$(BIN)/facetrail bench $(VIDEOS)
	.venv/mediapipe/bin/python benchmarks/mediapipe_speed.py --faces $(FACES) $(VIDEOS)
	$(BIN)/python benchmarks/ways_in.py $(CLIP)
	$(BIN)/python benchmarks/training_speed.py

gpu-check: $(GPU_VENV)/installed
	FACETRAIL_REQUIRE_GPU=1 $(GPU_VENV)/bin/pytest -k gpu
	$(GPU_VENV)/bin/facetrail doctor
	$(GPU_VENV)/bin/facetrail run demo/ -o $(GPU_VENV)/out --overwrite --device cpu  # compiles the CPU's kernels
	$(GPU_VENV)/bin/python benchmarks/gpu_targets.py
	$(GPU_VENV)/bin/python benchmarks/training_speed.py

$(UV):
	python3 -m venv --clear .uv
	.uv/bin/pip install --quiet uv

.venv/created: .python-version | $(UV)
	@$(UV) venv --clear --python $(PYTHON_VERSION) .venv || { \
	echo "facetrail needs Python $(PYTHON_VERSION). Install it with 'uv python install $(PYTHON_VERSION)'," \
	"'pyenv install $(PYTHON_VERSION)' or your system's package manager, and run make again." >&2; exit 1; }
	touch $@

.venv/installed: pyproject.toml constraints.txt .venv/created
	$(UV) pip install --python .venv --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(UV) pip install --python .venv --constraint constraints.txt --editable '.[dev]'
	touch $@

# MediaPipe 0.10.21, the fastest of its releases, needs Python 3.12 or older.
.venv/mediapipe/installed: .venv/created
	$(UV) venv --clear --no-project --python 3.12 .venv/mediapipe
	$(UV) pip install --python .venv/mediapipe mediapipe==0.10.21 av
	touch $@

$(GPU_VENV)/installed: pyproject.toml .venv/created
	$(UV) venv --clear --python $(PYTHON_VERSION) $(GPU_VENV)
	$(UV) pip install --python $(GPU_VENV) --editable '.[dev,cuda$(CUDA)]'
	touch $@
