<% import "steps.yml" as steps %>
# Judges the measurements, then writes the comment and the << project.status >> status.
name: << project.name >>-report

on: # zizmor: ignore[dangerous-triggers] nothing of the pull request is checked out or run; its results are read as data
  workflow_run:
    workflows: [<< project.name >>]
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
<< steps.env(project) >>
# A waiting report may be dropped for a newer one. Each reads the current state, so nothing is lost.
concurrency:
  group: << project.name >>-report-${{ github.event.workflow_run.head_repository.id }}-${{ github.event.workflow_run.head_branch || inputs.pr }}

jobs:
  report:
    name: report
    runs-on: ubuntu-latest
    timeout-minutes: 90
    << steps.reporter_permissions() | trim | indent(4) >>
    steps:
      << steps.trusted(source) | step >>
      - name: Report
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PR: ${{ inputs.pr }}
          ATTEMPT: ${{ inputs.attempt }}
        run: tolbot github report --html "$RUNNER_TEMP/tolbot-pages" ${PR:+--pr "$PR" --wait-for-attempt "${ATTEMPT:-0}"}
      << steps.upload_pages() | step >>
