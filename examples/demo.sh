#!/bin/sh
# Runs tolbot on a copy of this folder, and prints the comment that a pull request would get.
set -eu
work=${1:?usage: demo.sh FOLDER}
mkdir -p "$work"
here=$(dirname "$0")
cp -R "$here/conftest.py" "$here/kernels.py" "$here/pytest.ini" "$here/tests" "$work"
cd "$work"

# These tests are meant to fail, so exit code 1 is the expected one.
expect_findings() {
    status=0
    "$@" || status=$?
    [ "$status" -eq 1 ] || { echo "demo: '$*' ended with exit code $status, not 1" >&2; exit 2; }
}

echo "== The suite on this CPU"
expect_findings tolbot run --device cpu --out cpu.json
echo
echo "== The convolution again, with an A100's TF32 emulated"
expect_findings tolbot run --mode emulated-tf32 --out tf32.json -- tests/test_conv.py
echo
echo "== The comment that a pull request would get"
expect_findings tolbot check cpu.json tf32.json --format markdown >comment.md
cat comment.md
expect_findings tolbot check cpu.json tf32.json --format html >report.html
echo
echo "The results, comment.md and report.html are in $work."
