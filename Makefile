PYTHON ?= python3
BIN := .venv/bin
SERVING := .venv/.serving
READY := .venv/.installed
MODEL_TESTS := $(addprefix tests/stages/,nn personaplex minicpmo qwen3_tts qwen_omni)
FAULT_TESTS := $(addprefix tests/,faults fuzz pipeline/test_lifetime.py recording/test_hostile.py)

# Many images set this. Each of the servers that the tests start would then compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install serve test test-models test-web test-parity test-slow test-slow-runtime test-slow-cascade
.PHONY: test-install test-interop test-vllm test-ray test-webrtc fuzz soak lint bench
.PHONY: test-faults test-gpu-ready gpu gpu-wheels

install: $(READY)

$(SERVING): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "duplex needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(READY): $(SERVING)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The parity tests' references. Their pins would hold torch back, and they run without them.
# qwen-tts needs transformers 4, so it has a folder of its own, which only a child process reads.
QWEN_TTS := tests/parity/qwen-tts-requirements.txt
.venv/.references: $(READY) $(QWEN_TTS)
	$(BIN)/pip install --quiet --no-deps moshi==0.2.13 minicpmo-utils==1.0.6
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/qwen-tts --requirement $(QWEN_TTS)
	touch $@

serve: $(SERVING)
	$(BIN)/duplex serve $(ARGS)

test: .venv/.references
	$(BIN)/pytest $(addprefix --ignore ,$(MODEL_TESTS) $(FAULT_TESTS) tests/web tests/webrtc tests/parity) $(ARGS)

test-faults: $(READY)
	$(BIN)/pytest $(FAULT_TESTS) $(ARGS)

test-models: .venv/.references
	$(BIN)/pytest $(MODEL_TESTS) $(ARGS)

test-web: $(READY)
	$(BIN)/pytest tests/web $(ARGS)

test-parity: .venv/.references
	$(BIN)/pytest -m '' tests/parity $(ARGS)

# Whatever is too slow for `make test` and has no other target.
test-slow: test-slow-runtime test-slow-cascade

test-slow-runtime: .venv/.references
	$(BIN)/pytest -m slow $(addprefix --ignore tests/,e2e gpu parity ray vllm webrtc) $(ARGS)

test-slow-cascade: $(READY)
	$(BIN)/pytest -m slow tests/e2e --ignore tests/e2e/test_install.py $(ARGS)

test-install: $(READY)
	$(BIN)/pytest -m slow tests/e2e/test_install.py

# The clients have an environment of their own, as their pins clash with ours.
.interop/.installed: tests/interop/requirements.txt
	$(PYTHON) -m venv .interop
	.interop/bin/pip install --quiet --no-deps --requirement $<
	touch $@

test-interop: $(READY) .interop/.installed
	.interop/bin/pytest tests/interop $(ARGS)

# So has vLLM, with a community build that needs no GPU.
.vllm/.installed: tests/vllm/requirements.txt pyproject.toml
	$(PYTHON) -m venv .vllm
	.vllm/bin/pip install --quiet --no-deps --requirement $<
	.vllm/bin/pip install --quiet --no-warn-conflicts --editable .
	cp tests/vllm/*.pth .vllm/lib/*/site-packages/
	touch $@

test-vllm: .vllm/.installed
	.vllm/bin/pytest -m slow tests/vllm $(ARGS)

.venv/.ray: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[ray]'
	touch $@

test-ray: .venv/.ray
	tests/ray/loopback-only $(BIN)/pytest -m slow tests/ray $(ARGS)

# The package ships a bundle for browsers, so nothing that it depends on is needed.
.venv/agents-realtime/package:
	mkdir -p $(@D)
	cd $(@D) && tar xzf "$$(npm pack --silent @openai/agents-realtime@0.20.0)"

test-webrtc: $(READY) .venv/agents-realtime/package
	tests/support/loopback-only $(BIN)/pytest -m slow tests/webrtc $(ARGS)

# Triton is a large download, and vLLM's environment has it already.
test-gpu-ready: .venv/.references .vllm/.installed
	$(BIN)/pytest -m slow tests/gpu --ignore tests/gpu/test_int8_kernel.py $(ARGS)
	TRITON_INTERPRET=1 .vllm/bin/pytest -m slow tests/gpu/test_int8_kernel.py

# These two need no .venv. GPU_PYTHON is the version on the GPU's machine, which is x86-64 Linux.
GPU_PYTHON ?= 3.12

gpu-wheels:
	rm -rf .gpu/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(foreach tag,_2_28 _2_27 2014,--platform manylinux$(tag)_x86_64) --dest .gpu/wheels \
		--constraint constraints.txt --requirement benchmarks/gpu/requirements.txt
	@size=$$(du -sm .gpu/wheels | cut -f1); echo "$$size MiB, of at most 55"; test $$size -le 55

gpu:
	@test -d .gpu/wheels || { echo "run make gpu-wheels first, and bring .gpu/wheels here"; exit 1; }
	rm -rf .gpu/site
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target .gpu/site .gpu/wheels/*.whl
	PYTHONPATH=stages:.gpu/site $(PYTHON) -m benchmarks.gpu $(ARGS)

fuzz: $(READY)
	FUZZ_SCALE=50 $(BIN)/pytest tests/fuzz $(ARGS)

soak: $(READY)
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.references .venv/.ray
	$(BIN)/python -m benchmarks.peer.install
	$(BIN)/python -m benchmarks.hop
	$(BIN)/python -m benchmarks.decoder
	$(BIN)/python -m benchmarks.context_parallel
	$(BIN)/python -m benchmarks.mimi
	$(BIN)/python -m benchmarks.moshi_lm
	$(BIN)/python -m benchmarks.kv_int8
	$(BIN)/python -m benchmarks.code2wav
	$(BIN)/python -m benchmarks.minicpmo
	$(BIN)/python -m benchmarks.qwen3_tts
	$(BIN)/python -m benchmarks.qwen3_omni
	$(BIN)/python -m benchmarks.recognition
	$(BIN)/python -m benchmarks.synthesis
	$(BIN)/python -m benchmarks.spoken_text
	$(BIN)/python -m benchmarks.turn_taking
	$(BIN)/python -m benchmarks.dictation
	$(BIN)/python -m benchmarks.rooms
	$(BIN)/python -m benchmarks.runtime
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.sleep
	$(BIN)/python -m benchmarks.race
	tests/ray/loopback-only $(BIN)/python -m benchmarks.ray_hop
	tests/support/loopback-only $(BIN)/python -m benchmarks.webrtc
