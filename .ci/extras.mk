# What CI and maintainers need beyond `make demo`, `make test` and `make lint`.

# The scripts' tests also need curl and jq. hadolint is in neither Debian 12 nor conda-forge, so it comes from PyPI.
RUNNER_TOOLS := $(CURDIR)/.tools/runners
RUNNER_PROGRAMS := curl jq shellcheck systemd-analyze
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: lint-runners
lint-runners: $(RUNNER_TOOLS)/.ready
	which $(RUNNER_PROGRAMS) >/dev/null || \
		{ $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends $(RUNNER_PROGRAMS:-analyze=); }
	PATH="$(RUNNER_TOOLS)/bin:$$PATH" runners/lint.sh

$(RUNNER_TOOLS)/.ready: runners/requirements-lint.txt
	$(PYTHON) -m venv $(RUNNER_TOOLS)
	$(RUNNER_TOOLS)/bin/pip install --quiet --requirement $<
	touch $@

# The HTML report's tests skip without a browser.
.PHONY: browser
browser:
	@command -v chromium || command -v chromium-browser || ! command -v apt-get || \
		{ $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends chromium; }

# The tests on the test device skip without these.
.PHONY: compilers
compilers:
	@which g++ ninja >/dev/null || \
		{ $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq --no-install-recommends g++ ninja-build; }

# The GitHub bot. Programs come from the PATH, or else from conda-forge.
OPENAPI := .tools/openapi/api.github.com.json
WORKFLOW_TOOLS := $(CURDIR)/.tools/workflows
CONDA_CLIENT := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
WITH_WORKFLOW_TOOLS := PATH="$$PATH:$(WORKFLOW_TOOLS)/bin"

.PHONY: openapi workflow-tools lint-workflows act own-workflows comment-image
openapi: $(OPENAPI)

$(OPENAPI):
	@command -v npm >/dev/null || { echo "Install npm: GitHub's OpenAPI description is an npm package."; exit 1; }
	mkdir -p $(@D)/download
	cd $(@D)/download && npm pack --silent @octokit/openapi@24.0.0 && tar xzf *.tgz package/generated/$(@F)
	mv $(@D)/download/package/generated/$(@F) $@
	rm -r $(@D)/download

workflow-tools:
	@$(WITH_WORKFLOW_TOOLS) which act actionlint shellcheck >/dev/null || $(if $(CONDA_CLIENT),\
		$(CONDA_CLIENT) create -q -y -p $(WORKFLOW_TOOLS) -c conda-forge act=0.2.87 actionlint=1.7.12 shellcheck,\
		{ echo "Put act and actionlint and shellcheck on the PATH; or install micromamba to have them fetched."; exit 1; })

lint-workflows: $(READY) workflow-tools
	$(WITH_WORKFLOW_TOOLS) tests/github/lint_workflows.sh

act: $(READY) workflow-tools
	$(WITH_WORKFLOW_TOOLS) unshare --map-root-user --net $(BIN)/pytest -q tests/github/act_story.py

comment-image: $(READY) browser
	$(BIN)/pytest -q tests/github/comment_image.py

own-workflows: $(READY)
	rm -f .github/workflows/accuracy*.yml
	$(BIN)/tolbot init --repository . --branch main --install "python -m pip install --quiet --requirement requirements-dev.txt" -- tests/accuracy

# The tests that lean on private APIs, and the Triton cases, on each supported torch with the Triton that it pins.
# Each TORCH_TRITON_PYTEST gets a venv of several GB. pip refuses a Triton that PyPI's build of that torch doesn't pin.
VERSIONS ?= 2.9.0_3.5.0_8.3.4 2.9.1_3.5.1_8.3.4 2.10.0_3.6.0_8.4.2 2.11.0_3.6.0_9.2.0 2.12.1_3.7.1_9.2.0 \
	2.13.0_3.7.1_9.2.0 2.14.1_3.8.0_9.2.0 2.15.0_3.9.0_9.2.0 2.16.0_3.9.0_9.2.0
VERSION_TESTS ?= tests/capture tests/compiler tests/devices tests/plugin tests/run tests/shadow tests/tensors tests/testing
VERSION_CASES ?= benchmarks/field/triton
VERSION_VENVS := $(VERSIONS:%=.venv-%/.ready)

.PHONY: test-versions clean-versions
test-versions: $(VERSION_VENVS)
	@export PYTHONDONTWRITEBYTECODE= TOLBOT_DEVICE=cpu OMP_NUM_THREADS=1; failed=; for set in $(VERSIONS); do \
		echo "torch, Triton and pytest: $$set"; \
		path="$(CURDIR)/.venv-$$set/bin:$$PATH"; \
		PATH="$$path" pytest -q $(VERSION_TESTS) || failed="$$failed $$set:tests"; \
		for cases in $(VERSION_CASES); do \
			PATH="$$path" python benchmarks/field/score.py $$cases || failed="$$failed $$set:$$cases"; \
		done; \
	done; test -z "$$failed" || { echo "Failed:$$failed"; exit 1; }

# Under a newer numpy, the interpreter of Triton 3.5 and 3.6 raises on a loop over an argument.
$(VERSION_VENVS): .venv-%/.ready: requirements-dev.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|triton|pytest|numpy)==' $< >$(@D)/constraints.txt
	echo 'numpy<2.4' >>$(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --no-compile --constraint $(@D)/constraints.txt --editable '.[torch,triton]' \
		$(join torch== triton== pytest==,$(subst _, ,$*)) expecttest hypothesis pytest-xdist PyYAML
	touch $@

clean-versions:
	rm -rf .venv-*_*

# Other pytest plugins, kept out of the venv, where pytest-randomly would shuffle every test. Their test skips without.
PLUGINS := .tools/plugins

.PHONY: plugins
plugins: $(PLUGINS)/.ready

$(PLUGINS)/.ready: tests/plugin/requirements-plugins.txt | $(READY)
	rm -rf $(PLUGINS)
	$(BIN)/pip install --quiet --no-deps --target $(PLUGINS) --requirement $<
	touch $@

.PHONY: schemas
schemas: $(READY)
	$(BIN)/python -c 'import json, tolbot.model.results_file as r; print(json.dumps(r.results_schema(), indent=2))' \
		>bot/tolbot/model/schemas/results.schema.json
