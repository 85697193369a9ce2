"""The steps of diagnosing one test. It yields the replays that it needs, and does no I/O itself."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import count, islice

from msgspec.structs import replace

from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.reasons import Reason
from tolbot.model.results import TestResult
from tolbot.numerics.thresholds import CONFIRMING_INPUTS, CONFIRMING_ROUNDS, FEW_CONFIRMING_INPUTS, SIZING_INPUTS
from tolbot.protocol.autotune import may_be_retuned
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError, ReplayRequest
from tolbot.protocol.verdict import Verdict, because, graver
from tolbot.run.conclusion import conclude
from tolbot.run.miscompiles import may_be_miscompiled, with_fallback
from tolbot.run.sampling import Sample, Sampling

Steps = Generator[ReplayRequest, Replay, None]


class Investigation:
    def __init__(self, test: TestResult, bumped: dict[CheckKey, Tolerance]) -> None:
        """`bumped` has the base's tolerance for checks that pass only because theirs was widened."""
        self.test = test
        self.seconds = 0.0
        self._bumped = bumped
        self._verdicts: dict[CheckKey, Verdict] = {}
        self._samplings: dict[CheckKey, Sampling] = {}
        self._failing = [check.key for check in test.checks if _fails(check) or check.key in bumped]
        self._shadowed: set[tuple[CheckKey, int]] = set()
        self._names = [check.name for check in test.checks if check.former]
        self._variants = count(1)
        self._from_import = False
        self._compiled = False
        self._alone, self._redraws = False, False
        self._last_variant, self._drew_others = 0, False

    def steps(self) -> Steps:
        interruption = None
        try:
            yield from self._repeat()
            yield from self._shadow(
                {key: self._samplings[key].samples[0] for key in self._failing if key in self._samplings}
            )
            yield from self._seek_fallback()
            if any(key in self._failing for key in self._open()):
                yield from self._size()
                yield from self._confirm()
                yield from self._shadow_other(_sets_the_size)
                yield from self._shadow_other(lambda sampling: sampling.odd)
        except ReplayError as error:
            interruption = error
        self._conclude(interruption)
        if self._last_variant or (interruption and self._drew_others):
            with suppress(ReplayError):
                yield replace(self._ask(0), restores=True)

    def teardown_steps(self) -> Steps:
        """For when a kept fixture's teardown failed: this test may cause that, past its failing checks."""
        failure = self.test.failure
        if failure and failure.finished and not failure.then:
            failure.finished = False
            with suppress(ReplayError):
                replay = yield replace(self._ask(0), alone=True, batched=False, restores=True)
                failure.finished, failure.then = replay.error is None, replay.error

    def _ask(self, variant: int, overrides: dict[CheckKey, Tolerance] | None = None) -> ReplayRequest:
        self._last_variant, self._drew_others = variant, self._drew_others or variant > 0
        tolerances = self._bumped | (overrides or {})
        from_import = self._from_import and variant > 0
        return ReplayRequest(
            test=self.test.id,
            input_index=variant,
            from_import=from_import,
            alone=self._alone,
            batched=self._redraws and self._drew_others and not self._alone,
            overrides=tolerances,
            names=self._names,
        )

    def _open(self) -> dict[CheckKey, Sampling]:
        """The checks for which a tolerance may still be the answer."""
        closed = {key for key, v in self._verdicts.items() if not v.cause.traits.offer}
        return {key: sampling for key, sampling in self._samplings.items() if key not in closed}

    def _repeat(self) -> Steps:
        """Two replays must agree with each other and with the run. They go on past failures, to find them all."""
        first = yield replace(self._ask(0), pictures=True)
        if self._learn_names(first):
            first = yield replace(self._ask(0), pictures=True)
        second = yield self._ask(0)
        if second.reused and not self._agree(first, second):
            self._alone = True  # A kept fixture may carry state from one replay to the next.
            yield from self._repeat()
            return
        self._compiled, self._redraws = first.compiled, second.redraws
        self.test.nondeterministic_ops = sorted({*self.test.nondeterministic_ops, *first.result.nondeterministic_ops})
        replayed = {check.key: check for check in first.result.checks}
        for check in self.test.checks:
            retuned = may_be_retuned(check, replayed.get(check.key))
            if check.key in self._failing and not (_is_reproduced(check, first) or retuned):
                cut_short = _calls(first, check.key) < check.calls
                self._verdicts[check.key] = (cut_short and _stopped(first)) or _ORDER
        if not self._verdicts:
            self._adopt(first)
        for key in self._failing:
            if first.operand_hashes.get(key) != second.operand_hashes.get(key):
                shorter = min(second, first, key=lambda replay: _calls(replay, key))
                cut_short = _calls(first, key) != _calls(second, key)
                self._verdicts[key] = (cut_short and _stopped(shorter)) or _UNREPEATABLE
        for key, check in replayed.items():
            sample = Sample.of(first, key, 0)
            steady = first.operand_hashes.get(key) == second.operand_hashes.get(key) and key not in self._verdicts
            if sample and steady and not (check.exact or check.discarded or sample.stats.nonfinite):
                self._samplings[key] = Sampling(check.tolerance, [sample])

    def _learn_names(self, replay: Replay) -> bool:
        """A replay goes further than the run, so it may be the first to see two processes give two lines one name."""
        new = [check for check in replay.result.checks if check.former and check.name not in self._names]
        self._names = [*self._names, *(check.name for check in new)]
        by_line = {(check.former, check.file, check.line): check for check in reversed(new)}
        renamed = False
        for check in self.test.checks:
            if same := by_line.get((check.former or check.name, check.file, check.line)):
                old, check.name, check.former = check.key, same.name, same.former
                self._failing = [check.key if key == old else key for key in self._failing]
                self._bumped = {check.key if key == old else key: value for key, value in self._bumped.items()}
                renamed = True
        return renamed or any(check.key not in replay.operand_hashes for check in new if check.stats)

    def _agree(self, first: Replay, second: Replay) -> bool:
        own = (check for check in self.test.checks if check.key in self._failing)
        reproduced = all(_is_reproduced(check, first) for check in own)
        return reproduced and first.operand_hashes == second.operand_hashes and not (first.error or second.error)

    def _adopt(self, replay: Replay) -> None:
        """Takes over the checks that the first failure hid, and the later iterations of loops."""
        failure, known = self.test.failure, {check.key: check for check in self.test.checks}
        self._failing = [check.key for check in replay.result.checks if _fails(check)]
        if failure and failure.kind == "check":
            replayed = {check.key: check for check in replay.result.checks if check.key not in self._bumped}
            self.test.checks = list((known | replayed).values())
            self.test.metrics = replay.result.metrics or self.test.metrics
            stopped = any(_fails(check) and check.stats is None and check.exact for check in replay.result.checks)
            failure.finished = replay.result.outcome != "skipped" and replay.error is None
            failure.then = None if stopped else replay.error
            if failure.around:
                failure.add_error(failure.around)

    def _shadow(self, samples: dict[CheckKey, Sample]) -> Steps:
        for variant in sorted({sample.input_index for sample in samples.values()}):
            trails = {key: sample.operand_hashes for key, sample in samples.items() if sample.input_index == variant}
            figures = {key: samples[key].check for key in trails}
            try:
                verdicts = (yield replace(self._ask(variant), shadow=trails, measured=figures)).verdicts
            except OutOfBudgetError:
                raise
            except ReplayError as error:
                verdicts = dict.fromkeys(trails, error.verdict)
            late = {key for key, verdict in verdicts.items() if variant and verdict.reason is Reason.OUT_OF_TIME}
            for key in trails.keys() - late:
                self._take(key, variant, verdicts.get(key) or _NOT_REACHED)
            if late:
                raise OutOfBudgetError("diagnosis ran out of time (`diagnose-test-seconds` or `diagnose-seconds`)")

    def _take(self, key: CheckKey, variant: int, verdict: Verdict) -> None:
        earlier, sampling = self._verdicts.get(key), self._samplings[key]
        if variant == 0 or (earlier is None and verdict.cause.is_rounding):
            self._verdicts[key] = verdict
        elif earlier and (verdict.reason or not verdict.cause.is_rounding):
            if sampling.one_sided and not verdict.cause.is_rounding:
                del sampling.samples[1:]  # A golden value fits no other input.
            else:
                other = replace(verdict, explanation=f"On another input: {verdict.explanation}")
                self._verdicts[key] = graver(earlier, other)

    def _seek_fallback(self) -> Steps:
        """Where compiled code errs by more than rounding, the remedy is to run the faulty part eagerly."""
        suspects = {
            check.key: check
            for check in self.test.checks
            if self._compiled and check.key in self._failing and may_be_miscompiled(self._verdicts.get(check.key))
        }
        if not suspects:
            return
        try:
            outcome: Replay | ReplayError = yield replace(self._ask(0), bisect=list(suspects))
        except ReplayError as error:
            outcome = error
        for key, check in suspects.items():
            if verdict := with_fallback(check, self._verdicts.get(key), outcome):
                self._verdicts[key] = verdict

    def _size(self) -> Steps:
        yield from self._draw(2)
        if self._fixed():
            # The inputs may be made at import. Only a fresh process can tell.
            self._from_import = True
            fixed = self._fixed()
            yield from self._draw(1)
            self._from_import = self._fixed() != fixed
        if len(self._fixed()) < sum(key in self._failing for key in self._open()):
            for _ in range(SIZING_INPUTS - max(len(sampling.samples) for sampling in self._open().values())):
                if _settled(self._open().values()):
                    break
                yield from self._draw(1)
        yield from self._shadow_other(lambda sampling: sampling.worst, only_one_sided=True)

    def _fixed(self) -> list[CheckKey]:
        return [key for key, sampling in self._open().items() if key in self._failing and len(sampling.samples) == 1]

    def _draw(self, inputs: int) -> Steps:
        for _ in range(inputs):
            variant = next(self._variants)
            replay = yield self._ask(variant)
            for key, sampling in self._open().items():
                sampling.add(Sample.of(replay, key, variant))

    def _offers(self) -> dict[CheckKey, Sampling]:
        return {
            key: sampling
            for key, sampling in self._open().items()
            if (sampling.samples[0].check.governed or sampling.samples[0].check.bound)
            and any(not sample.check.passed for sample in sampling.samples)
        }

    def _confirm(self) -> Steps:
        """Runs the real comparator under each proposal, on inputs that it was not sized on and on the run's own."""
        for _ in range(CONFIRMING_ROUNDS):
            offers = {key: sampling for key, sampling in self._offers().items() if not sampling.worst.stats.nonfinite}
            proposals = {key: sampling.propose() for key, sampling in offers.items()}
            varying = any(len(sampling.samples) > 1 for sampling in offers.values())
            inputs = FEW_CONFIRMING_INPUTS if _settled(offers.values()) else CONFIRMING_INPUTS
            for variant in [*islice(self._variants, inputs if varying else 0), 0] if offers else ():
                replay = yield self._ask(variant, proposals)
                own = {key: sampling.samples[0].operand_hashes for key, sampling in offers.items()}
                if variant == 0 and replay.reused and not own.items() <= replay.operand_hashes.items():
                    self._alone = True  # Another test may have changed a kept fixture since.
                    replay = yield self._ask(variant, proposals)
                for key, sampling in offers.items():
                    sample = Sample.of(replay, key, variant)
                    if variant == 0 and (sample is None or sample.operand_hashes != sampling.samples[0].operand_hashes):
                        cut_short = _calls(replay, key) < sampling.samples[0].check.calls
                        self._verdicts[key] = (cut_short and _stopped(replay)) or _UNREPEATABLE
                    sampling.try_on(sample)
            missed = {variant for sampling in offers.values() for variant in sampling.missed} - {0}
            for variant in sorted(missed):
                replay = yield self._ask(variant)
                for key, sampling in offers.items():
                    sampling.add(Sample.of(replay, key, variant) if variant in sampling.missed else None)
            if not missed:
                return

    def _shadow_other(self, pick: Callable[[Sampling], Sample], only_one_sided: bool = False) -> Steps:
        """An input that sets the size or the kind of tolerance must itself be rounding."""
        worst = {}
        for key, sampling in self._offers().items():
            sample, verdict = pick(sampling), self._verdicts.get(key)
            vouched = verdict is None or verdict.cause.is_rounding or sampling.one_sided
            if (
                (key, sample.input_index) in self._shadowed
                or sample.input_index == 0
                or (only_one_sided and not sampling.one_sided)
            ):
                continue
            self._shadowed.add((key, sample.input_index))
            if sample.stats.nonfinite:
                self._take(key, sample.input_index, because(Reason.UNEXPLAINED_ERROR, "the result is NaN or infinite"))
            elif vouched:
                worst[key] = sample
        yield from self._shadow(worst)

    def _conclude(self, interruption: ReplayError | None) -> None:
        for check in self.test.checks:
            verdict, sampling = self._verdicts.get(check.key), self._samplings.get(check.key)
            own = check.key in self._failing
            if not own and (interruption or not verdict or not (sampling and sampling.confirmed)):
                continue
            if own and interruption and (verdict is None or verdict.cause.is_rounding):
                timed_out = isinstance(interruption, OutOfBudgetError)
                if verdict and sampling and timed_out and not any(one.stats.nonfinite for one in sampling.samples):
                    # Only the test's own input is known to be rounding, so no other may set the size.
                    verdict, sampling = (
                        _unsized(verdict, str(interruption)),
                        Sampling(sampling.against, sampling.samples[:1]),
                    )
                else:
                    verdict = interruption.verdict
            if verdict and (own or self.test.outcome == "failed"):
                against = self._bumped.get(check.key, check.tolerance)
                check.diagnosis = conclude(check, against, verdict, sampling, self.seconds)


def _sets_the_size(sampling: Sampling) -> Sample:
    return sampling.samples[0] if sampling.own_stands_for_the_worst else sampling.worst


def _settled(samplings: Iterable[Sampling]) -> bool:
    return all(sampling.settled for sampling in samplings if len(sampling.samples) > 1)


def _unsized(verdict: Verdict, why: str) -> Verdict:
    opening = because(Reason.UNSIZED, f"{why} before one was sized and confirmed on other inputs")
    return replace(verdict, reason=Reason.UNSIZED, explanation=f"{opening.explanation} {verdict.explanation}")


def _fails(check: Check) -> bool:
    return not check.passed and not check.discarded


def _is_reproduced(original: Check, replay: Replay) -> bool:
    """Only a failing check was hashed in the run."""
    replayed = next((check for check in replay.result.checks if check.key == original.key), None)
    if replayed is None:
        return False
    if original.passed:
        return bool(original.stats and replayed.stats and original.stats.max_abs == replayed.stats.max_abs)
    return not replayed.passed and original.digests in (replayed.digests, *replay.of_children)


def _calls(replay: Replay, key: CheckKey) -> int:
    return sum(check.calls for check in replay.result.checks if check.key == key)


def _stopped(replay: Replay) -> Verdict | None:
    """For a replay that did not get as far as a check: what ended it, if anything did."""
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
_ORDER = because(
    Reason.TEST_ORDER,
    "The failure depends on test order, or on the process: replayed alone with the same seeds, the test "
    "gives other values. Look for state that an earlier test leaves behind",
)
