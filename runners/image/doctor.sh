#!/usr/bin/env bash
# Runs the image's own copy of `tolbot doctor` on the runner's device, with any further options.
set -eu

PYTHONPATH="/opt/doctor${PYTHONPATH:+:$PYTHONPATH}" exec timeout 600 \
    python -m tolbot doctor --device "$RUNNER_DEVICE" --chip "${RUNNER_CHIP:-*}" --mode "${RUNNER_MODE:-strict}" "$@"
