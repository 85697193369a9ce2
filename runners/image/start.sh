#!/usr/bin/env bash
# Checks the device, then runs its arguments. A runner that is not fit takes no job.
# With --self-test as the first argument, it runs that instead, and takes no job either.

# Vendors' scripts are not written for `set -eu`.
if [[ -n ${RUNNER_SETUP:-} ]]; then
    # shellcheck source=/dev/null
    source "$RUNNER_SETUP" || exit
fi
set -eu

doctor=$(dirname "$0")/doctor.sh
if [[ ${1:-} == --self-test ]]; then
    exec bash "$doctor" "$@"
fi
bash "$doctor"
exec "$@"
