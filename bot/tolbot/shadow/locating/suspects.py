"""Turns what the search found into suspects and a repair, worded by the strength of the evidence."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from tolbot.capture.sites.syntax import callee, node_at
from tolbot.model.spans import Parting
from tolbot.model.suspects import MAX_SUSPECTS, Repair, Suspect, merged
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.locating.definitions import arguments_of, has_literal, literal_of, variable_of
from tolbot.shadow.locating.edits import Edit, EditKind
from tolbot.shadow.locating.fault import Fault
from tolbot.shadow.locating.owners import Owner
from tolbot.shadow.locating.repairs import Found
from tolbot.shadow.locating.search import Leads
from tolbot.shadow.locating.steps import OPTIONS, Step
from tolbot.shadow.locating.unread import unread_behind
from tolbot.shadow.tape.ops import Kind, Line, Op

_ARITHMETIC = "add", "sub", "mul", "div"


class Wording:
    """The suspects for one fault."""

    def __init__(self, fault: Fault, leads: Leads, op_names: OpNames, owner_of: Callable[[Step], Owner]) -> None:
        self._fault, self._leads, self._op_names, self._owner_of = fault, leads, op_names, owner_of
        self._mine, self._theirs = fault.sides[leads.position].text, fault.sides[1 - leads.position].text
        self._differing = leads.matching.differing if leads.matching else []

    def added_to(self, verdict: Verdict) -> Verdict:
        """Returns the verdict with its suspects, and with `repair` and `parts_at` where there are any."""
        proof = next((found for found in self._leads.repairs if found.proved), None)
        fitted = (found for found in self._leads.repairs if not (found.proved or self._edits_the_reference(found)))
        hints = [self._for_repair(found) for found in fitted]
        parting = list(self._for_matching())
        verdict = replace(verdict)
        if proof:
            proved, first = self._for_repair(proof), [self._for_difference(step, "") for step in self._differing[:1]]
            if _is_one_change(proof.edit):
                verdict.repair = Repair(proved.file, proved.line, *_old_and_new(proof))
            leading = verdict.suspects if self._edits_the_reference(proof) else []
            verdict.suspects = merged(leading, [proved], verdict.suspects, self._for_literal(proof.edit), first)
        else:
            verdict.suspects = merged(verdict.suspects, hints[:1], parting, hints)
            if not parting and not self._fault.blames_a_kernel:
                verdict.suspects = merged(verdict.suspects, self._functions())
        if self._differing and self._has_common_ground:
            at = self._suspect(self._differing[0], "", "")
            verdict.parts_at = Parting(at.module, at.file, at.line)
        return verdict

    def _edits_the_reference(self, found: Found) -> bool:
        """Returns whether the edit is to the test code that an opaque kernel is held to, and not to the fault."""
        return self._fault.blames_a_kernel and self._owner_of(found.edit.steps[0]) >= Owner.TEST_FILE

    @property
    def _has_common_ground(self) -> bool:
        """Returns whether any step agrees, or the other side has the operator at which the sides first differ."""
        assert self._leads.matching
        name = self._differing[0].name
        return bool(self._leads.matching.agreeing_before(None)) or any(s.name == name for s in self._leads.other.steps)

    def _for_repair(self, found: Found) -> Suspect:
        edit, (old, new) = found.edit, _old_and_new(found)
        line = self._line_to_change(found)
        others = len({step.place for step in edit.steps} - {line}) if line == edit.steps[0].place else 0
        place = "{place}" + (f" and on {others} more line{'s' * (others > 1)}" if others else "")
        change = {
            EditKind.CONSTANT: f"with {_argument(edit)}{new} in place of {old} at {place}",
            EditKind.OMISSION: f"without {_named(edit.steps[0])} at {place}",
            EditKind.FACTOR: f"with the result of {_named(edit.steps[0])} at {place} multiplied by {new}",
            EditKind.MASK: f"with a {new} at {place}",
            EditKind.OFFSET: f"with the {new} {'in the last call ' * (len(edit.steps) == 1)}at {place}",
        }.get(edit.kind, f"with `{new}` in place of {_named(edit.steps[0])} at {place}")
        outcome = "both sides agree in float64"
        if self._fault.fixed is not None:
            outcome = f"{self._mine} matches {'the stored values' if self._fault.is_stored else self._theirs}"
        outcome += " in the check's first failing call" * self._fault.is_repeated
        if found.proved:
            return self._suspect(edit.steps[0], "repair", f"W{change[1:]}, {outcome}.", line)
        return self._suspect(edit.steps[0], "fitted", f"A hint, not a proof: {change}, {outcome}.", line)

    def _line_to_change(self, found: Found) -> Line | None:
        """Returns the edit's line, or the assignment of its mask, or of a number that nothing else uses."""
        edit, use, steps = found.edit, found.edit.steps[0].place, self._leads.side.graph.steps
        if use and edit.old == "mask":
            return next((line for line in arguments_of("where", use) if line < use), use)
        if edit.kind is not EditKind.CONSTANT or edit.number is None or not use or has_literal(edit.number, use):
            return use
        uses, computing = ({s.place for s in own if s.place} for own in (edit.steps, (s for s in steps if s.parents)))
        return variable_of(uses, computing) or use

    def _for_literal(self, edit: Edit) -> Iterator[Suspect]:
        """Yields the line on which an edit's number is written, if there is just one in its file."""
        use, number = edit.steps[0].place, edit.number
        if use and number and not float(number).is_integer() and (line := literal_of(number, use)):
            yield self._suspect(edit.steps[0], "literal", f"{_number(number)} is written at {{place}}.", line)

    def _for_matching(self) -> Iterator[Suspect]:
        """Yields the first step that differs, the last that agrees, and later ones that differ."""
        matching, first = self._leads.matching, next(iter(self._differing), None)
        agreeing = matching.agreeing_before(first) if matching else []
        results = (step for step in reversed(self._leads.side.steps) if step.is_kernel_result)
        start, theirs = first or next(results, None), self._fault.sides[1 - self._leads.position].ops
        if matching and start and (unread := unread_behind(start, theirs)):
            what = f"{unread.skipped:,} of the {unread.total:,} elements of `{unread.argument}` are never loaded"
            assert unread.load.place
            for line in (*arguments_of("load", unread.load.place)[:2], unread.load.place):
                yield self._suspect(
                    unread.load, "unread-input", f"Check the address or mask at {{place}}: {what}.", line
                )
        if first is None:
            return
        last = next((step for step in agreeing if step.place != first.place), None)
        if last and last is agreeing[0] and self._lacks_an_input(first):
            why = f"{self._theirs} uses an input that {self._mine} never reads"
            yield self._suspect(last, "last-agreement", f"A step may be missing after {{place}}: {why}.")
        if not self._has_common_ground:
            text = f"The sides have no intermediate value in common. The first step of {self._mine} is at {{place}}."
            yield self._suspect(first, "nothing-agrees", text)
            return
        yield self._for_difference(first, " The fault is there, or in an index, a mask or an argument that it gets.")
        if last:
            yield self._suspect(
                last, "last-agreement", "The other side has the values of {place}, if perhaps in another order."
            )
        later = {step.place: step for step in reversed(self._differing) if step.place != first.place}
        for step in islice((step for step in self._differing if later.get(step.place) is step), MAX_SUSPECTS):
            yield self._suspect(step, "later-difference", "The sides also differ at {place}.")

    def _for_difference(self, step: Step, caveat: str) -> Suspect:
        where = "in the backward pass of {place}" if step.op.forward else "at {place}"
        return self._suspect(
            step, "first-difference", f"The sides first differ in float64 {where}, in {_named(step)}.{caveat}"
        )

    def _lacks_an_input(self, first: Step) -> bool:
        """Returns whether the other side reads more of the data, and not in an operator like the first to differ."""
        mine, theirs = (
            {step.op for step in runs.behind if not step.parents and (step.op.weight or step.op.kind is Kind.DATA)}
            for runs in (self._leads.side, self._leads.other)
        )
        readers = (step for step in self._leads.other.steps if any(p.op in theirs - mine for p in step.parents))
        return mine < theirs and all(step.name != first.name for step in readers)

    def _functions(self) -> Iterator[Suspect]:
        """Yields the last line of each function that computed the result: the project's first, then the longest."""
        functions: dict[str, list[Step]] = defaultdict(list)
        for step in self._leads.side.steps:
            code = (step.op.forward or step.op).code
            if step.computes and step.place and code:
                functions[step.op.name if step.node else code.co_qualname].append(step)
        ranked = sorted(functions.items(), key=lambda f: (self._owner_of(f[1][-1]), -len({s.place for s in f[1]})))
        ranked = [each for each in ranked if self._owner_of(each[1][-1]) < Owner.TEST] or ranked
        for name, steps in ranked[:MAX_SUSPECTS]:
            role = "computed" if len(ranked) == 1 else f"is one of {len(ranked)} functions that computed"
            text = f"`{name}`, whose last step is at {{place}}, {role} {self._mine}."
            yield self._suspect(steps[-1], "computed-result", text)

    def _suspect(self, step: Step, evidence: str, text: str, line: Line | None = None) -> Suspect:
        line = line or step.place
        assert line
        return self._op_names.suspect(step.op.forward or step.op, line, evidence, text)


def _named(step: Step) -> str:
    """Returns a step's name, and that of the call which it is inside if the line has no such operation of its own."""
    op = step.op
    if op.backward and not op.forward and op.written and op.name == "add" and _called(op) == "backward":
        return "the accumulation into an earlier `.grad`"
    inside = "" if step.node or op.forward else _called(op)
    name = f"`{step.name}`" if step.name else "a step"
    return (
        f"the {name} inside `{inside}`"
        if step.name in _ARITHMETIC and inside.strip("_") not in ("", step.name)
        else name
    )


def _called(op: Op) -> str:
    """Returns the name of the function whose call ran an operator, or an empty string for an operator such as `+`."""
    with suppress(StopIteration):  # In a comprehension, the instruction is not the function's.
        if op.code and isinstance(node := node_at(op.code, op.instruction), ast.Call) and node.lineno <= op.line:
            return callee(node)
    return ""


def _is_one_change(edit: Edit) -> bool:
    """Returns False for a number that is typed on one of its lines, and so can't reach the others from there."""
    lines = {step.place for step in edit.steps if step.place}
    return len(lines) == 1 or not any(has_literal(edit.number or 0, line) for line in lines)


def _argument(edit: Edit) -> str:
    """Returns the start of a keyword argument, for an option whose default the line may not show."""
    step = edit.steps[0]
    names = (name for at, name in enumerate(step.op.arguments) if step.numbers.get(at) == edit.number)
    return next((f"{name}=" for name in names if name in OPTIONS and not step.node), "")


def _old_and_new(found: Found) -> tuple[str, str]:
    edit = found.edit
    if found.number is None:
        return edit.old, edit.new
    return edit.old if edit.kind is EditKind.FACTOR else _number(edit.number), _number(found.number)


def _number(number: float | None) -> str:
    return str(number) if isinstance(number, int) else f"{number:.10g}"
