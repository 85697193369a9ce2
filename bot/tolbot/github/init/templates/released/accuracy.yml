<% import "steps.yml" as steps %>
# Measures. This workflow runs the pull request's code, so it has no secrets and cannot write.
# tolbot finds the results by the names of this file, the `measure` jobs and their artifacts: keep them.
name: accuracy

on:
  pull_request:
  merge_group:
  push:
    branches: [<< branch | quoted >>]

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
      << steps.checkout() | step >>
      << steps.python() | step >>
      << steps.tolbot(source) | step >>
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
      << steps.checkout() | step >>
      << steps.python("matrix.hosted") | step >>
      - name: Install the project
        run: |
          << install | indent(10) >>
      - name: Install torch, where the runner brings none
        if: matrix.hosted
        run: python -m pip install --quiet torch numpy
      << steps.tolbot(source) | step >>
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
            --<< pytest_args >> || [ $? = 1 ]
          tolbot github annotate "$results" "${options[@]}"
      << steps.upload("tolbot-${{ matrix.target }}-${{ matrix.shard }}-${{ github.run_attempt }}", "${{ runner.temp }}/tolbot/results.json", "always()", "error") | step >>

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
      << steps.trusted(source) | step >>
      - name: List the tolerances that could shrink
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github audit
