PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/marl/v1/*.proto)
DEMO := mpe/simple_spread-v4 --kw N=2 --kw continuous_actions=true

# Tests compile no package, and from Python 3.14 on neither Box2D nor grpcio-tools 1.68.1 has a wheel.
before_3_14 = $(shell $(1) -c 'import sys; sys.exit(sys.version_info >= (3, 14))' 2>/dev/null && echo $(1))
WITH_SISL := ,sisl
FAMILIES = classic,butterfly,atari,envpool,magent2,mujoco,openspiel,vmas$(if $(call before_3_14,$(PYTHON)),$(WITH_SISL))
PROTOC_PYTHON := $(or $(call before_3_14,$(PYTHON)), \
  $(firstword $(foreach minor,13 12 11,$(call before_3_14,python3.$(minor)))))
NO_PROTOC := the protocol's generator needs Python 3.11, 3.12 or 3.13 on PATH

# What `make check` leaves out: tests that start commands, a browser or a compiler, or wait on clocks.
SLOW := e2e benchmarks docs/test_pages.py marl/learners/test_compile.py marl/ratings/test_coverage.py \
  server/envs/test_upstream.py server/matches/test_faults.py server/rpc/test_limits.py \
  server/web/test_pages.py

# What `make test-lowest` runs in the light install, and what it leaves out in the whole: tests of the
# manual, the benchmarks, Ray and other libraries, whose tools need newer versions.
SHARED := wire replay test_actions.py test_description.py test_references.py test_rows.py test_spaces.py
NOT_LOWEST := docs benchmarks e2e/test_ray.py e2e/test_sb3.py
# torch 2.4 compiles TD3 to the same weights, but in four graphs where this test allows three.
TD3_GRAPHS := tests/marl/learners/test_compile.py::test_a_compiled_learner_learns_the_same_and_its_checkpoint_loads_without[td3]

.PHONY: demo check jaxmarl test test-lowest bench scores lint api proto freeze clients node cpp test-node test-cpp

demo: .venv/installed
	@echo "Before: two agents that act at random"
	$(BIN)/marl eval $(DEMO) --seat '*=random'
	@echo "After: two DDPG learners that share one table"
	$(BIN)/marl train $(DEMO) --algo ddpg --steps 40000

check: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet $(SLOW:%=--ignore tests/%)

# Compiled first, since tests start hundreds of processes, which may not be allowed to write bytecode.
# OpenBLAS's threads would spin against the other tests.
test: lint test-node test-cpp .venv-jaxmarl/installed
	$(BIN)/python -m compileall -q marl server clients/python clients/arena
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The lowest versions that each pyproject.toml declares, on Python 3.11. It downloads 3 GB.
test-lowest: .venv-lowest/installed .venv-lowest-client/installed
	.venv-lowest-client/bin/pytest --quiet --noconftest $(SHARED:%=tests/marl/%) \
	  tests/client/test_onnx_agent.py
	.venv-lowest/bin/marl check --agent 'cmd:.venv-lowest-client/bin/python -I -m marl_client random'
	.venv-lowest/bin/marl check --kw id=CartPole-v1 \
	  'cmd:.venv-lowest-client/bin/python -I -m marl_client.simulator gymnasium:make'
	.venv-lowest/bin/tensorboard --version
	.venv-lowest/bin/pytest --numprocesses 2 --dist worksteal --quiet $(NOT_LOWEST:%=--ignore tests/%) \
	  --deselect '$(TD3_GRAPHS)'

clients: node cpp

node:
	cd clients/node && npm ci --no-audit --no-fund && npm run build

cpp:
	cmake -S clients/cpp -B clients/cpp/build $(CMAKE_FLAGS)
	cmake --build clients/cpp/build

ifeq ($(shell command -v npm),)
test-node:
	@echo "Skipped the Node client: npm is not installed"
else
test-node: node
	cd clients/node && npm run lint && npm test
endif

HAS_CPP := $(shell { command -v cmake && command -v clang-format && pkg-config grpc++; } >/dev/null 2>&1 && echo yes)
ifeq ($(HAS_CPP),)
test-cpp:
	@echo "Skipped the C++ client: clients/cpp/README.md lists what it needs"
else
test-cpp: CMAKE_FLAGS = -DMARL_WERROR=ON
test-cpp: cpp
	cmake --build clients/cpp/build --target lint
	ctest --test-dir clients/cpp/build --output-on-failure
endif

bench: .venv/installed-bench .venv-jaxmarl/installed
	$(BIN)/python -m benchmarks.speed --write

scores: .venv/installed-dev .venv-jaxmarl/installed
	$(BIN)/python -m benchmarks.scores

lint: .venv/installed-dev $(if $(PROTOC_PYTHON),.venv-protoc/installed)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against proto/released.binpb
ifeq ($(PROTOC_PYTHON),)
	@echo "Skipped checking marl/v1: $(NO_PROTOC)"
else
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call generate,$$fresh) && \
	  diff -r -x __pycache__ -x __init__.py marl/v1 $$fresh/marl/v1 || \
	  { echo "marl/v1 is out of date: run 'make proto'"; exit 1; }
endif

api: .venv/installed-dev
	$(BIN)/python -m tests.docs.api

proto: .venv-protoc/installed
	$(call generate,.)

# Promises today's protocol and public names to every later version.
freeze: lint
	$(BIN)/buf build proto --exclude-source-info --output proto/released.binpb
	$(BIN)/python -m tests.compatibility.surface

generate = PATH="$(CURDIR)/.venv-protoc/bin:$$PATH" python -m grpc_tools.protoc -I proto \
  --python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt torch -e .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt torch -e '.[$(FAMILIES),ray,dev]'
	@touch $@ .venv/installed

.venv/installed-bench: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints.txt torch -e '.[classic,envpool,vmas,bench]'
	@touch $@ .venv/installed

# JaxMARL needs an older Gymnasium than the one that is tested. Its envs run here, as simulators.
jaxmarl: .venv-jaxmarl/installed

.venv-jaxmarl/installed: clients/python/pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-jaxmarl
	.venv-jaxmarl/bin/pip install --quiet imageio $$(grep ^jaxmarl constraints.txt) -e clients/python
	@touch $@

# A new environment, in which each NAME>=VERSION of the first prerequisite is held to that version.
define lowest_environment
	$(PYTHON) -m venv --clear $(@D)
	sed -nE 's/^  "([^"]+)>=([^";]+).*/\1==\2/p' $< > $(@D)/lowest.txt
endef

.venv-lowest/installed: pyproject.toml
	$(lowest_environment)
	$(@D)/bin/pip install --quiet -c $(@D)/lowest.txt -e '.[$(FAMILIES),test]'
	@touch $@

.venv-lowest-client/installed: clients/python/pyproject.toml
	$(lowest_environment)
	$(@D)/bin/pip install --quiet -c $(@D)/lowest.txt -e 'clients/python[onnx]' \
	  hypothesis psutil pytest pytest-timeout safetensors
	@touch $@

# Generated code refuses a runtime older than its generator, so the generator is an old one, in an
# environment of its own.
.venv-protoc/installed:
	@test -n "$(PROTOC_PYTHON)" || { echo "error: $(NO_PROTOC)"; exit 1; }
	$(PROTOC_PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet --only-binary :all: grpcio-tools==1.68.1 mypy-protobuf==3.6.0
	@touch $@
