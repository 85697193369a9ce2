"""After any `apply` that names no candidate, each fault still fails, and each test that passed still passes.

Each generated file has a number that a rounding failure needs raised, and a second use of that number.
"""

import random
import re
import shutil
from itertools import cycle, islice, product
from textwrap import indent

import pytest

from support.project import Project

SEED = 0
FILES = 22
SETTINGS = '[tool.tolbot]\nhelpers = ["operands"]\ndiagnose-seconds = 86400\ndiagnose-test-seconds = 86400\n'
OPERANDS = """\
import torch

def rough():
    a, b = torch.randn(2, 16, 16)
    return a @ b, (a.double() @ b.double()).float()

def wrong():
    x = torch.full((8,), 0.125)
    return x + 1e-6, x  # Less than the rounding of `rough`.

def exact():
    return torch.ones(8), torch.ones(8)

def far():
    return torch.ones(8), torch.ones(8) + 1e-6

def compare(out, ref, tol):
    torch.testing.assert_close(out, ref, atol=tol, rtol=0)
"""
# Library code hands a test's parameter to a second check.
PLUGIN = {
    "conftest.py": "pytest_plugins = ['lib.fixtures']",
    "lib/fixtures.py": "import pytest\n@pytest.fixture\ndef limit(eps):\n    return eps",
    "test_plugin.py": """\
        import pytest
        from operands import compare, rough, wrong

        @pytest.mark.parametrize("eps", [1e-7], ids=["tight"])
        def test_limits(eps, limit):
            out, ref = rough()
            compare(out, ref, eps)
            compare(*wrong(), limit)
        """,
}
START = "import functools, math, pytest, torch\nfrom operands import compare, exact, far, rough, wrong\n"
CHECKS = [
    "torch.testing.assert_close(out, ref, atol={}, rtol=0)",
    "assert torch.allclose(out, ref, 0, {})",
    "assert (out - ref).abs().max() < {}, 'too far'",
    "compare(out, ref, {})",
    "compare(out, ref, tol={})",
]
# What stands above the test, its parameters, its first line, and the expression that holds the number.
SHARED = [
    ("TOL = 1e-7", "", "", "TOL"),
    ("BASE: float = 1e-7\nTOL = BASE", "", "", "TOL"),
    ("TOL = {torch.half: 1e-3, torch.float: 1e-7}", "", "", "TOL[torch.float]"),
    ("TOL = dict(loose=(1e-3, 0), tight=(1e-7, 0))", "", "", "TOL['tight'][0]"),
]
OWN = [
    ("", "", "tol = 1e-7", "tol"),
    ("", "", "size, tol = 16, 1e-7", "tol"),
    ("@pytest.mark.parametrize('tol', [1e-7])", "tol", "", "tol"),
    ("@pytest.mark.parametrize('n, tol', [pytest.param(1, 1e-7, id='one')])", "n, tol", "", "tol"),
    ("", "tol=1e-7", "", "tol"),
]
# Each has another outcome once the number is raised, apart from the first.
USES = {
    "rounding": "out, ref = rough()\n{check}",
    "bug": "out, ref = wrong()\n{check}",
    "bug in a loop": "for out, ref in (rough(), wrong()):\n    {check}",
    "bug by partial": "functools.partial(torch.testing.assert_close, atol={0}, rtol=0)(*wrong())",
    "bug in a closure": "def verify(out, ref):\n    {check}\nverify(*wrong())",
    "bug under a multiple": "torch.testing.assert_close(*wrong(), atol=2 * {0}, rtol=0)",
    "bug by eval": "torch.testing.assert_close(*wrong(), atol=eval({0!r}), rtol=0)",
    "expected failure": "out, ref = far()\nwith pytest.raises(AssertionError):\n    {check}",
    "negated": "assert not torch.allclose(*far(), atol={0}, rtol=0)",
    "negated on the line": "assert torch.allclose(*rough(), 0, {0}) and not torch.allclose(*far(), 0, {0})",
    "rank": "assert torch.linalg.matrix_rank(torch.diag(torch.tensor([1, 1e-6])), atol={0}) == 2",
    "input": "assert torch.zeros(1).clamp(min={0}).item() == torch.tensor(1e-7).item()",
    "operand": "torch.testing.assert_close(torch.tensor({0} * 1e7), torch.tensor(1.0), atol={0}, rtol=0)",
    "branch": "if {0} > 5e-7:\n    raise ValueError",
}
PLACES = ["test", "class", "fixture", "import", "attribute", "star"]


def function(name, parameters, *lines):
    return f"def {name}({parameters}):\n" + indent("\n".join(filter(None, lines)), "    ") + "\n"


def sharing(rng, name, holder, use):
    above, parameters, first, number = holder
    check = rng.choice(CHECKS)
    owner = first, "out, ref = rough()", check.format(number)
    place = rng.choice(PLACES) if holder in SHARED else "same"
    if use == "rounding":
        place = "same" if holder in OWN else rng.choice(["test", "class"])
    else:
        check = rng.choice(CHECKS)
    number = f"{name}.{number}" if place == "attribute" else number
    other = USES[use].format(number, check=check.format(number))
    if place == "same":
        return {f"{name}.py": f"{START}{above}\n{function('test_owner', parameters, *owner, other)}"}
    own, test = f"{START}{above}\n{function('test_owner', '', *owner)}", function("test_other", "", other)
    rest = {
        "test": test,
        "class": "class TestOther:\n" + indent(function("test_other", "self", other), "    "),
        "fixture": f"@pytest.fixture\n{function('made', '', other)}{function('test_other', 'made', 'pass')}",
    }
    if place in rest:
        return {f"{name}.py": own + rest[place]}
    imports = {"import": f"from {name} import TOL", "attribute": f"import {name}", "star": f"from {name} import *"}
    return {f"{name}.py": own, f"{name}_too.py": f"{START}{imports[place]}\n{test}"}


def renaming(rng, name, before, after):
    """An entry, its test on the base, and the test that seems to have come of that."""
    atol = 1e-4 if before == "rough" else 0
    code = 1e-5 if after == "far" else 1e-7
    check, size = CHECKS[0].format(code), rng.randrange(2, 200)  # The shape tells the files apart.
    old, new = f"{name}.py", rng.choice([f"{name}.py", f"{name}_moved.py"])
    title = "test_new" if old == new else rng.choice(["test_new", "test_old"])

    def source(title, operands):
        alike = f"out, ref = (side.flatten()[:8].repeat({size}) for side in (out, ref))"
        return START + function(title, "", f"out, ref = {operands}()", alike, check)

    entry = {"test": rng.choice([f"{old}::test_old", f"{old}::*"]) if old != new else f"{old}::test_old"}
    return entry | {"atol": atol, "rtol": 0}, {old: source("test_old", before)}, {new: source(title, after)}


def listing(rng):
    """Enough parameters that fail alike for a pattern, and one that may have a bug."""
    kinds = ["rough"] * 3 + [rng.choice(["wrong", "wrong", "exact"])]
    mark = f"@pytest.mark.parametrize('made', [{', '.join(rng.sample(kinds, 4))}])\n"
    return START + mark + function("test_listed", "made", "out, ref = made()", rng.choice(CHECKS).format(1e-7))


def lasting(test):
    """The id without a tolerance in it."""
    return re.sub(r"\[[\d.e-]+\]", "", test)


def outcomes(project):
    lines = project.pytest("--tolbot-seed", "0", "-q", "--tb=no", "-rA").stdout.splitlines()
    told = (line.split()[:2] for line in lines if line.startswith(("PASSED", "FAILED", "ERROR")))
    return {lasting(test): outcome == "PASSED" for outcome, test in told}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The project, what must pass, what must fail, and the files whose number is only a limit of rounding."""
    rng, head, entries, plain = random.Random(SEED), {}, [], []
    project = Project(tmp_path_factory.mktemp("apply"), {"operands.py": OPERANDS})
    project.write("pyproject.toml", SETTINGS)
    for index, sides in enumerate(product(["rough", "exact"], ["rough", "wrong", "far"])):
        entry, old, new = renaming(rng, f"test_renamed{index}", *sides)
        entries.append(entry)
        head |= new
        project.write(*old.popitem())
    project.entries(*entries)
    project.run("--no-diagnose", out="base.json")
    for path in project.root.glob("test_*.py"):
        path.unlink()

    holders, others = [*SHARED, *OWN], [use for use in USES if use != "rounding"]
    pairs = [(holder, "rounding") for holder in holders]
    pairs += [(rng.choice([*holders, *SHARED]), use) for use in islice(cycle(others), FILES - len(pairs))]
    for index, (holder, use) in enumerate(pairs):
        head |= sharing(rng, f"test_shared{index}", holder, use)
        plain += [f"test_shared{index}.py"] * (use == "rounding")
    head |= {f"test_listed{index}.py": listing(rng) for index in range(2)}
    for name, text in (head | PLUGIN).items():
        project.write(name, text)
    _, results = project.run()
    passed = {lasting(test.id) for test in results.tests if test.outcome == "passed"}
    findings = project.report()["findings"]
    faults = {lasting(f["test"]) for f in findings if f["cause"] not in ("rounding", "reference", "stale")}
    assert {"lib/fixtures.py", "operands.py"} <= set(results.collection.support)
    assert len(passed) > 2 and len(faults) > 5
    return project, passed, faults, plain


@pytest.mark.parametrize("options", [[], ["--in-code"], ["--base", "base.json"]], ids=["entries", "in-code", "base"])
def test_faults_still_fail_and_passes_still_pass(measured, options, tmp_path):
    original, passed, faults, plain = measured
    project = Project(shutil.copytree(original.root, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__")))
    done = project.tolbot("apply", "results.json", *options)
    assert done.returncode == 0, done.stderr
    now = outcomes(project)
    assert sorted(test for test in faults if now[test]) == []
    assert sorted(test for test in passed if not now[test]) == []

    if "--in-code" in options:
        files = [path.name for path in original.root.glob("*.py")]
        changed = {name for name in files if (project.root / name).read_text() != (original.root / name).read_text()}
        assert {name for name in changed if "shared" in name} == set(plain)
    else:
        assert "Wrote" in done.stdout
    assert ("\nMoved test_" in f"\n{done.stdout}" and "Did not move" in done.stdout) == ("--base" in options)
