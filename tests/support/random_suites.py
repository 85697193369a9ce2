"""Random suites, each with the ways to select, shard and run it."""

import random
from dataclasses import dataclass

HELPERS = """
import atexit, os, sys, unittest
import pytest, torch

def ok(): torch.testing.assert_close(torch.ones(2), torch.ones(2))
def bug(): torch.testing.assert_close(torch.ones(2), torch.zeros(2))
def rounding():
    x = torch.randn(256)
    torch.testing.assert_close(x.half().exp().float(), x.exp(), atol=1e-6, rtol=0)
def die(code):
    assert "SURVIVE" not in os.environ
    os._exit(code)
"""
FIXTURES = """
import pytest
@pytest.fixture
def bad_start(): raise OSError("set-up")
@pytest.fixture
def bad_end():
    yield
    raise OSError("teardown")
@pytest.fixture(scope="module")
def pool():
    held = []
    yield held
    assert not held
"""
# In each, @ stands for a number.
SOUND = {
    "ok": "def test_@(): ok()",
    "rounding": "def test_@(): rounding()",
    "skip": "def test_@(): pytest.skip()",
    "xfail": "@pytest.mark.xfail\ndef test_@(): bug()",
    "parameters": "@pytest.mark.parametrize('n', range(3))\ndef test_@(n): ok()",
}
# Each fails its own test, in any shard and with any entries.
LOCAL = {
    "bug": "def test_@(): bug()",
    "exception": "def test_@(): ok(); raise KeyError",
    "crash": "def test_@(): ok(); die(1)",
    "quiet crash": "def test_@(): ok(); die(0)",
    "system exit": "def test_@(): ok(); sys.exit(0)",
    "set-up": "def test_@(bad_start): ok()",
    "teardown": "def test_@(bad_end): ok()",
    "skip, teardown": "def test_@(bad_end): pytest.skip()",
    "strict xfail": "@pytest.mark.xfail(strict=True)\ndef test_@(): ok()",
    "rounding, teardown": "def test_@(bad_end): rounding()",
    "rounding, exception": "def test_@(): rounding(); raise KeyError",
    "rounding, bug": "def test_@(): rounding(); bug()",
    "rounding, crash": "def test_@(): rounding(); die(0)",
    "rounding, strict xpass": "def test_@(request): rounding(); request.applymarker(pytest.mark.xfail(strict=True))",
    "subtest": "def test_@(subtests):\n    with subtests.test(): raise KeyError\n    rounding()",
    "unittest": "class Test@(unittest.TestCase):\n    def test_@(self): self.addCleanup(int, 'x'); rounding()",
    "unexpected success": "class Test@(unittest.TestCase):\n    @unittest.expectedFailure\n    def test_@(self): ok()",
    "same id": "@pytest.mark.parametrize('f', [ok, bug], ids=['a', 'a'])\ndef test_@(f): f()",
}
# Each fails the suite, in a place that may depend on the order and the shard.
SHARED = {
    "leak": "def test_@(pool): pool.append(1); ok()\ndef test_@_last(pool): rounding()",
    "leak past a check": "def test_@(pool): rounding(); pool.append(1)",
    "import": "import not_there",
    "address": "@pytest.mark.parametrize('f', [lambda: die(1), lambda: ok()], ids=str)\ndef test_@(f): f()",
    "process id": "@pytest.mark.parametrize('n', range(6), ids=lambda n: f'{n}-{os.getpid()}')\n"
    "def test_@(n): ok(); assert n",
    "exit": "def test_@(): ok(); pytest.exit('stop', 3)",
    "interrupt": "def test_@(): ok(); raise KeyboardInterrupt",
    "at exit": "def test_@(): ok(); atexit.register(os._exit, 1)",
    "session": "def test_@(request): ok(); request.session.testsfailed += 1",
    "session, rounding": "def test_@(request): request.session.shouldfail = 'stop'; rounding()",
    "thread": "@pytest.mark.filterwarnings('error')\ndef test_@():\n"
    "    import threading; t = threading.Thread(target=int, args='x'); t.start(); t.join(); rounding()",
}
# What makes up the whole suite: for each run, pytest's arguments and PYTEST_ADDOPTS.
SELECTIONS = [
    [([], "")],
    [([], "--lf")],
    [(["-x"], "")],
    [(["-n", "1"], "")],
    [(["-m", "slow"], ""), ([], "-m 'not slow'")],
    [(["test_a.py"], ""), (["--ignore=test_a.py"], "")],
]


@dataclass
class Suite:
    files: dict[str, str]
    faults: list[str]
    selections: list[tuple[list[str], str]]
    shards: int


def random_suite(seed):
    """An even seed has several local faults. An odd one has one fault, so that no other can hide its loss."""
    chance = random.Random(seed)
    faults = [chance.choice(list(SHARED))] if seed % 2 else chance.sample(list(LOCAL), 6)
    kinds = [*faults, *chance.choices(list(SOUND), k=4)]
    chance.shuffle(kinds)
    files = dict.fromkeys(("test_a.py", "test_b.py"), f"{HELPERS}def test_first(): ok()\n")
    files["test_b.py"] += "@pytest.mark.slow\ndef test_slow(): ok()\n"
    for number, kind in enumerate(kinds):
        text = (SOUND | LOCAL | SHARED)[kind].replace("_@", f"_{number}").replace("Test@", f"Test{number}")
        slow = "@pytest.mark.slow\n" * (kind != "import" and chance.random() < 0.3)
        files[chance.choice(list(files))] += f"{slow}{text}\n"
    files |= {"conftest.py": FIXTURES, "pytest.ini": "[pytest]\nmarkers = slow\n"}
    selections = chance.choice(SELECTIONS)
    return Suite(files, faults, selections, chance.choice([1, 2]) if len(selections) == 1 else 1)
