PYTHON ?= python3
VENV ?= .venv
FULL_SIZE_OPTIONS ?= --neighbour --peer
WINDOWS_TESTS ?= tests/windows tests/launch/test_spawn.py tests/test_fault_table.py::test_check \
	'tests/test_fault_table.py::test_profile[ExitOnBadSample]' \
	'tests/test_fault_table.py::test_profile[SlowToFeed-StaleEpoch]' \
	tests/watch/test_watch.py::test_a_trainer_that_is_blocked_on_its_output_is_named_and_never_stopped
# What `make faults` runs: all, the number of one share, or auto for this commit's share.
SHARE ?= all
BIN := $(VENV)/bin
# Most tests wait on child processes, so three at a time suit two cores.
TEST_JOBS ?= 3
# Keep bytecode, or each of those processes would compile the tests again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n $(TEST_JOBS) --dist worksteal

.PHONY: install demo test test-slow faults lint bench gpu-check windows-check

$(VENV)/.demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[vision]'
	touch $@

$(VENV)/.dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[vision,timm,hf,lightning,dev]'
	touch $(VENV)/.demo $@

# Trials cannot keep bytecode under the write guard, so compile first: on all cores, which pip does not do,
# and without the third that no test imports. Some packages ship files that do not compile.
$(VENV)/.compiled: $(VENV)/.dev
	$(BIN)/python -m compileall -qq -j0 -x '/tests/|/mypyc?/|/transformers/models/(?!auto/|bert/)\w+/' $(VENV)/lib || true
	touch $@

install: $(VENV)/.compiled
	$(BIN)/python -m compileall -q autotune tests/lab

demo: $(VENV)/.demo
	$(BIN)/dltune profile --config configs/demo.yaml

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m 'slow and not faults'

faults: install
	$(PYTEST) -m '' --faults=$(SHARE)

# Needs Wine and micromamba: see tests/lab/windows-python.
windows-check:
	tests/lab/windows-python benchmarks/spawned_pick.py
	tests/lab/windows-python -m pytest -n $(TEST_JOBS) --dist worksteal -m '' -rs $(WINDOWS_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --follow-imports silent \
		autotune/*/system/windows.py autotune/wire/kernel32.py autotune/wire/appending.py

# The peers go into an environment of their own, which borrows everything else from $(VENV).
$(VENV)-bench/.ready: $(VENV)/.demo
	$(BIN)/python -m venv $(VENV)-bench
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
		> "$$($(VENV)-bench/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(VENV)-bench/bin/python -m pip install --quiet loadtune==0.3.0 train-doctor==0.2.0 traceml-ai==0.5.0
	touch $@

bench: $(VENV)-bench/.ready install
	$(VENV)-bench/bin/python benchmarks/compare.py $(BENCH_OPTIONS)
	$(VENV)-bench/bin/python benchmarks/at_full_size.py $(FULL_SIZE_OPTIONS)
	$(BIN)/python benchmarks/on_whole_jobs.py
	$(BIN)/python benchmarks/adapting.py
	$(VENV)-bench/bin/python benchmarks/overheads.py
	$(VENV)-bench/bin/python benchmarks/watching.py --peer
	$(BIN)/python benchmarks/guarded_reads.py
	$(VENV)-bench/bin/python benchmarks/advice.py
	$(VENV)-bench/bin/python benchmarks/advice.py --cores
	$(VENV)-bench/bin/python benchmarks/advice.py --simulated 100
	$(VENV)-bench/bin/python benchmarks/simulation.py
	$(VENV)-bench/bin/python benchmarks/lengths.py

# Runs in the current environment, so that it tests the torch that is already set up for the GPU.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(GPU_CHECK_OPTIONS)
