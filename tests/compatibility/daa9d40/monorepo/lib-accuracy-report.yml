# `tolbot init --update` keeps this file up to date, unless you edit it. eb335687785b
# Judges the measurements, then writes the comment and the tolbot/accuracy/lib status.
name: lib-accuracy-report

on: # zizmor: ignore[dangerous-triggers] nothing of the pull request is checked out or run; its results are read as data
  workflow_run:
    workflows: [lib-accuracy]
    types: [requested, completed]
  workflow_dispatch:
    inputs:
      pr:
        description: Number of the pull request
        required: true
      attempt:
        description: First wait for this attempt of its accuracy run to end
        default: "0"

permissions: {}

env:
  TOLBOT_PROJECT: "lib"

# A waiting report may be dropped for a newer one. Each reads the current state, so nothing is lost.
concurrency:
  group: lib-accuracy-report-${{ github.event.workflow_run.head_repository.id }}-${{ github.event.workflow_run.head_branch || inputs.pr }}

jobs:
  report:
    name: report
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      actions: read # the results
      contents: read
      issues: write # the issue while the default branch is red
      pull-requests: write # the comment
      statuses: write # the verdict
    steps:
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install tolbot
        uses: acme/tolbot@1111111111111111111111111111111111111111
      - name: Report
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PR: ${{ inputs.pr }}
          ATTEMPT: ${{ inputs.attempt }}
        run: tolbot github report --html "$RUNNER_TEMP/tolbot-pages" ${PR:+--pr "$PR" --wait-for-attempt "${ATTEMPT:-0}"}
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: accuracy-report-${{ github.run_attempt }}
          path: ${{ runner.temp }}/tolbot-pages
          if-no-files-found: ignore
