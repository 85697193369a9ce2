"""Searches taped replays of a test for the origins of its non-finite and nondeterministic checks."""

import time
from collections import defaultdict
from functools import cache, partial

from tolbot.capture.watcher import Outcome
from tolbot.model.checks import CheckKey
from tolbot.model.suspects import Suspect
from tolbot.protocol.replays import Replay, ReplayRequest
from tolbot.shadow.analysis.bound_operands import CallReader, CheckCall
from tolbot.shadow.analysis.op_names import OpNames
from tolbot.shadow.analyzer import Analyzer, in_float64
from tolbot.shadow.origins.bits import BitComparison, Fingerprints, fingerprint_of
from tolbot.shadow.origins.elements import Steps
from tolbot.shadow.origins.nonfinite import Origin, mismatched_element
from tolbot.shadow.tape.recorder import BORROWED_DATA_CHANGED, TapeRecorder
from tolbot.tensors.internals.modes import unobserved

# The first replay may fill a cache, and then only the second and the third run the same operators.
_MOST_REPLAYS = 3


class OriginSearch:
    """The listener that reads the calls of the requested checks. It lasts for several replays, each with a new tape."""

    _recording: TapeRecorder
    _analyzer: Analyzer

    def __init__(self, request: ReplayRequest, names: OpNames) -> None:
        self.suspects: dict[CheckKey, list[Suspect]] = {}
        self._wanted, self._names, self._deadline = request.origins, names, time.monotonic() + request.seconds
        self._replays = 0
        self._calls: dict[CheckKey, list[CheckCall]] = defaultdict(list)
        self._earlier: dict[CheckKey, Fingerprints] = {}

    @property
    def needs_a_replay(self) -> bool:
        unanswered = self._wanted.keys() - self.suspects.keys()
        return bool(unanswered) and self._replays < _MOST_REPLAYS and time.monotonic() < self._deadline

    def begin(self, recording: TapeRecorder) -> None:
        self._recording, self._analyzer = recording, Analyzer(recording, self._names, 0.0)
        self._fingerprint = cache(partial(fingerprint_of, deadline=self._deadline))
        self._replays += 1

    def __call__(self, outcome: Outcome) -> None:
        is_wanted = outcome.key in self._wanted and outcome.key not in self.suspects
        # A bound that is not wanted is still read, so that its subtractions aren't attributed to the next one.
        if is_wanted or outcome.comparison.bound:
            reader = CallReader(self._recording, outcome, passed=outcome.passed or not is_wanted)
            if isinstance(call := self._analyzer.attempt(partial(reader.read, None)), CheckCall) and is_wanted:
                self._calls[outcome.key].append(call)

    def finish(self, replay: Replay) -> None:
        """Searches the tape, which must still be recording. A search that fails gives no suspect."""
        self._recording.prepare_for_analysis()
        replayed = {check.key: check.stats.nonfinite for check in replay.result.checks if check.stats}
        for key in self._wanted.keys() - self.suspects.keys():
            count = self._wanted[key]
            search = partial(self._nonfinite, key, replayed.get(key) == count) if count else partial(self._bits, key)
            with unobserved(), in_float64():
                found = self._analyzer.attempt(search)
            if found is not None and self._recording.failure is not BORROWED_DATA_CHANGED:
                self.suspects[key] = found if isinstance(found, list) else []
        self._calls.clear()

    def _nonfinite(self, key: CheckKey, is_reproduced: bool) -> list[Suspect]:
        """Follows the first failing call that has a NaN or an infinity.

        The tape fills uninitialised memory with NaN, so only for that origin may their number differ from the run's.
        """
        for call in (call for call in self._calls[key] if not call.passed):
            for difference in (call.direct_operands, *call.differences[:1]):
                if found := mismatched_element(self._analyzer.refs(difference)):
                    origin = Origin(Steps(self._recording.storages, self._deadline), found[1])
                    operand = "the check" if call.overshoot is not None else f"`{call.site.sides[found[0]]}`"
                    suspects = origin.suspects(self._names, operand)
                    if suspects and (is_reproduced or origin.is_uninitialised):
                        return suspects
            if found:
                break
        return []

    def _bits(self, key: CheckKey) -> list[Suspect] | None:
        """Compares with the replay before. Returns None if that takes one more replay."""
        refs = [ref for call in self._calls[key] for ref in self._analyzer.refs(call.compared, broadcast=False)]
        comparison, earlier = BitComparison(refs, self._fingerprint), self._earlier.get(key)
        self._earlier[key] = comparison.fingerprints
        return None if earlier is None else comparison.suspects(earlier, self._names)
