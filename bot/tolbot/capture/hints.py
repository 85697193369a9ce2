"""Suggests a setting that would help when a test fails on a numeric comparison that was not seen as a check."""

import ast
from types import FrameType, TracebackType

from tolbot.capture.sites.code_kinds import CodeKind, CodeKinds, is_stdlib_or_pytest
from tolbot.capture.sites.custom_comparators import is_named_like_a_comparator, tolerance_parameters
from tolbot.capture.sites.expressions import expanded_nodes, looks_like_error
from tolbot.capture.sites.syntax import ancestors, callee, node_at, ordered_sides
from tolbot.capture.watcher import Watcher
from tolbot.numerics.formats import FORMATS
from tolbot.tensors.conversion import dtype_name, is_numeric


def hint(watcher: Watcher, error: BaseException) -> str:
    """Returns a line to append to the failure's message, or an empty string."""
    code_kinds, asserted = watcher.locator.code_kinds, isinstance(error, AssertionError)
    if asserted and watcher.failed_in_library:
        if is_stdlib_or_pytest(watcher.failed_in_library):
            return (
                "\nA comparison failed in code that the standard library or pytest calls, so tolbot cannot treat "
                "it as a check. Compare the values in the test itself."
            )
        name = code_kinds.relative(watcher.failed_in_library)
        return f"\nA comparison failed under {name}, which counts as library code. {_helper_hint(name)}"
    if asserted and watcher.unimported_comparators:
        names = ", ".join(watcher.unimported_comparators)
        return f"\n`comparators` in [tool.tolbot] names {names}, whose module was not imported. Check its spelling."
    entries = _traceback_entries(error)
    raised = any(isinstance(node_at(last.tb_frame.f_code, last.tb_lasti), ast.Raise) for last in entries[-1:])
    if not asserted and not raised:
        return ""
    frames = (entry.tb_frame for entry in entries)
    if frame := next(filter(_is_given_two_results, frames), None):
        return _function_hint(frame, code_kinds)
    if any(code_kinds.of(entry.tb_frame) is CodeKind.TEST and _is_about_an_error(entry) for entry in entries):
        return (
            "\nNo check was seen in this comparison. Move it into a function of the two values, "
            'and add "module:function" to `comparators` in [tool.tolbot].'
        )
    return ""


def _helper_hint(file: str) -> str:
    return f'If it is a test helper, add "{file}" to `helpers` in [tool.tolbot].'


def _function_hint(frame: FrameType, code_kinds: CodeKinds) -> str:
    code = frame.f_code
    file, name = code_kinds.relative(code.co_filename), f"{frame.f_globals.get('__name__')}:{code.co_qualname}"
    if code_kinds.of(frame) not in (CodeKind.TEST, CodeKind.LIBRARY) or code_kinds.is_declared(code):
        return ""
    if code_kinds.of(frame) is CodeKind.LIBRARY and not tolerance_parameters(code):
        return f"\n`{code.co_name}` compares numbers, but {file} counts as library code. {_helper_hint(file)}"
    return f'\nNo check was seen in `{code.co_name}`. Add "{name}" to `comparators` in [tool.tolbot].'


def _is_given_two_results(frame: FrameType) -> bool:
    """Returns whether the function is named like a comparator and got two floating-point values of one shape."""
    code = frame.f_code
    if not is_named_like_a_comparator(code) or "<locals>" in code.co_qualname or is_stdlib_or_pytest(code.co_filename):
        return False
    values = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
    shapes = [tuple(getattr(v, "shape", ())) for v in values if is_numeric(v) and dtype_name(v) in FORMATS]
    return len(shapes) > 1 and shapes[0] == shapes[1]


def _traceback_entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_about_an_error(entry: TracebackType) -> bool:
    """Returns whether the statement that failed asserts something about a difference, or about closeness."""
    node = node_at(entry.tb_frame.f_code, entry.tb_lasti)
    if isinstance(node, ast.Raise):
        node = next((outer.test for outer, _ in ancestors(node) if isinstance(outer, ast.If)), None)
    elif not isinstance(node, ast.Assert) and not callee(node or ast.Pass()).startswith("assert"):
        return False
    return node is not None and any(
        callee(part) == "isclose" or any(map(looks_like_error, ordered_sides(part) or ()))
        for part in expanded_nodes(node)
    )
