"""Names the changed lines behind the first steps that differ between two versions of the code."""

import ast
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from enum import IntEnum
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tolbot.protocol.steps import Execution, Source, Step, StepsAnswer, Value
from tolbot.run.against.matching import Trail
from tolbot.run.against.statements import Hunk, Statement, parse, read_source, statements_in

# Two real values are the same within this many units of the last bit. The code before them may round differently.
_SAME_VALUE_UNITS = 32
# That a statement and a step both have one of these says nothing.
_COMMON_NUMBERS = {-1, 0, 1, 2}


class Link(IntEnum):
    """How a changed statement bears on a differing step, the strongest first."""

    # It gave the step a number, a shape or a view that is not the base's.
    FEEDS_ANOTHER_VALUE = 0
    # The base computed a step there that the change lacks.
    REMOVED = 1
    COMPUTES = 2
    # It ran earlier, and assigned, passed or decided something else than in the base.
    GAVE_ANOTHER_VALUE = 3
    # It calls the layer that computes the step.
    CALLS = 4
    # It feeds or calls the step, and its values could not be compared.
    LEADS_TO = 5
    # It computes a later step, which may only inherit the difference.
    COMPUTES_LATER = 6
    RAN_BEFORE = 7


class Lead(NamedTuple):
    """A changed statement, as a line of the change's file, and the step that it bears on."""

    link: Link
    path: str
    line: int
    step: Step


class Version:
    """What one version of the code did in a replay, in terms of its changed statements."""

    def __init__(self, statements: Sequence[Statement], places: Mapping[str, str], answer: StepsAnswer) -> None:
        """`places` maps the real path of each changed file to its path in the repository."""
        self.places, self.executions = places, answer.executions
        ran = {places.get(module) for module in answer.modules}
        wanted = {execution.statement for execution in self.executions}
        self.statements = {each.id: each for each in statements if each.path in ran or each.id in wanted}
        self._by_line = {(statement.path, line): statement for statement in statements for line in statement.lines}
        self.hunks_run = {self.statements[execution.statement].hunk for execution in self.executions}
        self._with_nodes = [execution for execution in self.executions if execution.autograd_nodes]
        self._forward_statement = cache(self._innermost_to_make)
        # By the hunk or the function, and by how often the statement had run before. Then by name.
        self.values: dict[tuple[object, int], dict[str, list[Value]]] = defaultdict(dict)
        self.turns: list[int] = []
        counts: Counter[int] = Counter()
        for execution in self.executions:
            statement, turn = self.statements[execution.statement], counts[execution.statement]
            self.turns.append(turn)
            counts[execution.statement] += 1
            for scope, (name, value) in product((statement.hunk, statement.scope), execution.values.items()):
                self.values[scope, turn].setdefault(name, []).append(value)

    def statement_of(self, step: Step) -> Statement | None:
        """Returns the changed statement that holds the step's line, or whose backward pass it is part of."""
        own = self._by_line.get((self.places.get(step.file, ""), step.line))
        # A built-in backward operator has the line of the call to `backward`, which only starts it.
        if step.autograd_node is not None and (own is None or own.uses & {"backward", "grad"}):
            return self._forward_statement(step.autograd_node) or own
        return own

    def _innermost_to_make(self, node: int) -> Statement | None:
        made = (each for each in self._with_nodes[::-1] if node in each.autograd_nodes)
        return next((self.statements[execution.statement] for execution in made), None)


class Search:
    """The search of one version's changed statements. With `by_precision`, another dtype is another value."""

    def __init__(
        self, own: Version, other: Version, trail: Trail, other_numbers: set[float], *, by_precision: bool
    ) -> None:
        self._other_numbers = other_numbers
        self._own, self._other, self._trail, self._by_precision = own, other, trail, by_precision

    @cached_property
    def hunks(self) -> set[Hunk]:
        """Returns the hunks in which a differing step was computed."""
        return {statement.hunk for statement in self.computing}

    @cached_property
    def computing(self) -> dict[Statement, Step]:
        """Maps each changed statement that computes differing steps to the first of them."""
        found: dict[Statement, Step] = {}
        for step in self._trail.differing:
            if statement := self._own.statement_of(step):
                found.setdefault(statement, step)
        return found

    def leads(self, step: Step) -> list[tuple[Link, Statement]]:
        """Returns the changed statements that may have made a step differ although its inputs don't."""
        names = self.names_behind(step)
        found = [*self._traced(step, names)]
        # A number that a traced statement gave needs no other source.
        numbers = set() if any(link is Link.FEEDS_ANOTHER_VALUE for link, _ in found) else set(step.numbers)
        found += self._untraced(step, names, numbers - self._other_numbers - _COMMON_NUMBERS)
        # The first value to differ is the cause of later ones. Of the other statements, the latest is the likeliest.
        altered = [lead for lead in found[::-1] if lead[0] in (Link.FEEDS_ANOTHER_VALUE, Link.GAVE_ANOTHER_VALUE)]
        leads, wrong = [], set[str]()
        for link, statement in altered:
            leads.append((link if wrong.isdisjoint(statement.uses) else Link.LEADS_TO, statement))
            wrong |= statement.defines
        if own := self._own.statement_of(step):
            # If the other version never came to these lines, the two parted earlier.
            is_bypassed = own.is_traced and own.hunk.opposite(own) and own.hunk not in self._other.hunks_run
            link = Link.CALLS if step.is_in_a_layer else Link.COMPUTES
            leads.append((Link.COMPUTES_LATER if is_bypassed else link, own))
        return leads + [lead for lead in found if lead[0] >= Link.LEADS_TO]

    def removed(self, names: set[str]) -> Iterator[tuple[Link, Statement]]:
        """Yields the statements that ran, have no replacement, and set one of these names."""
        computing = {self._own.statement_of(step) for step in self._trail.own.steps if step.source is Source.ARITHMETIC}
        for execution in self._own.executions:
            statement = self._own.statements[execution.statement]
            if not statement.hunk.opposite(statement) and statement.defines & names:
                is_a_number = not any(value.made_at for value in execution.values.values())
                if statement in computing or is_a_number:
                    yield Link.GAVE_ANOTHER_VALUE if is_a_number else Link.REMOVED, statement

    def _traced(self, step: Step, names: set[str]) -> Iterator[tuple[Link, Statement]]:
        """Yields the statements that Python ran before or around the step, the latest first."""
        read = {self._trail.own.steps[index].time for index in step.reads}
        for execution, turn in zip(self._own.executions[::-1], self._own.turns[::-1], strict=True):
            if execution.start > step.time:
                continue
            statement, is_running = self._own.statements[execution.statement], execution.end > step.time
            # While a statement is running, only the arguments that it passed have been given.
            values = {name: value for name, value in execution.values.items() if not is_running or "(" in name}
            verdicts = {name: self._differs(statement, name, turn, value) for name, value in values.items()}
            feeding = {name for name, value in values.items() if _feeds(name, value, step, read, names)}
            # A tensor that the statement computed is a step of its own, which may only inherit the difference.
            passed_on = (name for name in feeding if all(time < execution.start for time in values[name].made_at))
            overwrites = any(self._is_newly_in_place(statement, name, values[name]) for name in feeding)
            if any(verdicts[name] for name in passed_on):
                yield Link.FEEDS_ANOTHER_VALUE, statement
            elif overwrites or any(verdicts[name] and not self._is_cleared(values[name], execution) for name in values):
                yield Link.GAVE_ANOTHER_VALUE, statement
            elif statement.is_a_new_call and not is_running:
                # It is there for its effect, as `model.eval()` is, and the other version lacks it.
                yield Link.GAVE_ANOTHER_VALUE, statement
            elif None in verdicts.values() or not verdicts:
                leads_to = is_running or any(verdicts[name] is None for name in feeding) or statement.defines & names
                yield Link.LEADS_TO if leads_to else Link.RAN_BEFORE, statement

    def _is_newly_in_place(self, statement: Statement, name: str, value: Value) -> bool:
        others = self._other.values[statement.hunk, 0].get(name, ())
        return value.in_place and not any(other.in_place for other in others)

    def _is_cleared(self, value: Value, execution: Execution) -> bool:
        """Returns whether a statement computed a tensor from which the old values came again further on."""
        return bool(value.made_at) and all(t >= execution.start and t in self._trail.cleared for t in value.made_at)

    def _untraced(self, step: Step, names: set[str], numbers: set[float]) -> Iterator[tuple[Link, Statement]]:
        """Yields the statements that ran at import or in a kernel. Only a new literal shows that one differs."""
        for statement in reversed(self._own.statements.values()):
            if statement.is_traced or self._agrees_throughout(statement):
                continue
            literals = statement.constants.difference(
                *(other.constants for other in statement.hunk.opposite(statement))
            )
            is_named = not statement.defines.isdisjoint(names)
            if statement.function is None:
                if is_named or literals & numbers:
                    yield Link.FEEDS_ANOTHER_VALUE if literals else Link.LEADS_TO, statement
                elif literals:
                    yield Link.RAN_BEFORE, statement
            elif statement.function.name in {step.name, *names} or (is_named and self._is_beside(statement, step)):
                yield Link.GAVE_ANOTHER_VALUE if literals else Link.LEADS_TO, statement
            elif self._is_beside(statement, step):
                yield Link.RAN_BEFORE, statement

    def _is_beside(self, statement: Statement, step: Step) -> bool:
        function = statement.function
        same_file = self._own.places.get(step.file) == statement.path
        return same_file and function is not None and function.lineno <= step.line <= (function.end_lineno or 0)

    def _agrees_throughout(self, statement: Statement) -> bool:
        """Returns whether the statement computes steps, none of which differ."""
        return statement in self._with_steps and statement not in self.computing

    @cached_property
    def _with_steps(self) -> set[Statement | None]:
        return {self._own.statement_of(step) for step in self._trail.own.steps if step.signature and not step.numbers}

    def _differs(self, statement: Statement, name: str, turn: int, value: Value) -> bool | None:
        """Returns whether the other version gave this name another value here. None if it has no such name."""
        # A statement that moved is in two hunks.
        for scope in (statement.hunk, *[statement.scope] * (name not in ("branch", "return"))):
            if name in self._other.values[scope, 0] or name in self._other.values[scope, turn]:
                return not any(self._is_same(value, other) for other in self._other.values[scope, turn].get(name, ()))
        if name == "branch":  # Only this version has it.
            return value.text == "True"
        others = (other for values in self._other.values[statement.hunk, turn].values() for other in values)
        return False if any(self._is_same(value, other) for other in others) else None

    def _is_same(self, first: Value, second: Value) -> bool:
        if first.text != second.text or len(first.parts) != len(second.parts):
            return False
        return all(
            a.distance(b) <= _SAME_VALUE_UNITS * 2.0 ** -min(a_bits, b_bits) * a.norm
            and (a_bits == b_bits or not self._by_precision)
            for (a, a_bits), (b, b_bits) in zip(first.parts, second.parts, strict=True)
        )

    def names_behind(self, step: Step) -> set[str]:
        """Returns the names that the step's statement reads, and those behind them that no step computed."""
        statements = _statements_of(step.file)
        own = next((statement for statement in statements[::-1] if step.line in statement.lines), None)
        if own is None:
            return set()
        computed = sorted(
            {other.line for other in self._trail.own.steps if other.file == step.file and other.signature}
        )
        names = set(own.uses)
        for earlier in statements[: statements.index(own)][::-1]:
            at = bisect_left(computed, earlier.lines[0])
            has_steps = at < len(computed) and computed[at] in earlier.lines
            if earlier.function in (own.function, None) and earlier.defines & names and not has_steps:
                names |= earlier.uses
        return names


def _feeds(name: str, value: Value, step: Step, read: set[int], names: set[str]) -> bool:
    """Returns whether a value goes into a step: as a tensor that it reads, as its number, or by its name."""
    if value.made_at:
        return not read.isdisjoint(value.made_at)
    sizes = {abs(number) for number in step.numbers} - _COMMON_NUMBERS
    is_its_number = any(part.norm in sizes for part, _ in value.parts)
    return is_its_number or name.rpartition(".")[2].rpartition("(")[2].rstrip(")") in names


@cache
def _statements_of(file: str) -> list[Statement]:
    return list(statements_in(parse(read_source(Path(file)))))


def rank_leads(head: Search, base: Search, head_steps: Sequence[Step], base_steps: Sequence[Step]) -> list[Lead]:
    """Returns the changed lines behind each version's first differing steps, the best first, each line once."""
    leads = []
    for position, step in enumerate(head_steps[:3]):
        for link, statement in head.leads(step):
            weakened = max(link, Link.COMPUTES_LATER) if position else link
            leads.append(Lead(weakened, statement.path, _line_in(statement, step), step))
    for step in base_steps[:1]:
        for link, statement in base.leads(step):
            # If the change computes differing steps in that hunk too, its own lines say more.
            computes = link in (Link.COMPUTES, Link.CALLS)
            is_missing = computes and statement.hunk not in head.hunks
            is_gone = not statement.hunk.new or statement.is_a_new_call
            if computes or is_gone:
                weakest = Link.GAVE_ANOTHER_VALUE if is_gone and not computes else Link.LEADS_TO
                moved = Link.REMOVED if is_missing else max(link, weakest)
                leads.append(Lead(moved, statement.path, _line_in_the_change(statement), step))
    for step in head_steps[:1]:
        removed = base.removed(head.names_behind(step))
        leads += (Lead(link, statement.path, statement.hunk.line, step) for link, statement in removed)
    later = head.computing.items()
    leads += (Lead(Link.COMPUTES_LATER, statement.path, _line_in(statement, step), step) for statement, step in later)
    best: dict[tuple[str, int], Lead] = {}
    for lead in sorted(leads, key=lambda lead: lead.link):
        best.setdefault((lead.path, lead.line), lead)
    return list(best.values())


def _line_in(statement: Statement, step: Step) -> int:
    return step.line if step.line in statement.new_lines else statement.new_lines[0]


def _line_in_the_change(old: Statement) -> int:
    """Returns the line of the statement that replaced one of the base's, or else the line where that one was."""
    text = ast.unparse(old.node)

    def likeness(new: Statement) -> tuple[bool, float]:
        return bool(new.defines & old.defines), SequenceMatcher(None, text[:200], ast.unparse(new.node)[:200]).ratio()

    return max(old.hunk.new, key=likeness).new_lines[0] if old.hunk.new else old.hunk.line
