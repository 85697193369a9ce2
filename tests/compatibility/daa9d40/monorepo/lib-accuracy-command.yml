# `tolbot init --update` keeps this file up to date, unless you edit it. 0508f60f4c88
# Answers /retest-accuracy, /approve-tolerances and /help-accuracy. Nothing of the pull request is checked out or run.
name: lib-accuracy-command

on: # zizmor: ignore[dangerous-triggers] the comment is read as data, and each command checks who wrote it
  issue_comment:
    types: [created]

permissions: {}

env:
  TOLBOT_PROJECT: "lib"

# No concurrency group: GitHub would drop a waiting command when the next comment arrives.
jobs:
  command:
    name: command
    # Only a rough filter, which lets typing errors through. tolbot reads the comment and checks the permission.
    if: >-
      github.event.issue.pull_request && github.event.comment.user.type != 'Bot' &&
      (contains(github.event.comment.body, '/retest') || contains(github.event.comment.body, '/approve') ||
      contains(github.event.comment.body, '-accuracy') || contains(github.event.comment.body, '-tolerance'))
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      actions: write # re-runs
      contents: write # commits of approved tolerances
      pull-requests: write # replies and the comment
      statuses: write # the verdict
    steps:
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.11"
      - name: Install tolbot
        uses: acme/tolbot@1111111111111111111111111111111111111111
      - name: Answer the command
        env:
          GITHUB_TOKEN: ${{ github.token }}
          # Optional. Re-runs and commits by a GitHub App start workflows; those by GITHUB_TOKEN don't.
          TOLBOT_APP_ID: ${{ vars.TOLBOT_APP_ID }}
          TOLBOT_APP_PRIVATE_KEY: ${{ secrets.TOLBOT_APP_PRIVATE_KEY }}
        run: tolbot github command --html "$RUNNER_TEMP/tolbot-pages"
      - uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        if: ${{ !cancelled() }}
        with:
          name: accuracy-report-${{ github.run_attempt }}
          path: ${{ runner.temp }}/tolbot-pages
          if-no-files-found: ignore
