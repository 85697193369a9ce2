"""Finds the statements that differ between two versions of some files. Comments and formatting make no difference."""

import ast
import copy
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from tolbot.protocol.steps import WatchedStatement

_BLOCKS = "body", "orelse", "finalbody", "handlers", "cases"
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
Function = ast.FunctionDef | ast.AsyncFunctionDef


def read_source(path: Path) -> str:
    """Returns a module's text, or nothing if it is absent or unreadable."""
    with suppress(OSError, SyntaxError, UnicodeDecodeError), tokenize.open(path) as file:
        return file.read()
    return ""


def lines_of(source: str) -> list[str]:
    return source.split("\n")


def parse(source: str) -> ast.Module:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return ast.parse(source)
    return ast.Module([], [])


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a compound one."""

    node: ast.stmt
    # The function that holds it or that it defines, and how deeply it is nested there.
    function: Function | None
    depth: int
    # The rest is for a changed statement. `new_lines` are those whose text the other version lacks, or its first.
    id: int = -1
    path: str = ""
    is_new: bool = False
    new_lines: list[int] = field(default_factory=list)
    hunk: "Hunk" = field(init=False)

    @cached_property
    def header(self) -> ast.stmt:
        """Returns the statement without its blocks and annotations."""
        header = copy.copy(self.node)
        for name in {*_BLOCKS, "returns", "annotation"} & set(header._fields):
            setattr(header, name, [] if name in _BLOCKS else None)
        return header

    @cached_property
    def lines(self) -> range:
        parts = [part for part in self._nodes if hasattr(part, "lineno")]
        is_compound = any(getattr(self.node, name, None) for name in _BLOCKS)
        last = max([self.node.lineno, *(getattr(part, "end_lineno", 0) for part in parts[is_compound:])])
        return range(min(getattr(part, "lineno", 0) for part in parts), last + 1)

    @cached_property
    def targets(self) -> tuple[str, ...]:
        """Returns the variables and attributes that it assigns or writes into, or the parameters with a new default."""
        if self.node is self.function:
            others = (other._defaults.items() for other in self.hunk.opposite(self)) if self.id >= 0 else ()
            known = {item for each in others for item in each}
            return tuple(name for name, default in self._defaults.items() if (name, default) not in known)
        found = []
        for node in self._nodes:
            if isinstance(getattr(node, "ctx", None), ast.Store):
                while isinstance(node, ast.Subscript):
                    node = node.value
                found.append(ast.unparse(node))
        return tuple(dict.fromkeys(found))

    @cached_property
    def defines(self) -> set[str]:
        """Returns the names that it gives a value, without their owners: `eps` for `self.eps`."""
        imported = (alias.asname or alias.name for alias in self._nodes if isinstance(alias, ast.alias))
        return {name.rpartition(".")[2] for name in (*self.targets, *imported)}

    @cached_property
    def _defaults(self) -> dict[str, str]:
        """Maps a function's parameters to the source of their defaults."""
        if not isinstance(self.node, _FUNCTIONS):
            return {}
        args = self.node.args
        positional = zip((*args.posonlyargs, *args.args)[::-1], args.defaults[::-1], strict=False)
        pairs = (*positional, *zip(args.kwonlyargs, args.kw_defaults, strict=True))
        return {parameter.arg: ast.unparse(default) for parameter, default in pairs if default}

    @cached_property
    def uses(self) -> set[str]:
        """Returns the variables and attributes that it reads."""
        reads = (n for n in self._nodes if isinstance(getattr(n, "ctx", None), ast.Load))
        found = {getattr(node, "id", None) or getattr(node, "attr", "") for node in reads} - {"", "self"}
        return found | self.defines if isinstance(self.node, ast.AugAssign) else found

    @cached_property
    def constants(self) -> set[object]:
        return {node.value for node in self._nodes if isinstance(node, ast.Constant)}

    @cached_property
    def is_traced(self) -> bool:
        """Returns whether Python runs it during a test. It doesn't at import, or in a kernel."""
        decorators = self.function.decorator_list if self.function else None
        in_a_kernel = any("jit" in ast.unparse(decorator) for decorator in decorators or ())
        return decorators is not None and not in_a_kernel

    @property
    def is_a_new_call(self) -> bool:
        """Returns whether it only calls a method, which the other version doesn't call here."""
        match self.node:
            case ast.Expr(ast.Call(ast.Attribute(attr=method))):
                return not any(method in other.uses for other in self.hunk.opposite(self))
        return False

    @property
    def scope(self) -> tuple[str, str | None]:
        """Returns its file and the name of its function, which both versions share."""
        return self.path, self.function.name if self.function else None

    def watched(self) -> WatchedStatement:
        block = self.node.body if isinstance(self.node, ast.If | ast.While | ast.For) else None
        body = range(block[0].lineno, (block[-1].end_lineno or 0) + 1) if block else None
        return WatchedStatement(self.id, self.lines, self.targets, body, self.node is self.function)

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.header))


@dataclass(eq=False)
class Hunk:
    """A run of changed statements: the change's, and the base's that they replace."""

    new: list[Statement]
    old: list[Statement]
    # If it only removes statements: the change's line next to where they were.
    line: int

    def opposite(self, statement: Statement) -> list[Statement]:
        return self.old if statement.is_new else self.new


class Diff:
    """The changed statements of some files, in both versions. A statement's `id` is its index in `statements`."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []

    def add(self, path: str, new: str, old: str) -> None:
        head, base = (list(statements_in(parse(source))) for source in (new, old))
        before, after = ([(each.depth, ast.dump(each.header)) for each in version] for version in (base, head))
        for tag, old_start, old_end, start, end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
            if tag != "equal":
                line = _line_of_removal(head, start, base, range(old_start, old_end)) if tag == "delete" else 0
                hunk = Hunk(head[start:end], base[old_start:old_end], line)
                self._add_hunk(path, hunk, lines_of(new), lines_of(old))

    def _add_hunk(self, path: str, hunk: Hunk, new: list[str], old: list[str]) -> None:
        for own, lines, others, other_lines in ((hunk.new, new, hunk.old, old), (hunk.old, old, hunk.new, new)):
            known = {other_lines[line - 1].strip() for other in others for line in other.lines}
            for statement in own:
                is_code = (line for line in statement.lines if lines[line - 1].strip()[:1] not in ("", "#"))
                fresh = (line for line in is_code if lines[line - 1].strip() not in known)
                statement.id, statement.path, statement.hunk = len(self.statements), path, hunk
                statement.is_new, statement.new_lines = own is hunk.new, list(fresh) or [statement.lines[0]]
                self.statements.append(statement)


def _line_of_removal(head: list[Statement], start: int, base: list[Statement], removed: range) -> int:
    """Returns the change's line next to removed statements: before them, unless the next statement was nearer."""
    if not start:
        return head[0].lines[0] if head else 1
    gap_before = base[removed[0]].lines[0] - base[removed[0] - 1].lines[-1]
    if start < len(head) and base[removed.stop].lines[0] - base[removed[-1]].lines[-1] < gap_before:
        return head[start].lines[0]
    return head[start - 1].lines[-1]


def statements_in(outer: ast.AST, function: Function | None = None, depth: int = 0) -> Iterator[Statement]:
    """Yields the statements in a module or a block, in order, other than docstrings."""
    for node in (node for name in _BLOCKS for node in getattr(outer, name, ())):
        inside, level = (node, 0) if isinstance(node, _FUNCTIONS) else (function, depth)
        if isinstance(node, ast.stmt) and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            yield Statement(node, inside, level)
        yield from statements_in(node, inside, level + 1)
