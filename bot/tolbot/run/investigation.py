"""The steps of diagnosing one test, as a generator that yields the replays it needs and does no I/O itself."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import count, islice

from msgspec.structs import replace

from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.numerics.thresholds import CONFIRMING_INPUTS, CONFIRMING_ROUNDS, SIZING_INPUTS
from tolbot.protocol.autotune import may_be_retuned
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError, ReplayRequest
from tolbot.protocol.verdict import Verdict, because, more_severe
from tolbot.run.conclusion import conclude
from tolbot.run.miscompiles import may_be_miscompiled, with_fallback
from tolbot.run.origins import seek_origins
from tolbot.run.sampling import Sample, Sampling
from tolbot.run.ties import seek_ties

Steps = Generator[ReplayRequest, Replay, None]


class Investigation:
    """The diagnosis of one test: repeat it, shadow it, then size and confirm a tolerance for each failing check."""

    # How many other inputs are drawn before sizing may stop.
    _FIRST_DRAWS = 2

    def __init__(self, test: TestResult, base_tolerances: dict[CheckKey, Tolerance]) -> None:
        """Prepares to diagnose the failing checks, and those in `base_tolerances`, which pass only by a loosening."""
        self.test = test
        # The time that its replays have taken so far.
        self.seconds = 0.0
        self._base_tolerances = base_tolerances
        self._verdicts: dict[CheckKey, Verdict] = {}
        self._samplings: dict[CheckKey, Sampling] = {}
        self._failing = [check.key for check in test.checks if _fails(check) or check.key in base_tolerances]
        # Each check and input index, other than the run's own, that has been examined.
        self._shadowed: set[tuple[CheckKey, int]] = set()
        self._names = [check.name for check in test.checks if check.former]
        self._input_indices = count(1)
        # Whether other inputs need a fresh process each, because the test makes them at import.
        self._from_import = False
        self._compiled = False
        self._fresh_fixtures, self._redraws_fixtures = False, False
        self._last_input_index, self._drew_other_inputs = 0, False

    def steps(self) -> Steps:
        """Yields each replay request, and leaves a diagnosis on the test's checks.

        The caller sends each `Replay` back, or throws its `ReplayError` in.
        """
        if not self.test.unrepeatable:
            if self._failing:
                yield from self._diagnose()
            yield from seek_ties(self.test, self._names)
        yield from seek_origins(self.test, self._names)

    def _diagnose(self) -> Steps:
        interruption = None
        try:
            yield from self._repeat()
            yield from self._shadow(
                {key: self._samplings[key].samples[0] for key in self._failing if key in self._samplings}
            )
            yield from self._seek_fallback()
            if any(key in self._failing for key in self._open_checks()):
                yield from self._size()
                yield from self._confirm()
                yield from self._shadow_other(_sizing_sample)
                yield from self._shadow_other(lambda sampling: sampling.outlier)
        except ReplayError as error:
            interruption = error
        self._conclude(interruption)
        if self._last_input_index or (interruption and self._drew_other_inputs):
            with suppress(ReplayError):
                yield replace(self._request(0), restores_files=True)

    def teardown_steps(self) -> Steps:
        """Replays the test with its own fixtures, after a cached fixture's teardown failed.

        This test may be what breaks the teardown, in the code past its failing checks.
        """
        failure = self.test.failure
        if failure and failure.finished and not failure.then:
            failure.finished = False
            with suppress(ReplayError):
                replay = yield replace(self._request(0), fresh_fixtures=True, batched=False, restores_files=True)
                failure.finished, failure.then = replay.error is None, replay.error

    def _request(self, input_index: int, overrides: dict[CheckKey, Tolerance] | None = None) -> ReplayRequest:
        self._last_input_index, self._drew_other_inputs = input_index, self._drew_other_inputs or input_index > 0
        tolerances = self._base_tolerances | (overrides or {})
        from_import = self._from_import and input_index > 0
        return ReplayRequest(
            test=self.test.id,
            input_index=input_index,
            from_import=from_import,
            fresh_fixtures=self._fresh_fixtures,
            batched=self._redraws_fixtures and self._drew_other_inputs and not self._fresh_fixtures,
            overrides=tolerances,
            names=self._names,
        )

    def _open_checks(self) -> dict[CheckKey, Sampling]:
        """Returns the checks for which a tolerance may still be the answer."""
        closed = {key for key, v in self._verdicts.items() if not v.cause.traits.offer}
        return {key: sampling for key, sampling in self._samplings.items() if key not in closed}

    def _repeat(self) -> Steps:
        """Checks that two replays match each other and the run. They go on past failing checks, to find them all."""
        first = yield replace(self._request(0), pictures=True)
        if self._learn_names(first):
            first = yield replace(self._request(0), pictures=True)
        second = yield self._request(0)
        if second.reused_fixtures and not self._agree(first, second):
            self._fresh_fixtures = True  # A cached fixture may carry state from one replay to the next.
            yield from self._repeat()
            return
        self._compiled, self._redraws_fixtures = first.compiled, second.redraws_fixtures
        self.test.nondeterministic_ops = sorted({*self.test.nondeterministic_ops, *first.result.nondeterministic_ops})
        replayed = {check.key: check for check in first.result.checks}
        for check in self.test.checks:
            retuned = may_be_retuned(check, replayed.get(check.key))
            if check.key in self._failing and not (_is_reproduced(check, first) or retuned):
                ended_early = _call_count(first, check.key) < check.calls
                self._verdicts[check.key] = (ended_early and _why_stopped(first)) or _TEST_ORDER
        if not self._verdicts:
            self._adopt(first)
        for key in self._failing:
            if first.operand_hashes.get(key) != second.operand_hashes.get(key):
                shorter = min(second, first, key=lambda replay: _call_count(replay, key))
                ended_early = _call_count(first, key) != _call_count(second, key)
                self._verdicts[key] = (ended_early and _why_stopped(shorter)) or _UNREPEATABLE
        for key, check in replayed.items():
            sample = Sample.of(first, key, 0)
            steady = first.operand_hashes.get(key) == second.operand_hashes.get(key) and key not in self._verdicts
            if sample and steady and not (check.exact or check.discarded or check.scores or sample.stats.nonfinite):
                self._samplings[key] = Sampling(check.tolerance, [sample])

    def _learn_names(self, replay: Replay) -> bool:
        """Renames checks whose names a replay found to clash. Returns whether that replay must be repeated.

        A replay goes further than the run, so it may be the first to see two processes give two lines one name.
        """
        new = [check for check in replay.result.checks if check.former and check.name not in self._names]
        self._names = [*self._names, *(check.name for check in new)]
        by_line = {(check.former, check.file, check.line): check for check in reversed(new)}
        renamed = False
        for check in self.test.checks:
            if same := by_line.get((check.former or check.name, check.file, check.line)):
                old, check.name, check.former = check.key, same.name, same.former
                self._failing = [check.key if key == old else key for key in self._failing]
                self._base_tolerances = {
                    check.key if key == old else key: value for key, value in self._base_tolerances.items()
                }
                renamed = True
        return renamed or any(check.key not in replay.operand_hashes for check in new if check.stats)

    def _agree(self, first: Replay, second: Replay) -> bool:
        """Returns whether two replays reproduce the run's failures and match bit for bit, with no error."""
        own = (check for check in self.test.checks if check.key in self._failing)
        reproduced = all(_is_reproduced(check, first) for check in own)
        return reproduced and first.operand_hashes == second.operand_hashes and not (first.error or second.error)

    def _adopt(self, replay: Replay) -> None:
        """Copies into the test's result the checks that the first failure hid, and the later iterations of loops."""
        failure, known = self.test.failure, {check.key: check for check in self.test.checks}
        self._failing = [check.key for check in replay.result.checks if _fails(check)]
        if failure and failure.kind == "check":
            replayed = {check.key: check for check in replay.result.checks if check.key not in self._base_tolerances}
            replayed |= {key: check for key, check in known.items() if check.scores}  # A score keeps the run's value.
            self.test.checks = list((known | replayed).values())
            self.test.metrics = replay.result.metrics or self.test.metrics
            stopped = any(_fails(check) and check.stats is None and check.exact for check in replay.result.checks)
            failure.finished = replay.result.outcome != "skipped" and replay.error is None
            failure.then = None if stopped else replay.error
            if failure.around:
                failure.add_error(failure.around)

    def _shadow(self, samples: dict[CheckKey, Sample]) -> Steps:
        """Gets a verdict for each check on its sample's input, with one shadow replay for each input."""
        for input_index in sorted({sample.input_index for sample in samples.values()}):
            hashes = {
                key: sample.operand_hashes for key, sample in samples.items() if sample.input_index == input_index
            }
            measured = {key: samples[key].check for key in hashes}
            try:
                replay = yield replace(self._request(input_index), shadow=hashes, measured=measured)
                verdicts = verdicts_of(replay, hashes)
            except OutOfBudgetError:
                raise
            except ReplayError as error:
                verdicts = dict.fromkeys(hashes, error.verdict)
            late = {key for key, verdict in verdicts.items() if input_index and verdict.reason is Reason.OUT_OF_TIME}
            for key in hashes.keys() - late:
                self._add_verdict(key, input_index, verdicts[key])
            if late:
                raise OutOfBudgetError("diagnosis ran out of time (`diagnose-test-seconds` or `diagnose-seconds`)")

    def _add_verdict(self, key: CheckKey, input_index: int, verdict: Verdict) -> None:
        """Records a verdict. One for another input can only make the check's existing verdict more severe."""
        earlier, sampling = self._verdicts.get(key), self._samplings[key]
        sampling.has_stored_operand |= verdict.has_stored_operand
        if input_index == 0 and not verdict.truth_is_zero:
            sampling.reference_rms = verdict.reference_rms
        if input_index == 0 or (earlier is None and verdict.cause.is_rounding):
            self._verdicts[key] = verdict
        elif earlier and (verdict.reason or not verdict.cause.is_rounding):
            if sampling.one_sided and not verdict.cause.is_rounding:
                del sampling.samples[1:]  # A golden value fits no other input.
            else:
                other = replace(verdict, explanation=f"On another input: {verdict.explanation}")
                self._verdicts[key] = more_severe(earlier, other)

    def _seek_fallback(self) -> Steps:
        """Where compiled code has more error than rounding explains, looks for the faulty part to run eagerly."""
        suspects = {
            check.key: check
            for check in self.test.checks
            if self._compiled and check.key in self._failing and may_be_miscompiled(self._verdicts.get(check.key))
        }
        if not suspects:
            return
        try:
            outcome: Replay | ReplayError = yield replace(self._request(0), bisect=list(suspects))
        except ReplayError as error:
            outcome = error
        for key, check in suspects.items():
            if verdict := with_fallback(check, self._verdicts.get(key), outcome):
                self._verdicts[key] = verdict

    def _size(self) -> Steps:
        """Replays the test on other inputs, until the tolerances settle or there are `SIZING_INPUTS` of them."""
        yield from self._draw(self._FIRST_DRAWS)
        if self._with_fixed_inputs():
            # The inputs may be made at import. Only a fresh process can tell.
            self._from_import = True
            fixed = self._with_fixed_inputs()
            yield from self._draw(1)
            self._from_import = self._with_fixed_inputs() != fixed
        if len(self._with_fixed_inputs()) < sum(key in self._failing for key in self._open_checks()):
            for _ in range(SIZING_INPUTS - max(len(sampling.samples) for sampling in self._open_checks().values())):
                if _settled(self._open_checks().values()):
                    break
                yield from self._draw(1)
        yield from self._shadow_other(lambda sampling: sampling.worst, only_one_sided=True)

    def _with_fixed_inputs(self) -> list[CheckKey]:
        """Returns the failing checks for which no replay has yet drawn another input."""
        return [
            key for key, sampling in self._open_checks().items() if key in self._failing and len(sampling.samples) == 1
        ]

    def _draw(self, inputs: int) -> Steps:
        """Replays the test on that many new inputs, and adds each to the samples of the open checks."""
        for _ in range(inputs):
            input_index = next(self._input_indices)
            replay = yield self._request(input_index)
            for key, sampling in self._open_checks().items():
                sampling.add(Sample.of(replay, key, input_index))

    def _offers(self) -> dict[CheckKey, Sampling]:
        """Returns the open checks that fail on some input, and whose limit an entry or an edit could change."""
        return {
            key: sampling
            for key, sampling in self._open_checks().items()
            if (sampling.samples[0].check.governed or sampling.samples[0].check.bound)
            and any(not sample.check.passed for sample in sampling.samples)
        }

    def _confirm(self) -> Steps:
        """Runs the real comparator under each proposal, on inputs that it was not sized on and on the run's own.

        A proposal that has settled has already held on such inputs, so it is tried on the one that set its size.
        """
        for _ in range(CONFIRMING_ROUNDS):
            offers = {key: sampling for key, sampling in self._offers().items() if not sampling.worst.stats.nonfinite}
            proposals = {key: sampling.start_trial() for key, sampling in offers.items()}
            if _settled(offers.values()):
                others = sorted({_sizing_sample(sampling).input_index for sampling in offers.values()} - {0})
            else:
                others = list(islice(self._input_indices, CONFIRMING_INPUTS))
            for input_index in [*others, 0] if offers else ():
                replay = yield self._request(input_index, proposals)
                own = {key: sampling.samples[0].operand_hashes for key, sampling in offers.items()}
                if input_index == 0 and replay.reused_fixtures and not own.items() <= replay.operand_hashes.items():
                    self._fresh_fixtures = True  # Another test may have changed a cached fixture since.
                    replay = yield self._request(input_index, proposals)
                for key, sampling in offers.items():
                    sample = Sample.of(replay, key, input_index)
                    if input_index == 0 and (
                        sample is None or sample.operand_hashes != sampling.samples[0].operand_hashes
                    ):
                        ended_early = _call_count(replay, key) < sampling.samples[0].check.calls
                        self._verdicts[key] = (ended_early and _why_stopped(replay)) or _UNREPEATABLE
                    sampling.record_trial(sample)
            missed = {input_index for sampling in offers.values() for input_index in sampling.missed} - {0}
            for input_index in sorted(missed):
                replay = yield self._request(input_index)
                for key, sampling in offers.items():
                    sampling.add(Sample.of(replay, key, input_index) if input_index in sampling.missed else None)
            if not missed:
                return

    def _shadow_other(self, pick: Callable[[Sampling], Sample], only_one_sided: bool = False) -> Steps:
        """Shadows the input that `pick` chooses for each check, unless that has been done.

        The failure on an input that sets the size or the kind of tolerance must itself be rounding.
        """
        worst = {}
        for key, sampling in self._offers().items():
            sample, verdict = pick(sampling), self._verdicts.get(key)
            needs_shadow = verdict is None or verdict.cause.is_rounding or sampling.one_sided
            if (
                (key, sample.input_index) in self._shadowed
                or sample.input_index == 0
                or (only_one_sided and not sampling.one_sided)
            ):
                continue
            self._shadowed.add((key, sample.input_index))
            if sample.stats.nonfinite:
                self._add_verdict(
                    key, sample.input_index, because(Reason.UNEXPLAINED_ERROR, "the result is NaN or infinite")
                )
            elif needs_shadow:
                worst[key] = sample
        yield from self._shadow(worst)

    def _conclude(self, interruption: ReplayError | None) -> None:
        """Stores each check's diagnosis. After an `interruption`, no check gets a suggestion."""
        for check in self.test.checks:
            verdict, sampling = self._verdicts.get(check.key), self._samplings.get(check.key)
            failed_in_run = check.key in self._failing
            if not failed_in_run and (interruption or not verdict or not (sampling and sampling.confirmed)):
                continue
            if failed_in_run and interruption and (verdict is None or verdict.cause.is_rounding):
                timed_out = isinstance(interruption, OutOfBudgetError)
                if verdict and sampling and timed_out and not any(s.stats.nonfinite for s in sampling.samples):
                    # Only the test's own input is known to be rounding, so no other may set the size.
                    verdict, sampling = (
                        unsized(verdict, str(interruption)),
                        Sampling(sampling.against, sampling.samples[:1]),
                    )
                else:
                    verdict = interruption.verdict
            if verdict and (failed_in_run or self.test.outcome == "failed"):
                against = self._base_tolerances.get(check.key, check.tolerance)
                check.diagnosis = conclude(check, against, verdict, sampling, self.seconds)


def _sizing_sample(sampling: Sampling) -> Sample:
    """Returns the sample that sets the tolerance, or the test's own where that covers it."""
    return sampling.samples[0] if sampling.own_input_covers_worst else sampling.worst


def _settled(samplings: Iterable[Sampling]) -> bool:
    return all(sampling.settled for sampling in samplings if len(sampling.samples) > 1)


def unsized(verdict: Verdict, why: str) -> Verdict:
    """Marks a verdict of rounding as one for which time ran out before sizing had finished."""
    opening = because(Reason.UNSIZED, f"{why} before one was sized and confirmed on other inputs")
    return replace(verdict, reason=Reason.UNSIZED, explanation=f"{opening.explanation} {verdict.explanation}")


def _fails(check: Check) -> bool:
    return not (check.passed or check.discarded or check.scores)


def _is_reproduced(original: Check, replay: Replay) -> bool:
    """Returns whether a replay gave a check the same values as the run.

    The run hashes only failing checks, so a passing one is compared by its greatest absolute difference.
    """
    replayed = next((check for check in replay.result.checks if check.key == original.key), None)
    if replayed is None:
        return False
    if original.passed:
        return bool(original.stats and replayed.stats and original.stats.max_abs == replayed.stats.max_abs)
    return not replayed.passed and original.digests in (replayed.digests, *replay.child_hashes)


def _call_count(replay: Replay, key: CheckKey) -> int:
    return sum(check.calls for check in replay.result.checks if check.key == key)


def verdicts_of(shadow: Replay, keys: Iterable[CheckKey]) -> dict[CheckKey, Verdict]:
    """Returns a shadow replay's verdict on each check. For one that it did not reach, that says what stopped it."""
    verdicts = {}
    for key in keys:
        verdict = shadow.verdicts.get(key, _NOT_REACHED)
        is_unreached = verdict.reason is Reason.NOT_REPRODUCED and not _call_count(shadow, key)
        verdicts[key] = (is_unreached and _why_stopped(shadow)) or verdict
    return verdicts


def _why_stopped(replay: Replay) -> Verdict | None:
    """Returns a verdict that says what ended a replay before it reached a check, if an error or a skip did."""
    if replay.error:
        error = replay.error.partition("\n")[0][:300].rstrip(".")
        return because(Reason.REPLAY_FAILED, f"the test could not run again, since a replay stopped with {error}")
    if replay.result.outcome == "skipped":
        return because(Reason.REPLAY_FAILED, "the test could not run again, since it skipped itself in a replay")
    return None


_NOT_REACHED = because(Reason.NOT_REPRODUCED, "the float64 replay did not reach the check")
_UNREPEATABLE = because(
    Reason.UNREPEATABLE,
    "Two replays with the same seeds gave different bits. Look for a race, an unseeded generator, "
    "uninitialised memory, or state that the test both reads and changes",
)
_TEST_ORDER = because(
    Reason.TEST_ORDER,
    "The failure depends on test order, or on the process: replayed alone with the same seeds, the test "
    "gives other values. Look for state that an earlier test leaves behind",
)
