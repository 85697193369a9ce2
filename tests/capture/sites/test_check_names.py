"""What a comparison is called, whether it is a check, and which number sets its limit: snippets, run in process."""

import ast
import runpy
import sys
import textwrap
from itertools import takewhile
from traceback import walk_stack

import pytest

from tolbot.capture.sites.arguments import numbers_at
from tolbot.capture.sites.code_kinds import CodeKind, CodeKinds
from tolbot.capture.sites.literals import calls_of, follow_to_literals
from tolbot.capture.sites.locate import Locator
from tolbot.capture.sites.syntax import running_node
from tolbot.model.entries import Tolerance

pytestmark = pytest.mark.quick


def run(tmp_path, source, **functions):
    """Calls the snippet's `test`. Each function gets the `CodeKinds` and that test's code, then its own arguments."""
    path = tmp_path / "test_snippet.py"
    path.write_text(textwrap.dedent(source))
    code_kinds, scope = CodeKinds(tmp_path, ()), {}
    code_kinds.add_test_file(str(path))

    def bound(function):
        def comparator(*args, **_):
            return function(code_kinds, scope["test"].__code__, *args)

        for code in (comparator.__code__, function.__code__):
            code_kinds.declare(code, CodeKind.COMPARATOR)
        return comparator

    given = {"pytest": pytest, "a": 1, "b": 2, **{name: bound(function) for name, function in functions.items()}}
    scope |= runpy.run_path(str(path), given)
    scope["test"](*scope.get("ARGUMENTS", ()))


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("assert_close(a, b, atol=1e-3, msg='m')", "assert_close(a, b)"),
        ("assert_close(actual=a + 1, expected=b)", "assert_close(a + 1, b)"),
        ("assert_close(\n        a,\n        b,\n    )", "assert_close(a, b)"),
        ("helper(a, b, 1e-3)", "helper(a, b)"),
        ("assert allclose(a, b)", "allclose(a, b)"),
        ("ok = allclose(a, b)\n    assert ok", "allclose(a, b)"),
        ("assert all(allclose(x, b) for x in [a])", "allclose(x, b)"),
        ("if not allclose(a, b):\n        raise ValueError", "allclose(a, b)"),
        ("allclose(a, b)", "discarded: allclose(a, b)"),
        ("assert not allclose(a, b) or True", None),
        ("if allclose(a, b):\n        pass", None),
        ("try:\n        assert_close(a, b)\n    except AssertionError:\n        pass", None),
    ],
)
def test_name(tmp_path, body, name):
    sites = []

    def finding(returns):
        def find(code_kinds, test, *_):
            sites.append(Locator(code_kinds).find(test, returns))
            return True

        return find

    source = f"def helper(x, y, tol):\n    assert_close(x, y, atol=tol)\ndef test():\n    {body}\n"
    run(tmp_path, source, assert_close=finding(None), allclose=finding("allclose"))
    assert [site and "discarded: " * site.discarded + site.name for site in sites] == [name]


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("def test():\n    limit(1e-3)", (2, "1e-3")),
        ("TOL = 0.001\ndef test():\n    limit(TOL)", (1, "0.001")),
        ("def test():\n    tol = 1e-2 if a > b else 1e-3\n    limit(tol)", (2, "1e-3")),
        ("TOL = {1: 1e-3,\n 2: 1e-2}\ndef test():\n    limit(TOL[a])", (1, "1e-3")),
        ("def test():\n    atol, rtol = 1e-3, 0.001\n    limit(rtol)", (2, "0.001")),
        ("def check(tol=1e-3):\n    limit(tol)\ndef test():\n    check()", (1, "1e-3")),
        ("def check(tol=1e-3):\n    limit(tol)\ndef test():\n    check(0.001)", (4, "0.001")),
        ("ARGUMENTS = 3, 1e-3\n@pytest.mark.parametrize('n, tol', [(1e-3, 1), (3, 0.001)])\n"
         "def test(n, tol):\n    limit(tol)", (2, "0.001")),
        ("def test():\n    größe = 0; limit(1e-3)", (2, "1e-3")),
        ("def test():\n    limit(1e-3 * a)", None),
        ("TOL = {1: 1e-3, 2: 1e-3}\ndef test():\n    limit(TOL[a])", None),
        ("def check(tol=1e-3):\n    limit(tol)\ndef test():\n    check(**{'tol': 1e-3})", None),
    ],
)  # fmt: skip
def test_number(tmp_path, source, place):
    spans = []

    def limit(code_kinds, _, value):
        frame = sys._getframe(2)
        call = running_node(frame)
        assert isinstance(call, ast.Call)
        frames = takewhile(
            lambda f: f.f_code.co_filename == frame.f_code.co_filename, (f for f, _ in walk_stack(frame))
        )
        spans.append(follow_to_literals(call.args[0], value, calls_of(frames), code_kinds).number)

    run(tmp_path, source + "\n", limit=limit)
    assert [span and (span.line, span.text) for span in spans] == [place]


@pytest.mark.parametrize(
    ("call", "numbers", "leans_on"),
    [
        ("assert_close(a, b, atol=1e-3, rtol=RTOL)", {"atol": "1e-3", "rtol": "0.01"}, []),
        ("assert_close(a, b, **LIMITS)", {"atol": "0.001", "rtol": "1e-2"}, []),
        ("assert_close(a, b, atol=RTOL / 10, rtol=1e-2)", {"rtol": "1e-2"}, ["0.01"]),
        ("assert_close(a, b)", {}, []),
        ("assert allclose(a, b, 1e-2)", {"rtol": "1e-2"}, []),
        ("helper(a, b, 1.0e-3)", {"atol": "1.0e-3", "rtol": "0.01"}, []),
    ],
)
def test_the_numbers_of_a_comparator(tmp_path, call, numbers, leans_on):
    found = []

    def finding(returns):
        def find(code_kinds, test, *_):
            found.append(numbers_at(Locator(code_kinds).find(test, returns), Tolerance(1e-3, 1e-2), None))
            return True

        return find

    source = f"""
        RTOL, LIMITS = 0.01, dict(atol=0.001, rtol=1e-2)
        def helper(x, y, tol):
            assert_close(x, y, atol=tol, rtol=RTOL)
        def test():
            {call}
    """
    run(tmp_path, source, assert_close=finding(None), allclose=finding("allclose"))
    (result,) = found
    assert {component: span.text for component, span in result.numbers.items()} == numbers
    assert [span.text for span in result.leans_on] == leans_on
