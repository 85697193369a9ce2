# `tolbot init --update` keeps this file up to date, unless you edit it. c46c28bd6142
# All that runs on a timer. After 60 quiet days GitHub disables a public repository's files that have a schedule,
# with all their triggers, so this one has no others.
# In a private repository, each hourly job is billed as a minute or more: at least 720 a month.
name: accuracy-sweep

on:
  schedule:
    - cron: "37 * * * *" # catches runs that no runner took, and reports that were lost
    - cron: "17 2 * * *" # measures the default branch

permissions: {}

jobs:
  report:
    name: report
    if: github.event.schedule == '37 * * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 50
    permissions:
      actions: read # the results
      contents: read
      issues: write # the issue while the default branch is red
      pull-requests: write # the comment
      statuses: write # the verdict
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install tolbot
        uses: ./ # zizmor: ignore[self-repository] act and actionlint do not read `$/`
      - name: Report what has changed
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github report --html "$RUNNER_TEMP/tolbot-pages"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: accuracy-report-${{ github.run_attempt }}
          path: ${{ runner.temp }}/tolbot-pages
          if-no-files-found: ignore

  nightly:
    name: nightly
    if: github.event.schedule != '37 * * * *'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: write # starts the run
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install tolbot
        uses: ./ # zizmor: ignore[self-repository] act and actionlint do not read `$/`
      - name: Measure the default branch
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: tolbot github nightly
