"""Finds the arguments that give a comparator its tolerance, and the numbers in test code behind them."""

import ast
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tolbot.capture.sites.check_names import receiver
from tolbot.capture.sites.literals import follow_to_literals
from tolbot.capture.sites.locate import Site
from tolbot.capture.sites.syntax import callee
from tolbot.model.entries import Tolerance
from tolbot.model.spans import SourceSpan

# For each component of the tolerance: its name, its keyword, and its position if it may be passed positionally.
Parameters = tuple[tuple[str, str, int | None], ...]
_BY_KEYWORD: Parameters = ("atol", "atol", None), ("rtol", "rtol", None)
_AS_IN_NUMPY: Parameters = ("atol", "atol", 3), ("rtol", "rtol", 2)
_MULTIPLIER: Parameters = (("multiplier", "multiplier", None),)
_PARAMETERS_BY_CALLEE: Mapping[str, Parameters] = {
    "assert_close": _BY_KEYWORD,
    "assertEqual": _BY_KEYWORD,
    "allclose": _AS_IN_NUMPY,
    "isclose": _AS_IN_NUMPY,
    "assert_allclose": _AS_IN_NUMPY,
    "approx": (("atol", "abs", 2), ("rtol", "rel", 1)),
    "assertAlmostEqual": (("atol", "delta", 4),),
    "same": (("atol", "tol", 4), ("rtol", "tol", 4)),
    "assert_accurate": _MULTIPLIER,
    "check_model": _MULTIPLIER,
}


class Numbers(NamedTuple):
    """The fields of a `Check` that tie its tolerance to the source."""

    numbers: dict[str, SourceSpan]
    leans_on: list[SourceSpan]


@lru_cache(maxsize=4096)
def numbers_at(site: Site, code: Tolerance, parameters: Parameters | None) -> Numbers:
    """Finds the literals behind each component of a check's tolerance.

    `parameters` describes a project's own comparator. Other comparators are known by name.
    """
    call, found = site.node, Numbers({}, [])
    if isinstance(call, ast.Compare):
        call = next((node for node in ast.walk(call) if callee(node) == "approx"), None)
    if not isinstance(call, ast.Call):
        return found
    values = code.fields()
    positional, named = [*receiver(call), *call.args], {keyword.arg: keyword.value for keyword in call.keywords}
    starred = any(isinstance(argument, ast.Starred) for argument in positional)
    for component, keyword, position in parameters or _PARAMETERS_BY_CALLEE.get(callee(call), ()):
        if component not in values:
            continue
        by_position = position is not None and position < len(positional) and not starred
        given = positional[position or 0] if by_position else named.get(keyword)
        if source := given or named.get(None):
            number, leans_on = follow_to_literals(source, values[component], site.calls, site.code_kinds)
            found.numbers.update({component: number} if number else {})
            found.leans_on.extend(span for span in leans_on if span not in found.leans_on)
    return found
