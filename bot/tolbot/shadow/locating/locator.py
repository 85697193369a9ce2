"""Finds the lines behind the faults of one test, which share its time and its budget of work."""

import time
from collections.abc import Sequence
from functools import partial

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.locating.fault import Fault
from tolbot.shadow.locating.owners import owner_of
from tolbot.shadow.locating.search import search
from tolbot.shadow.locating.suspects import Wording
from tolbot.shadow.tape.ops import Line, Op

# What the edited runs for one test may cost. It takes about 15 s.
_WORK = 1_500_000


class FaultLocator:
    """The searches on one tape. Together they take at most half of the time that is left until `deadline`."""

    def __init__(self, tape: Sequence[Op], code_kinds: CodeKinds, deadline: float, tries_edits: bool) -> None:
        self._tape, self._code_kinds, self._deadline = tape, code_kinds, (time.monotonic() + deadline) / 2
        self._work: float = _WORK if tries_edits else 0
        # The lines of the edits that have worked. One bug often fails several checks.
        self._repaired: set[Line | None] = set()

    def with_suspects(self, verdict: Verdict, fault: Fault) -> Verdict:
        """Adds the lines that may have caused a fault."""
        owner = partial(owner_of, self._code_kinds, fault.test_code)
        leads = search(fault, self._tape, owner, self._repaired, self._work, self._deadline)
        self._work -= leads.side.work
        self._repaired.update(found.edit.steps[0].place for found in leads.repairs if found.proved)
        return Wording(fault, leads, OpNames(self._code_kinds.relative), owner).added_to(verdict)
