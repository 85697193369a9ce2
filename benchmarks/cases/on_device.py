"""Scores the installed `tolbot` on the labelled cases, with each kernel on a device and its reference on the CPU.

    python on_device.py --device cuda|npu [--mode MODE] [--cases FOLDER] [--every N]

Exits 0 when no bug gets a suggestion, and 95% of the rounding failures get one.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import all_cases, load_families

from tolbot.model.device_specs import DEVICES

HERE = Path(__file__).parent
SUITE = """\
import harness
import pytest
import torch
from families import FAMILIES
from harness import ATOL, DTYPES, WIDER, all_cases, launch

harness.BACKENDS.append({key!r})
CASES = {{case.id: case for case in all_cases(FAMILIES)}}


@pytest.mark.parametrize("name", {names!r})
def test_kernel(name):
    case = CASES[name]
    inputs = [x.to(DTYPES[case.dtype]) for x in case.family.inputs()]
    expected = case.family.reference(*[x.to((WIDER if case.wide_reference else DTYPES)[case.dtype]) for x in inputs])
    inputs = [x.to({device!r}) for x in inputs]

    def kernel(*args):
        # One family asks for autocast by the CPU's name.
        with torch.device({device!r}), torch.autocast({device!r}, torch.bfloat16, "autocast" in case.family.name):
            return case.family.kernel(*args)

    with torch.device({device!r}):
        actual = launch(kernel, inputs, case.fault, expected.shape) if case.opaque else kernel(*inputs, case.fault)
    torch.testing.assert_close(actual.cpu(), expected, atol=ATOL[case.dtype], rtol=0, check_dtype=False)
"""


def ask_tolbot(folder, cases, device, mode):
    with tempfile.TemporaryDirectory() as work:
        shutil.copyfile(HERE / "harness.py", Path(work, "harness.py"))
        shutil.copyfile(folder / "families.py", Path(work, "families.py"))
        Path(work, "pyproject.toml").write_text("[tool.pytest.ini_options]\n[tool.tolbot]\ndiagnose-seconds = 7200\n")
        suite = SUITE.format(names=[case.id for case in cases], device=device, key=DEVICES[device].dispatch_key)
        Path(work, "test_cases.py").write_text(suite)
        command = ["tolbot", "run", "--device", device, "--mode", mode, "--format", "json"]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    if done.returncode != 1:
        sys.exit(f"{done.stderr[-2000:]}\ntolbot run: exit {done.returncode}, expected 1")
    return {f["test"].rpartition("[")[2].rstrip("]"): f for f in json.loads(done.stdout)["findings"] if f["test"]}


def main(device, mode, cases, every):
    labels = json.loads((cases / "labels.json").read_text())
    chosen = sorted((case for case in all_cases(load_families(cases)) if case.id in labels), key=lambda case: case.id)
    findings = ask_tolbot(cases, chosen := chosen[::every], device, mode)
    offered = {True: [], False: []}
    for case in chosen:
        finding = findings.get(case.id, {"cause": "passes", "message": ""})
        if left_out := finding["cause"] in ("passes", "error"):
            print("left out:", end=" ")
        else:
            offered[bool(case.fault)].append(bool(finding["suggestion"]))
        if left_out or bool(finding["suggestion"]) == bool(case.fault):
            kernel = f"{case.family.name}, {case.fault or 'correct'}, {case.dtype}{', opaque' * case.opaque}"
            print(f"{case.id} {kernel} -> {finding['cause']}: {finding['message'][:200]!r}")
    bugs, rounding = offered[True], offered[False]
    print(f"bugs offered {sum(bugs)}/{len(bugs)}, rounding offered {sum(rounding)}/{len(rounding)}")
    return int(any(bugs) or sum(rounding) < 0.95 * len(rounding) or len(bugs + rounding) < 0.9 * len(chosen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--mode", default="strict")
    parser.add_argument("--cases", type=Path, default=HERE)
    parser.add_argument("--every", type=int, default=1, help="take every Nth case")
    sys.exit(main(**vars(parser.parse_args())))
