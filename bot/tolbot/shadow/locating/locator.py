"""Finds the lines behind the faults of one test, which share its time and its budget of work."""

import time
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.model.suspects import Suspect, merged
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.locating.fault import Fault
from tolbot.shadow.locating.owners import owner_of
from tolbot.shadow.locating.search import search
from tolbot.shadow.locating.suspects import Wording
from tolbot.shadow.tape.ops import Op

# What the edited runs for one test may cost. It takes about 15 s.
_WORK = 1_500_000


class FaultLocator:
    """The searches on one tape."""

    def __init__(self, tape: Sequence[Op], code_kinds: CodeKinds, deadline: float, tries_edits: bool) -> None:
        self._tape, self._code_kinds, self._deadline = tape, code_kinds, deadline
        self._work: float = _WORK if tries_edits else 0
        # The operator of each repair so far, and its suspect.
        self._repaired: dict[Op, Suspect] = {}

    def with_suspects(self, verdict: Verdict, fault: Fault) -> Verdict:
        """Adds the lines that may have caused a fault. It takes at most half of the time that is left."""
        for op, suspect in self._repaired.items():
            if op not in fault.inputs and any(op in side.ops for side in fault.sides):
                text = (
                    f"This depends on {suspect.file}:{suspect.line}, where a change repairs another check of the test."
                )
                return replace(
                    verdict, suspects=merged([replace(suspect, evidence="same-test", text=text)], verdict.suspects)
                )
        owner = partial(owner_of, self._code_kinds, fault.test_code)
        leads = search(fault, self._tape, owner, self._work, (time.monotonic() + self._deadline) / 2)
        self._work -= leads.side.work
        verdict = Wording(fault, leads, OpNames(self._code_kinds.relative), owner).added_to(verdict)
        if verdict.suspects and verdict.suspects[0].evidence == "repair":
            self._repaired[leads.repairs[-1].edit.steps[0].op] = verdict.suspects[0]
        return verdict
