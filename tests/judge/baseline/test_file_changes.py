import pytest

from support.builders import CODE, TEST, case, check, entry, results, tolerances
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Tolerance

CODES = CODE.fields()
RUNS = [results(case(check()))]


def loosened(head, base, base_runs=RUNS):
    findings = judge(RUNS, tolerances(*head), base=base_runs, base_tolerances=tolerances(*base)).findings
    return [finding for finding in findings if finding.cause == "loosened" and finding.blocking]


def npu(atol=0.05, **fields):
    """An entry that reaches no measured check."""
    return entry(atol, **{"device": "npu", "replaces": CODES} | fields)


LOOSER = {
    "new entry": ([entry()], []),
    "larger value": ([entry(0.5)], [entry()]),
    "deleted tight entry": ([], [entry(0.002)]),
    "suspended on purpose": ([entry(0.002, replaces={"atol": 9, "rtol": 9})], [entry(0.002)]),
    "woken up": ([entry()], [entry(replaces={"atol": 9, "rtol": 9})]),
    "new waiver": ([entry(waive="drift")], []),
    "wider waiver": ([entry(waive="drift", test="*")], [entry(waive="drift")]),
    "raised evidence": ([entry(evidence={"max_abs": 0.04})], [entry(evidence={"max_abs": 0.001})]),
    "removed evidence": ([entry()], [entry(evidence={"max_abs": 0.001})]),
    "evidence moved to a narrower entry": (
        [entry(evidence={"max_abs": 0.001}), entry(device="cuda", evidence={"max_abs": 0.04})],
        [entry(evidence={"max_abs": 0.001})],
    ),
    "wider scope": ([entry()], [entry(device="cuda")]),
    "moved scope": ([entry(dtype="float32")], [entry(device="cuda")]),
    "unmeasured: new": ([npu()], []),
    "unmeasured: new, code unknown": ([npu(1e-9, replaces=None)], []),
    "unmeasured: larger": ([npu(0.5)], [npu()]),
    "unmeasured: wider test": ([npu(test="tests/*")], [npu()]),
    "unmeasured: woken up": ([npu(replaces=None)], [npu()]),
    "unmeasured: deleted tight": ([], [npu(0.001)]),
    "unmeasured: deleted, code unknown": ([], [npu(replaces=None)]),
    "unmeasured: deleted under a wide one": ([npu(5, test="*")], [npu(5, test="*"), npu()]),
    "unmeasured: tight one suspended": ([npu(0.001, replaces={"atol": 9, "rtol": 9})], [npu(0.001)]),
    "unmeasured: overrides a tight one": (
        [npu(0.001, test="tests/*", chip="x"), npu(0.004)],
        [npu(0.001, test="tests/*", chip="x")],
    ),
    "partly measured: deleted tight": ([entry(0.002, device="cuda")], [entry(0.002, replaces=CODES)]),
}
NOT_LOOSER = {
    "unchanged": ([entry(), npu(chip="x")], [npu(chip="x"), entry()]),
    "smaller value": ([entry(0.01), npu(0.01, chip="x")], [entry(), npu(chip="x")]),
    "new tight entry": ([entry(0.002), npu(0.002, chip="x")], []),
    "deleted loose entry": ([], [entry(), npu(chip="x")]),
    "narrower scope": ([npu(chip="x")], [npu()]),
    "narrower scope, code as measured": ([entry(device="cuda")], [entry()]),
    "pattern made exact": ([npu()], [npu(test="tests/*")]),
    "deleted waiver": ([], [entry(waive="drift")]),
    "narrower waiver": ([entry(waive="drift")], [entry(waive="drift", test="*")]),
    "lowered evidence": ([entry(evidence={"max_abs": 0.001})], [entry(evidence={"max_abs": 0.04})]),
    "new wording": ([npu(reason="better", approved_by="x")], [npu()]),
}


@pytest.mark.parametrize("base_runs", [RUNS, None], ids=["base results", "file only"])
@pytest.mark.parametrize("name", LOOSER)
def test_each_way_to_loosen_the_file_is_one_finding(name, base_runs):
    assert len(loosened(*LOOSER[name], base_runs)) == 1


@pytest.mark.parametrize("base_runs", [RUNS, None], ids=["base results", "file only"])
@pytest.mark.parametrize("name", NOT_LOOSER)
def test_tightening_needs_no_approval(name, base_runs):
    assert loosened(*NOT_LOOSER[name], base_runs) == []


@pytest.mark.parametrize("make", [entry, npu])
def test_the_exact_values_are_on_the_finding(make):
    (finding,) = loosened([make(0.5)], [make()])
    assert (finding.test, finding.atol, finding.rtol, finding.previous) == (TEST, 0.5, 0, Tolerance(0.05, 0))
    assert (finding.entry, finding.previous_entry, finding.growth) == (make(0.5), make(), 10)


def test_only_the_bases_waiver_covers_a_loosening():
    waiver = entry(waive="loosened")
    assert len(loosened([entry(), waiver], [])) == 2
    assert loosened([entry(), waiver], [waiver]) == []


def test_moving_a_tight_entry_into_the_code_is_no_loosening():
    head, base = [results(case(check(atol=0.002)))], [results(case(check(atol=0.002, replaced=CODE)))]
    old = tolerances(entry(0.002, replaces=CODES))
    assert judge(head, tolerances(), base=base, base_tolerances=old).findings == []
