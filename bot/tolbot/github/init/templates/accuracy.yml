<% import "steps.yml" as steps %>
# Measures. This workflow runs the pull request's code, so it has no secrets and cannot write.
# tolbot finds the results by the names of this file, the `measure` jobs and their artifacts: keep them.
name: << project.name >>

on:
  pull_request:
    types: [opened, synchronize, reopened, ready_for_review]
  merge_group:
  push:
    branches: [<< branch | quoted >>]
  workflow_dispatch:

permissions: {}
<< steps.env(project) >>
concurrency:
  group: << project.name >>-${{ github.event_name }}-${{ github.event.pull_request.number || github.sha }}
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
      actions: read # the base branch's results, and the history of scores
      contents: read
      pull-requests: read # whether it is a draft
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
      base: ${{ steps.base.outputs.artifact-id }}
    steps:
      << steps.checkout() | step >>
      << steps.python() | step >>
      << steps.tolbot(source) | step >>
      - name: List the targets and shards of pyproject.toml
        id: plan
<% if project.folder %>
        working-directory: << project.folder | quoted >>
<% endif %>
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github plan --filters
      - name: Fetch the base branch's results, once for all jobs
        if: github.event_name != 'merge_group' && steps.plan.outputs.jobs != '[]'
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github base --out "$RUNNER_TEMP/tolbot-base"
      << steps.upload("accuracy-base-${{ github.run_attempt }}", "${{ runner.temp }}/tolbot-base", "github.event_name != 'merge_group'", "ignore", "base") | step >>

  measure:
    name: measure (${{ matrix.target }}, ${{ matrix.shard }}/${{ matrix.shards }})
    needs: plan
    if: needs.plan.outputs.jobs != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.labels }}
    timeout-minutes: 180
    permissions:
      contents: read
    env:
      TARGET: ${{ matrix.target }}
      SHARD: ${{ matrix.shard }}/${{ matrix.shards }}
    steps:
      << steps.checkout(20) | step >>
      << steps.python(python, "matrix.hosted") | step >>
      - name: Take torch from PyTorch's CPU index
        if: matrix.hosted && matrix.device == 'cpu'
        # The index stays in use, so that the project's own pin of torch, or its torchvision, is a CPU build too.
        run: |
          python -m pip install --quiet --no-deps --index-url << cpu_index >> "torch<< torch_range >>"
          echo "PIP_EXTRA_INDEX_URL=${PIP_EXTRA_INDEX_URL:-} << cpu_index >>" >>"$GITHUB_ENV"
      - name: Install a torch that tolbot supports, which the project's own pins may replace
        if: matrix.hosted
        run: |
          python -m pip install --quiet "torch<< torch_range >>" numpy
          echo "torch<< torch_cap >>" >"$RUNNER_TEMP/torch-cap.txt"
<% if triton %>
      - name: Install Triton, which a CPU build of torch lacks
        if: matrix.hosted && matrix.device == 'cpu' && runner.os == 'Linux'
        run: python -m pip install --quiet "triton<< triton_range >>"
<% endif %>
      - name: Install the project
<% if project.folder %>
        working-directory: << project.folder | quoted >>
<% endif %>
        env:
          INSTALL: |
            << install | indent(12) >>
        # Without the cap, a package such as the newest torchvision would bring a newer torch.
        run: |
          if [ -f "$RUNNER_TEMP/torch-cap.txt" ]; then
            status=0
            PIP_CONSTRAINT="${PIP_CONSTRAINT:-} $RUNNER_TEMP/torch-cap.txt" \
              bash -eo pipefail -c "$INSTALL" 2>"$RUNNER_TEMP/install.log" || status=$?
            cat "$RUNNER_TEMP/install.log" >&2
            if [ "$status" = 0 ] || ! grep -q ResolutionImpossible "$RUNNER_TEMP/install.log"; then exit "$status"; fi
            echo "Trying again without the cap on torch, in case the project needs a newer one."
          fi
          bash -eo pipefail -c "$INSTALL"
      << steps.tolbot(source) | step >>
      - name: Take the base branch's results
        if: needs.plan.outputs.base
        continue-on-error: true # The tests run with or without them.
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          artifact-ids: ${{ needs.plan.outputs.base }}
          path: ${{ runner.temp }}/tolbot-base
      - name: Run the tests
<% if project.folder %>
        working-directory: << project.folder | quoted >>
<% endif %>
        env:
          BEFORE: ${{ github.event_name == 'push' && github.event.before || github.event.merge_group.base_sha }}
        # Findings (exit 1) don't fail this job: the << project.status >> status carries the verdict.
        run: |
          shopt -s nullglob
          results="$RUNNER_TEMP/tolbot/results.json"
          options=()
          for file in "$RUNNER_TEMP/tolbot-base/$TARGET"/*.json; do options+=(--base "$file"); done
          twice=()
          case "$GITHUB_EVENT_NAME" in push | workflow_dispatch) twice=(--twice) ;; esac
          # A pull request is measured as a merge commit, whose first parent is the base.
          against=()
          for commit in HEAD^1 ${BEFORE:+"$BEFORE"}; do
            if git cat-file -e "$commit^{commit}" 2>/dev/null; then against=(--against "$commit"); fi
          done
          tolbot run --target "$TARGET" --shard "$SHARD" --out "$results" "${options[@]}" "${twice[@]}" "${against[@]}" \
            --<< pytest_args >> || [ $? = 1 ]
          tolbot github annotate "$results" "${options[@]}"
      << steps.upload("tolbot-${{ matrix.target }}-${{ matrix.shard }}-${{ github.run_attempt }}", "${{ runner.temp }}/tolbot/results.json", "always()", "error") | step >>

  audit:
    name: audit
    needs: measure
    if: ${{ !cancelled() && (github.event_name == 'push' || github.event_name == 'workflow_dispatch') }}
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
