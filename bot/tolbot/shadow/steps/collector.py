"""Collects the operands of the requested checks during a taped replay, and then the steps behind them."""

import os
import sys
import time
from collections import defaultdict
from functools import cache, partial

from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.model.entries import Tolerance
from tolbot.protocol.steps import Computation, StepsRequest
from tolbot.protocol.verdict import Verdict, as_a_clause
from tolbot.shadow.analysis.bound_operands import CallReader, CheckCall
from tolbot.shadow.analysis.op_check import OpChecker
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analysis.operands import Side
from tolbot.shadow.analysis.stored import stored_sources
from tolbot.shadow.analyzer import Analyzer, in_float64
from tolbot.shadow.steps.float64_steps import Float64Steps
from tolbot.shadow.tape.kernels.aten import AtenKernel
from tolbot.shadow.tape.ops import Kind, Op, ancestors, descendants, in_order
from tolbot.shadow.tape.recorder import TapeRecorder
from tolbot.tensors.internals.modes import unobserved


class StepCollector:
    """The listener that reads every call of the wanted checks, whether it passes or fails."""

    def __init__(self, recording: TapeRecorder, request: StepsRequest, seconds: float) -> None:
        self._recording, self._wanted, self._deadline = recording, request.checks, time.monotonic() + seconds
        self._is_changed = cache(lambda file: os.path.realpath(file) in request.statements)
        self._analyzer = Analyzer(recording, OpNames(str), seconds)
        self._checker = OpChecker(recording.storages.budget, measures=False)
        self._calls: dict[CheckKey, list[CheckCall | Verdict]] = defaultdict(list)

    def __call__(self, outcome: Outcome) -> None:
        is_wanted = outcome.key in self._wanted
        # A bound that is not wanted is still read, so that its subtractions aren't attributed to the next one.
        if is_wanted or outcome.comparison.bound:
            reader = CallReader(self._recording, outcome, passed=not is_wanted)
            call = self._analyzer.attempt(partial(reader.read, None))
            if is_wanted:
                self._calls[outcome.key].append(call)

    def computations(self) -> dict[CheckKey, Computation | str]:
        """Returns the steps behind each check that was reached. It must be called while the tape is still recording."""
        self._recording.prepare_for_analysis()
        with unobserved(), in_float64():
            found = {
                key: self._analyzer.attempt(partial(self._steps, calls, self._wanted[key]))
                for key, calls in self._calls.items()
            }
        return {key: as_a_clause(each) if isinstance(each, Verdict) else each for key, each in found.items()}

    def _steps(self, read: list[CheckCall | Verdict], tolerance: Tolerance) -> Computation | Verdict:
        calls = [call for call in read if isinstance(call, CheckCall)]
        if failure := next((call for call in read if isinstance(call, Verdict)), None):
            return failure
        site, operands = calls[0].site, {}

        def is_test_code(op: Op) -> bool:
            return op.code is None or site.code_kinds.is_test_file(op.code.co_filename)

        def is_in_both_versions(op: Op) -> bool:
            is_same = op.code is None or op.code in site.functions or not self._is_changed(op.code.co_filename)
            return op.kind is Kind.DATA or (isinstance(op.kernel, AtenKernel) and is_test_code(op) and is_same)

        for number, call in enumerate(calls):
            # Which is the likeliest depends on the values, so they go in the order in which they were computed.
            differences = sorted(
                call.differences, key=lambda each: (each.op.index if each.op else -1, each.place or ())
            )
            for term, difference in enumerate(differences or [call.compared]):
                sides = [Side.of("", ref) for ref in self._analyzer.refs(difference, broadcast=False)]
                for index, side in enumerate(sides):
                    sources = stored_sources(sides, index, call.stored_side if difference is call.compared else None)
                    # The project's own code may return a constant too.
                    is_stored = bool(sources) and all(map(is_test_code, sources))
                    operands[number, len(differences), term, index] = side.ref, is_stored
        # The test's casts of its inputs are the same in both versions, and their rounding would hide a version's own.
        behind = in_order(ancestors(ref.version for ref, _ in operands.values()))
        varying = set(descendants(behind, (op for op in behind if not is_in_both_versions(op))))
        inputs = {op for op in behind if op.traits.casts and op not in varying and not op.autocast}
        return Float64Steps(operands, inputs, self._recording, self._checker, self._deadline).computation(tolerance)


def imported_files() -> set[str]:
    """Returns the real path of each imported module."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {os.path.realpath(file) for file in files if isinstance(file, str)}
