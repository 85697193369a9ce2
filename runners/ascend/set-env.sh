#!/usr/bin/env bash
# The three scripts that the CANN image's own entry point sources: the toolkit's, the compiler's and ATB's.
# shellcheck source=/dev/null
ascend=${ASCEND_ROOT:-/usr/local/Ascend}
compilers=("$ascend"/cann-*/share/info/ascendnpu-ir/bin/set_env.sh)

source "$ascend/ascend-toolkit/set_env.sh" &&
    source "${compilers[0]}" &&
    source "$ascend/nnal/atb/set_env.sh"
