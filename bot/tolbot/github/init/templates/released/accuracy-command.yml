<% import "steps.yml" as steps %>
# Answers /retest-accuracy and /approve-tolerances. Nothing of the pull request is checked out or run.
name: accuracy-command

on: # zizmor: ignore[dangerous-triggers] the comment is read as data, and each command checks who wrote it
  issue_comment:
    types: [created]

permissions: {}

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
      << steps.trusted(source) | step >>
      - name: Answer the command
        env:
          GITHUB_TOKEN: ${{ github.token }}
          # Optional. Re-runs and commits by a GitHub App start workflows; those by GITHUB_TOKEN don't.
          TOLBOT_APP_ID: ${{ vars.TOLBOT_APP_ID }}
          TOLBOT_APP_PRIVATE_KEY: ${{ secrets.TOLBOT_APP_PRIVATE_KEY }}
        run: tolbot github command --html "$RUNNER_TEMP/tolbot-pages"
      << steps.upload_pages() | step >>
