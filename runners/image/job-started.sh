#!/usr/bin/env bash
# The runner calls this before each job. It lives in the image, so a pull request cannot edit it.
set -eu

case ${GITHUB_EVENT_NAME:-} in
pull_request | merge_group | push | workflow_dispatch | schedule) ;;
*)
    echo "This runner takes no '${GITHUB_EVENT_NAME:-}' jobs, which may hold secrets. Run them on a hosted runner." >&2
    exit 1
    ;;
esac

# A container can lose its device while it waits. That should read as the runner's failure, not as the tests'.
if ! bash "$(dirname "$0")/doctor.sh"; then
    echo "This runner's device is no longer fit. Run the job again: it will get a new runner." >&2
    exit 1
fi
