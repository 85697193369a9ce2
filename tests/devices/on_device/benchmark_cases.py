"""The shadow's verdicts on the field cases and on a sample of the labelled ones, with tensors on the test device."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

from tolbot.devices.npu import NpuDevice
from tolbot.model.causes import Cause
from tolbot.shadow.direct import diagnose
from tolbot.shadow.tape.storages import note_existing_tensors

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
FAULTS = {Cause.LOGIC, Cause.EXCESS, Cause.UNSTABLE}


@pytest.fixture(params=["strict", "tf32"])
def judge(request):
    """Gives the verdicts on a function, or None if it passes or cannot run here."""

    def judge(function):
        device.seed(0)
        try:
            with torch.device("npu"):
                return diagnose(function, device=device) or None
        except (TypeError, RuntimeError, AssertionError):  # Only a run sees bounds that are written by hand.
            return None

    (device := NpuDevice()).configure(request.param)
    return judge


def is_verified(verdicts):
    return all(verdict.cause.is_rounding and not verdict.reason for verdict in verdicts)


def test_the_field_cases(judge):
    cases = {}
    for path in sorted(
        [*(BENCHMARKS / "field").glob("history/test_*.py"), *BENCHMARKS.glob("field/unstable/test_*.py")]
    ):
        with torch.device("npu"):
            names = runpy.run_path(str(path))
        cases |= {(path.stem, name): case for name, case in names.items() if re.match("test_(bug|rounding)", name)}
    note_existing_tensors()

    found = {key: verdicts for key, case in cases.items() if (verdicts := judge(case))}

    assert len(found) > 0.75 * len(cases)
    assert [key for key in found if "test_bug" in key[1] and is_verified(found[key])] == []
    accused = {
        name for file, name in found if "test_rounding" in name and FAULTS & {v.cause for v in found[file, name]}
    }
    # Their references' `.double()` is demoted, and in float32 `cdist` and `1 - cos` really do cancel.
    assert accused <= {"test_rounding_differences_far_from_the_origin", "test_rounding_half_angle"}


def test_the_labelled_cases(judge, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "cases")
    import harness

    monkeypatch.setattr(harness, "BACKENDS", ["CPU", "PrivateUse1"])
    labels = json.loads((BENCHMARKS / "cases" / "labels.json").read_text())
    cases = [case for case in harness.all_cases(harness.load_families(BENCHMARKS / "cases")) if case.id in labels]
    cases = sorted(cases, key=lambda case: case.id)[::12]

    found = {case: verdicts for case in cases if (verdicts := judge(partial(harness.Case.check, case)))}

    assert len(found) > 0.75 * len(cases)
    assert [case for case in found if case.fault and is_verified(found[case])] == []
    # A reference that keeps a running sum in 16 bits gets a remedy instead.
    refused = [case for case in found if not case.fault and not is_verified(found[case])]
    assert not any(case.wide_reference for case in refused)
    assert {verdict.reason for case in refused for verdict in found[case]} <= {"narrow-sum"}
