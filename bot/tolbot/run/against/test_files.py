"""Puts the change's tests together with the base's version of the other code in their file, such as a kernel."""

import ast
import re

from tolbot.run.against.statements import lines_of, parse

_TEST_NAME = re.compile(r"[tT]est.*|.*Tests?(Case)?|pytest(mark|_.*)")


def with_base_helpers(new: str, old: str) -> str | None:
    """Returns the change's file with the base's definitions, other than tests and fixtures. None if none differ."""
    head, base = parse(new).body, parse(old).body
    if not head or not base:
        return None
    new_lines, old_lines = lines_of(new), lines_of(old)
    head_keys = {_key(statement) for statement in head}
    waiting = [statement for statement in base if _key(statement) and not _is_a_test(statement)]
    pieces: list[tuple[ast.stmt, list[str]]] = []
    for statement in head:
        twins = [other for other in waiting if _key(other) == _key(statement)]
        if not twins or _is_a_test(statement):
            pieces.append((statement, new_lines))
            continue
        # The base's definition may need earlier ones that the change has removed.
        due = [other for other in waiting[: waiting.index(twins[0])] if _key(other) not in head_keys] + twins[:1]
        pieces += ((other, old_lines) for other in due)
        waiting = [other for other in waiting if other not in due]
    pieces += ((other, old_lines) for other in waiting if _key(other) not in head_keys)
    if {ast.dump(statement) for statement, _ in pieces} >= set(map(ast.dump, head)):
        return None
    spans = dict.fromkeys((_span(statement), lines is old_lines) for statement, lines in pieces)
    return "".join(f"{(old_lines if is_old else new_lines)[i - 1]}\n" for span, is_old in spans for i in span)


def with_optional_imports(source: str, old: str) -> str:
    """Returns the source with each new `from` import allowed to fail, so that only the tests which need it do.

    Every line keeps its number.
    """
    lines, known = lines_of(source), set(map(ast.dump, parse(old).body))
    body = parse(source).body
    for statement in (each for each in body if isinstance(each, ast.ImportFrom) and each.module != "__future__"):
        span = _span(statement)
        if ast.dump(statement) not in known and sum(not set(span).isdisjoint(_span(each)) for each in body) == 1:
            singly = (
                ast.unparse(ast.ImportFrom(statement.module, [name], statement.level)) for name in statement.names
            )
            tries = "".join(f"try: {each}\nexcept ImportError: pass\n" for each in singly)
            lines[span[0] - 1 : span[-1]] = [f"exec({tries!r})", *[""] * (len(span) - 1)]
    return "\n".join(lines)


def only_in_the_change(new: str, old: str) -> set[int]:
    """Returns the lines of the tests that the change added or edited, and of the definitions that it added."""
    base = parse(old)
    keys, known = set(map(_key, base.body)), {ast.dump(node) for node in ast.walk(base) if isinstance(node, ast.stmt)}
    added = (statement for statement in parse(new).body if _is_a_test(statement) or _key(statement) not in keys)
    parts = (part for each in added for part in (each.body if isinstance(each, ast.ClassDef) else [each]))
    return {line for part in parts if ast.dump(part) not in known for line in _span(part)}


def _key(statement: ast.stmt) -> frozenset[str]:
    """Returns the names, attributes and items that a top-level statement defines."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return frozenset([statement.name])
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return frozenset(alias.asname or alias.name for alias in statement.names if alias.name != "annotations")
    stores = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
    return frozenset(ast.unparse(node) for node in stores if not isinstance(node, ast.Tuple | ast.List))


def _is_a_test(statement: ast.stmt) -> bool:
    is_a_fixture = any("fixture" in ast.unparse(each) for each in getattr(statement, "decorator_list", ()))
    methods = [getattr(each, "name", "") for each in statement.body] if isinstance(statement, ast.ClassDef) else []
    return is_a_fixture or ("forward" not in methods and any(map(_TEST_NAME.fullmatch, (*_key(statement), *methods))))


def _span(statement: ast.stmt) -> range:
    first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or first) + 1)
