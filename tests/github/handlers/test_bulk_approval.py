"""Filters that name many findings in one approval."""

import pytest

from support import builders as b
from support.conversation import on_a100


def suite(target):
    causes = {"t.py::conv[1]": "rounding", "t.py::conv[2]": "logic", "t.py::conv3d": "rounding", "u.py::mm": "rounding"}
    tests = (b.case(b.failing(cause), id=test) for test, cause in causes.items())
    return b.results(*tests, target=target, machine=b.machine(chip=target))


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("target:h100", 3),
        ("test:t.py::conv", 2),
        ("test:*conv* target:h*", 2),
        ("test:u.py, test:*3d", 4),
        ("cause:logic", 2),
        ("`cause:logic` cause:rounding target:a100", 4),
    ],
)
def test_filters_name_many_findings_and_a_bug_only_by_its_cause(bare, words, count):
    bare.install(settings="")
    pull = bare.open(suite("a100"), suite("h100"))
    assert f": {count} findings. {8 - count} other" in bare.approve(pull, words, "reason: one for all")


def test_filters_need_a_reason_a_match_and_a_known_cause(bot):
    pull = bot.open(on_a100(b.check(0.0324, atol=0.5, diagnosis=b.diagnosis("logic"))))
    assert "say why" in bot.approve(pull, "cause:logic")
    assert "meets those filters" in bot.approve(pull, "cause:loosened reason: it hides a bug")
    assert "The causes are" in bot.approve(pull, "cause:bug reason: none such")
    assert "1 finding. 1 other finding still blocks" in bot.approve(pull, "test:* reason: only the drift")
    bot.approve(pull, "cause:logic reason: tracked")
    assert bot.status(pull) == "success"


def test_a_new_machine_excuses_no_bug(bare):
    bare.install(on_a100(b.check(), b.check(name="other")))
    pull = bare.open(on_a100(b.failing(), b.failing("logic", name="other"), machine=b.machine(torch="2.14.0")))
    assert "2 findings. 1 other finding still blocks" in bare.approve(pull, "machine reason: torch 2.14")
