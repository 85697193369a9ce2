# Measures. This workflow runs the pull request's code, so it has no secrets and cannot write.
# tolbot finds the results by the names of this file, the `measure` jobs and their artifacts: keep them.
name: accuracy

on:
  pull_request:
  merge_group:
  push:
    branches: ["main"]

permissions: {}

concurrency:
  group: accuracy-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  plan:
    name: plan
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install tolbot
        uses: acme/tolbot@1111111111111111111111111111111111111111
      - name: List the targets and shards of pyproject.toml
        id: plan
        run: tolbot github plan

  measure:
    name: measure (${{ matrix.target }}, ${{ matrix.shard }}/${{ matrix.shards }})
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: 180
    permissions:
      actions: read # the base branch's results
      contents: read
    env:
      TARGET: ${{ matrix.target }}
      SHARD: ${{ matrix.shard }}/${{ matrix.shards }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        if: matrix.hosted
        with:
          python-version: "3.11"
      - name: Install the project
        run: |
          pip install -e '.[test]'
      - name: Install torch, where the runner brings none
        if: matrix.hosted
        run: python -m pip install --quiet torch numpy
      - name: Install tolbot
        uses: acme/tolbot@1111111111111111111111111111111111111111
      - name: Fetch the base branch's results
        if: github.event_name == 'pull_request'
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github base --target "$TARGET" --out "$RUNNER_TEMP/tolbot-base"
      - name: Run the tests
        # Findings (exit 1) don't fail this job: the tolbot/accuracy status carries the verdict.
        run: |
          shopt -s nullglob
          results="$RUNNER_TEMP/tolbot/results.json"
          options=()
          for file in "$RUNNER_TEMP"/tolbot-base/*.json; do options+=(--base "$file"); done
          twice=()
          if [ "$GITHUB_EVENT_NAME" = push ]; then twice=(--twice); fi
          tolbot run --target "$TARGET" --shard "$SHARD" --out "$results" "${options[@]}" "${twice[@]}" \
            -- tests -k 'not slow' || [ $? = 1 ]
          tolbot github annotate "$results" "${options[@]}"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ always() }}
        with:
          name: tolbot-${{ matrix.target }}-${{ matrix.shard }}-${{ github.run_attempt }}
          path: ${{ runner.temp }}/tolbot/results.json
          if-no-files-found: error

  audit:
    name: audit
    needs: measure
    if: ${{ !cancelled() && github.event_name == 'push' }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      actions: read # this run's results
      contents: read
    steps:
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install tolbot
        uses: acme/tolbot@1111111111111111111111111111111111111111
      - name: List the tolerances that could shrink
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github audit
