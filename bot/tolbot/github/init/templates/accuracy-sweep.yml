<% import "steps.yml" as steps %>
# All that runs on a timer. After 60 quiet days GitHub disables a public repository's files that have a schedule,
# with all their triggers, so this one has no others.
# In a private repository, each hourly job is billed as a minute or more: at least 720 a month.
name: << project.name >>-sweep

on:
  schedule:
    - cron: "37 * * * *" # catches runs that no runner took, and reports that were lost
    - cron: "17 2 * * *" # measures the default branch

permissions: {}
<< steps.env(project) >>
jobs:
  report:
    name: report
    if: github.event.schedule == '37 * * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 50
    << steps.reporter_permissions() | trim | indent(4) >>
    steps:
      << steps.trusted(source) | step >>
      - name: Report what has changed
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github report --html "$RUNNER_TEMP/tolbot-pages"
      << steps.upload_pages() | step >>

  nightly:
    name: nightly
    if: github.event.schedule != '37 * * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: write # starts the run
      contents: read
    steps:
      << steps.trusted(source) | step >>
      - name: Measure the default branch
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github nightly
