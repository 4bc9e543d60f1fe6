# Every target is explained by "make help". docs/development.md has the details.
FLINT := dist/bin/flint
ASSERT_DIST := $(CURDIR)/dist-assert
ALSO_WITH_ASSERTIONS := features primary_pages restart slots
PREFIX ?= /usr/local

.PHONY: build run stop package deb install image test test-long test-upstream test-deploy
.PHONY: test-faults test-isolation test-load test-growth test-kubernetes test-moving-in test-branches
.PHONY: fuzz lint format check bench pg-tree pg-patches pg-check pg-abi deps clean help
.NOTPARALLEL:

build: deps ## Build everything into dist/
	@scripts/build

run: build ## Start Flint with a primary and a replica, and print how to connect
	@$(FLINT) up
	@$(FLINT) endpoint start replica --replica >/dev/null
	@echo
	@echo "Flint is running. Connect to it with:"
	@echo "  primary:  dist/pgsql/bin/psql '$$($(FLINT) branch url main --write)'"
	@echo "  replica:  dist/pgsql/bin/psql '$$($(FLINT) branch url main --read)'"
	@echo "Stop it with 'make stop'."

stop: ## Stop what "make run" started, and keep the data
	@$(FLINT) down

package: build ## Pack dist/ as a tarball in package/
	@scripts/package tarball

deb: build ## Build a Debian package with systemd units in package/
	@scripts/package deb

install: build ## Install into PREFIX
	@scripts/package install "$(PREFIX)"

image: build ## Build the package, and from it the Docker image for docker-compose.yml, with EXTRA_PACKAGES
	@scripts/package image

test: build ## Run the Rust tests and pytest; PYTEST_ARGS chooses among the latter
	@scripts/deps libpostgresql-jdbc-java postgresql-client \
		$(if $(shell command -v node),,nodejs) $(if $(shell command -v javac),,default-jdk-headless)
	scripts/cargo test --locked --workspace
	scripts/pytest -n 2 --dist worksteal $(PYTEST_ARGS)

test-long: ## Run the long forms of the randomised tests, on Postgres with assertions
	FLAVOR=assert DIST=$(ASSERT_DIST) $(MAKE) --no-print-directory build
	FLINT_DIST=$(ASSERT_DIST) FLINT_LONG=1 scripts/pytest -s -m has_long_form $(PYTEST_ARGS)

test-upstream: ## Run upstream's suites on Flint, and import and export their database, with assertions
	FLAVOR=assert DIST=$(ASSERT_DIST) $(MAKE) --no-print-directory build
	FLINT_DIST=$(ASSERT_DIST) scripts/pytest -n 2 --dist worksteal -o python_files='long_*.py' \
		test_runner/upstream $(ALSO_WITH_ASSERTIONS:%=test_runner/system/test_%.py) $(PYTEST_ARGS)

test-deploy: build ## Test Compose, systemd, the packages, monitoring, the console in Chromium, and the API
	@scripts/deps chromium chromium-driver jq
	scripts/stock-extensions
	MORE_REQUIREMENTS=test_runner/deploy/requirements.txt \
		scripts/pytest -o python_files='long_*.py' test_runner/deploy $(PYTEST_ARGS)

test-kubernetes: build ## Test the Helm chart on a real kubelet, with MinIO
	@scripts/deps catatonit conntrack iptables nftables
	@# These download, which the tests cannot do in their own network.
	scripts/base-image
	scripts/kubernetes cluster
	scripts/pytest -o python_files='long_*.py' test_runner/kubernetes $(PYTEST_ARGS)

test-faults: build ## Run the fault tests that are too slow for "make test"
	scripts/pytest -o python_files='long_*.py' test_runner/faults test_runner/pageserver $(PYTEST_ARGS)

test-isolation: build ## Run the tests of tenants' limits and safekeepers' disks that are too slow for "make test"
	scripts/pytest -o python_files='long_*.py' test_runner/isolation test_runner/safekeeper $(PYTEST_ARGS)

test-load: build ## Run the tests that keep up a load for over a minute
	scripts/pytest -o python_files='long_*.py' test_runner/system $(PYTEST_ARGS)

test-growth: build ## Run the tests of moves, drains, takeovers and rotation that are too slow for "make test", and the long simulations
	FLINT_LONG=1 scripts/cargo test --locked --release -p flint-control -p flint-safekeeper simulation
	scripts/pytest -o python_files='long_*.py' test_runner/growth $(PYTEST_ARGS)

test-moving-in: build ## Test stock's extensions, imports and backup tools
	scripts/stock-extensions
	scripts/directory-servers
	FLINT_OLD_PG=$$(scripts/old-postgres) \
		scripts/pytest -o python_files='long_*.py' test_runner/moving_in $(PYTEST_ARGS)

test-branches: build ## Run the tests of restores and deletions that are too slow for "make test"
	scripts/pytest -o python_files='long_*.py' test_runner/branches $(PYTEST_ARGS)

fuzz: deps ## Fuzz the WAL decoder and the protocols for ten minutes each
	@scripts/fuzz

lint: deps ## Run rustfmt, clippy, ruff, mypy, Biome and Helm's linter, and check the imports among Rust modules
	scripts/cargo fmt --all --check
	rustfmt --edition 2024 --check fuzz/*.rs
	scripts/cargo clippy --locked --workspace --all-targets -- -D warnings
	scripts/venv ruff format --check --no-cache
	scripts/venv ruff check --no-cache
	scripts/venv mypy
	python3 scripts/imports.py
	scripts/lint-js
	"$$(scripts/kubernetes helm)/bin/helm" lint --strict deploy/helm/flint \
		--set image.repository=flint,objectStore.url=s3://bucket,monitoring.enabled=true

format: ## Format the Rust, Python and JavaScript source
	scripts/cargo fmt --all
	rustfmt --edition 2024 fuzz/*.rs
	scripts/venv ruff format --no-cache
	scripts/lint-js --write

check: lint test ## Run what CI runs

bench: build ## Run the benchmarks, beside unpatched Postgres built with the same flags
	STOCK=source scripts/pytest -s -o python_files='bench_*.py' test_runner/benchmarks $(PYTEST_ARGS)

pg-tree: deps ## Turn the Postgres patch series into a git tree to work in
	@scripts/postgres tree

pg-patches: ## Write that tree's commits back to the series
	@scripts/postgres patches

pg-check: ## Run upstream's check-world on the patched tree, on a plain disk
	@FLAVOR=assert scripts/deps
	@FLAVOR=assert scripts/postgres check

pg-abi: ## Check that the patches only add to stock's ABI
	@scripts/deps abigail-tools
	@FLAVOR=abi scripts/postgres abi

deps: ## Install missing Debian packages
	@scripts/deps

clean: ## Remove dist/, and keep the build cache
	rm -rf dist package $(ASSERT_DIST)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
