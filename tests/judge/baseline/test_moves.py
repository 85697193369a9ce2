"""Entries that follow their test, and entries that belong to their parameters, on built results."""

import pytest
from msgspec.structs import replace

from support import builders as b
from tolbot.judge.audit.audit import apply_audit, audit
from tolbot.judge.baseline.loosening import widened_checks
from tolbot.judge.baseline.moves import apply_moves, find_moves
from tolbot.judge.core.outcomes import judge_tests
from tolbot.judge.pipeline import judge
from tolbot.model.setting_values import Settings

pytestmark = pytest.mark.quick
OLD, HALF, BRAIN = "t.py::test_a", "dtype=torch.float16", "dtype=torch.bfloat16"
STAYS = b.case(b.check(dtype="float64"), id="t.py::test_stays")


def entry(test=OLD, atol=0.05, **fields):
    return b.entry(atol, test=test, **{"check": b.CHECK, "replaces": b.CODE.fields()} | fields)


def covered(**fields):
    return b.check(0.0324, atol=0.05, replaced=b.CODE, **fields)


def moved(entries, base, head):
    sides = (judge_tests([b.results(*tests)], None) for tests in (head, base))
    old = b.tolerances(*entries)
    return list(apply_moves(old, find_moves(old, *sides, lambda _: True), [b.results(*head)], Settings())[0])


def loosenings(base_entries, base, entries, head):
    old = b.tolerances(*base_entries)
    report = judge([b.results(*head)], b.tolerances(*entries), base=[b.results(*base)], base_tolerances=old)
    return [finding for finding in report.findings if finding.cause == "loosened"]


RENAMES = {
    "file": (OLD, "u/v.py::test_a", b.CHECK),
    "test": (OLD, "t.py::test_b", b.CHECK),
    "class": (OLD, "t.py::TestA::test_a", b.CHECK),
    "operand": (OLD, OLD, "assert_close(*a, b * c)"),
    "file and operand": (OLD, "u.py::test_a", "assert_close(out, ref)"),
    "file and test": ("s.py::test_a[1]", "u.py::test_b[1]", b.CHECK),
}


@pytest.mark.parametrize("name", RENAMES)
def test_entries_follow_and_are_no_loosening(name):
    old, new, check = RENAMES[name]
    entries = [
        entry(old, device="cuda"),
        entry(old, device="npu"),
        entry(old, check=None, replaces=None, waive="drift"),
    ]
    base = [STAYS, b.case(covered(), id=old)]
    after = moved(entries, base, [STAYS, b.case(b.failing(name=check), id=new)])
    spelt = check.replace("(*", r"(\*")
    assert [(one.test, one.check) for one in after] == [(new, None), (new, spelt), (new, spelt)]
    head = [STAYS, b.case(covered(name=check), id=new)]
    assert loosenings(entries, base, after, head) == []
    assert moved(after, base, head) == after

    wider = [after[0], *(replace(one, atol=0.5) for one in after[1:])]
    assert [finding.growth for finding in loosenings(entries, base, wider, head)] == [10, 10]


@pytest.mark.parametrize(
    "head",
    [
        [b.case(b.failing(), id="t.py::test_a[silu]")],
        [b.case(b.failing(dtype="float16"), id="t.py::test_b[gelu]")],
        [b.case(b.failing(name="assert_close(p, q)"), id="t.py::test_b[gelu]")],
        [b.case(covered(), id="t.py::test_a[gelu]"), b.case(b.failing(), id="copy.py::test_a[gelu]")],
    ],
    ids=["other parameter", "other dtype", "other name and operands", "a copy"],
)
def test_an_entry_does_not_follow_an_unrelated_test(head):
    entries, base = [entry("t.py::test_a[gelu]")], [b.case(covered(), id="t.py::test_a[gelu]")]
    assert moved(entries, base, head) == entries
    assert len(loosenings(entries, base, [*entries, entry(head[-1].id, check=None)], head)) == 1


@pytest.mark.parametrize("cause", ["logic", "unverified"])
@pytest.mark.parametrize(
    ("new", "rmse", "is_new"),
    [
        ("u.py::test_a", 0.02, True),
        ("u.py::test_a", 0.001, True),
        ("t.py::test_b", 0.009, True),
        ("u.py::test_a", 0.009, False),
    ],
)
def test_an_entry_does_not_move_onto_a_fault(new, rmse, is_new, cause):
    """A person may move it along with the very test that it was accepted for."""
    bug = {"stats": b.stats(0.04, rmse=rmse), "diagnosis": b.diagnosis(cause)}
    base = [b.case(covered(), id=OLD)]
    assert moved([entry()], base, [b.case(b.failing(**bug), id=new)]) == [entry()]
    found = loosenings([entry()], base, [entry(new)], [b.case(covered(**bug), id=new)])
    assert [finding.because for finding in found] == [cause] * is_new


def test_an_entry_does_not_move_onto_a_failure_without_a_diagnosis():
    assert moved([entry()], [b.case(covered(), id=OLD)], [b.case(b.failing(None), id="u.py::test_a")]) == [entry()]


@pytest.mark.parametrize(("cause", "now"), [("logic", OLD), (None, OLD), ("rounding", "t.py::test_b")])
def test_a_fault_keeps_the_entry_of_an_unmeasured_target_away_too(cause, now):
    head = [b.case(b.failing(cause), id="t.py::test_b")]
    assert [one.test for one in moved([entry(device="npu")], [b.case(b.check(), id=OLD)], head)] == [now]


def test_no_move_fails_a_check_that_passes():
    tight, base = entry(atol=0.002), [b.case(b.check(0.001, atol=0.002, replaced=b.CODE), id=OLD)]
    assert moved([tight], base, [b.case(b.check(0.004), id="u.py::test_a")]) == [tight]
    assert moved([tight], base, [b.case(b.check(0.001), id="u.py::test_a")]) == [entry("u.py::test_a", 0.002)]
    head = [b.case(b.failing(), id="u.py::test_a"), b.case(covered(dtype="float16"), id="t.py::test_new")]
    assert entry("t.py::*") in moved([entry("t.py::*")], [b.case(covered(), id=OLD)], head)


def test_a_pattern_moves_only_as_far_as_its_tests():
    base = [b.case(covered(), id=f"{OLD}[{n}]") for n in (1, 2)]
    head = [b.case(b.failing(), id=f"u.py::test_a[{n}]") for n in (1, 2)]
    assert moved([entry(f"{OLD}[*]")], base, head) == [entry("u.py::test_a[*]")]
    assert moved([entry("t.py::*")], base, head) == [entry("u.py::*")]
    stranger = b.case(b.failing("logic"), id="u.py::test_z")
    after = moved([entry("t.py::*")], [*base, STAYS], [*head, STAYS, stranger])
    assert [one.test for one in after] == ["t.py::*", "u.py::test_a[1]", "u.py::test_a[2]"]
    assert loosenings([entry("t.py::*")], base, [entry("u.py::*")], [*head, stranger])


def test_an_entry_at_the_new_place_is_kept():
    entries = [entry(), entry("u.py::test_a", 0.04)]
    assert moved(entries, [b.case(covered(), id=OLD)], [b.case(b.failing(), id="u.py::test_a")]) == entries


def at(position, parameters, check):
    return b.case(check, id=f"{OLD}[dtype{position}-3]", parameters=parameters)


def on(position, *parameters, **fields):
    return entry(
        f"{OLD}[dtype{position}-3]", evidence={"measured_on": list(parameters)} if parameters else None, **fields
    )


def test_an_entry_does_not_serve_the_parameter_that_takes_its_id():
    runs, entries = [b.results(at(0, BRAIN, b.failing("logic")))], b.tolerances(on(0, HALF))
    bug, stale = judge(runs, entries).findings
    assert (bug.cause, bug.blocking, stale.cause) == ("logic", True, "stale")
    assert all(HALF in finding.message and BRAIN in finding.message for finding in (bug, stale))
    assert list(apply_audit(entries, audit(runs, entries))) == []


@pytest.mark.parametrize(("parameters", "measured_on"), [(HALF, [BRAIN, HALF]), (HALF, []), (None, [HALF])])
def test_it_serves_its_own_and_files_without_the_fields_are_judged_as_before(parameters, measured_on):
    assert judge([b.results(at(0, parameters, b.failing()))], b.tolerances(on(0, *measured_on))).findings == []


def test_a_pattern_lists_all_that_it_was_measured_on():
    tests = [at(n, f"dtype={n}", b.failing()) for n in range(3)]
    merged = judge([b.results(*tests)], b.tolerances()).findings[0].suggestion
    assert (merged.test, merged.measured_on) == (f"{OLD}[*]", ["dtype=0", "dtype=1", "dtype=2"])
    (bug,) = judge([b.results(*tests, at(3, HALF, b.failing("logic")))], b.tolerances(merged)).findings
    assert bug.cause == "logic"


@pytest.mark.parametrize("recorded", [True, False])
def test_entries_follow_their_parameters(recorded):
    entries = [on(0, *[HALF] * recorded), on(1, *[BRAIN] * recorded, atol=0.06)]
    base = [at(0, HALF, covered()), at(1, BRAIN, covered())]
    head = [at(0, "dtype=new", b.check()), at(1, HALF, b.failing()), at(2, BRAIN, b.failing())]
    after = moved(entries, base, head)
    assert after == [on(1, HALF), on(2, BRAIN, atol=0.06)] == moved(after, base, head)
    assert loosenings(entries, base, after, head) == []
    assert moved(after, head, [at(0, BRAIN, b.failing())])[0] == on(0, BRAIN, atol=0.06)


@pytest.mark.parametrize("now", [[BRAIN], [HALF, BRAIN], []])
@pytest.mark.parametrize("device", ["cuda", "npu"], ids=["measured", "unmeasured"])
def test_handing_an_entry_to_other_parameters_is_a_loosening(now, device):
    base, head = [at(0, HALF, covered())], [at(0, BRAIN, covered())]
    assert len(loosenings([on(0, HALF, device=device)], base, [on(0, *now, device=device)], head)) == 1


def test_results_without_parameters_still_pair_by_id():
    head = [b.case(b.failing(), id="u.py::test_a[dtype0-3]", parameters=HALF)]
    assert moved([on(0)], [at(0, None, covered())], head) == [entry(head[0].id)]


def test_what_the_runner_diagnoses():
    test, key = at(0, HALF, covered()), covered().key
    assert widened_checks(test, None, has_base=True) == {key: b.CODE}
    assert widened_checks(test, at(0, BRAIN, covered()), has_base=True) == {key: b.CODE}
    assert widened_checks(test, b.case(), has_base=True) == {key: b.CODE}
    assert widened_checks(test, test, has_base=True) == widened_checks(test, None, has_base=False) == {}
