"""Diagnoses the checks that fail on other inputs, each on its worst input."""

from collections import defaultdict
from collections.abc import Collection, Generator, Mapping
from itertools import count

from msgspec.structs import replace

from tolbot.model.causes import Cause
from tolbot.model.checks import Check, CheckKey
from tolbot.model.reasons import Reason
from tolbot.model.results import Failure, TestResult
from tolbot.numerics.thresholds import EARLY_STOP_CONFIRMING_INPUTS
from tolbot.protocol.replays import OutOfBudgetError, Replay, ReplayError, ReplayRequest, out_of_time
from tolbot.protocol.verdict import Verdict, more_severe
from tolbot.run.conclusion import conclude
from tolbot.run.investigation import Investigation, Steps, unsized, verdicts_of
from tolbot.run.sampling import Sample
from tolbot.run.seeds.survey import Survey, Trial
from tolbot.run.ties import seek_ties

# For each check, the verdict on each input that was shadowed.
Verdicts = dict[CheckKey, dict[int, Verdict]]


class WorstInputs:
    """The search for each check's worst input, and its diagnosis there.

    The worst is the one with the worst cause, and among those, the largest error. A bug's error may be smaller than
    rounding's on another input, so every failing input is shadowed until one rules a tolerance out.
    """

    def __init__(self, survey: Survey) -> None:
        self.test, self._survey = survey.test, survey
        # The time that its replays have taken so far.
        self.seconds = 0.0
        self._names = [check.name for check in self.test.checks if check.former]
        self._failing = {key: _failing_trials(survey, key) for key in survey.failing}
        # Each check as it is on its worst input, as far as that is known.
        self.checks = {key: _check_of(trials[0], key) for key, trials in self._failing.items()}
        self._verdicts: Verdicts = {key: {} for key in self._failing}

    def steps(self) -> Steps:
        """Yields each replay request. The caller sends each `Replay` back, or throws its `ReplayError` in."""
        unfinished = {}
        for key in self._failing:
            try:
                yield from self._shadow_each(key)
            except OutOfBudgetError as error:
                unfinished[key] = error
        for key in list(filter(self._holds_stored_values, self._failing)):
            self._survey.kept.add(key)
            self.test.kept_input = "seed"
            del self._failing[key], self.checks[key]
        by_input = defaultdict(list)
        for key in self._failing:
            check = self.checks[key] = _check_of(self._worst(key), key)
            if stopped := unfinished.get(key):
                verdict = self._verdicts[key].get(check.input_index, stopped.verdict)
                verdict = unsized(verdict, str(stopped)) if verdict.cause.is_rounding else verdict
                check.diagnosis = conclude(check, check.tolerance, verdict, None, self.seconds)
            else:
                by_input[check.input_index].append(check)
        for checks in by_input.values():
            for check in (yield from self._diagnose(checks)):
                self.checks[check.key] = check
        for key in self._failing:
            yield from self._look_past_ties(key)

    def _shadow_each(self, key: CheckKey) -> Steps:
        """Shadows a check's failing inputs, the largest error first. Other checks that fail there share the replay."""
        for trial in self._failing[key]:
            if not self._is_open(key):
                return
            index = trial.input_index
            samples = {
                other: trial.samples[other]
                for other, trials in self._failing.items()
                if self._is_open(other) and index not in self._verdicts[other] and any(t is trial for t in trials)
            }
            if key not in samples:
                continue
            request = ReplayRequest(
                test=self.test.id,
                input_index=index,
                names=self._names,
                shadow={other: sample.operand_hashes for other, sample in samples.items()},
                measured={other: sample.check for other, sample in samples.items()},
            )
            try:
                verdicts = verdicts_of((yield request), samples)
            except OutOfBudgetError:
                raise
            except ReplayError as error:
                verdicts = dict.fromkeys(samples, error.verdict)
            if any(verdict.reason is Reason.OUT_OF_TIME for verdict in verdicts.values()):
                raise out_of_time("diagnose-test-seconds` or `diagnose-seconds")
            for other in samples:
                self._verdicts[other][index] = verdicts[other]

    def _holds_stored_values(self, key: CheckKey) -> bool:
        """Returns whether the tape shows stored values that the source didn't, and they are the same on each input.

        A test that sets no seed has other inputs under plain pytest too, so what it expects must fit them all.
        """
        if self.test.draws != "seeded":
            return False
        hashes = [trial.samples[key].operand_hashes for trial in self._survey.trials if key in trial.samples]
        is_one_sided = any(len({pair[side] for pair in hashes}) == 1 for side in (0, 1))
        return is_one_sided and any(verdict.has_stored_operand for verdict in self._verdicts[key].values())

    def _is_open(self, key: CheckKey) -> bool:
        """Returns whether a tolerance may still be the answer for a check."""
        trials = self._failing[key]
        first = trials[0].samples.get(key)
        is_numeric = first and not (first.check.exact or first.stats.nonfinite)
        return bool(is_numeric) and all(verdict.cause.traits.offer for verdict in self._verdicts[key].values())

    def _worst(self, key: CheckKey) -> Trial:
        (worst, *others), verdicts = self._failing[key], self._verdicts[key]
        for trial in others:
            so_far, verdict = verdicts.get(worst.input_index), verdicts.get(trial.input_index)
            if verdict and (so_far is None or more_severe(so_far, verdict) is not so_far):
                worst = trial
        return worst

    def _diagnose(
        self, checks: list[Check], *, only_ties: bool = False
    ) -> Generator[ReplayRequest, Replay, list[Check]]:
        """Returns these checks of one input with their diagnoses. The investigation takes that input for its own."""
        index, keys = checks[0].input_index, {check.key for check in checks}
        test = TestResult(
            id=self.test.id,
            outcome="failed",
            seconds=self.test.seconds,
            checks=checks,
            failure=Failure(kind="check", message=""),
        )
        investigation = _SurveyedInvestigation(test, self._survey, index, self._verdicts)
        yield from _renumbered(seek_ties(test, self._names) if only_ties else investigation.steps(), index, keys)
        for check in test.checks:
            check.input_index = index
            if diagnosis := check.diagnosis:
                diagnosis.seconds = round(self.seconds, 3)
                # The inputs before the first failure were not measured. They pass, so any wider tolerance covers them.
                passed = (check.key in t.checks and check.key not in t.samples for t in self._survey.trials)
                diagnosis.inputs += sum(passed) if diagnosis.inputs > 1 else 0
        return test.checks

    def _look_past_ties(self, key: CheckKey) -> Steps:
        """Diagnoses a tie's other failing inputs too, since a bug may be behind one of them."""
        for trial in self._failing[key][1:]:
            if cause_of(self.checks[key]) is not Cause.TIE:
                return
            (check,) = yield from self._diagnose([_check_of(trial, key)], only_ties=True)
            if check.diagnosis and cause_of(check).rank < Cause.TIE.rank:
                self.checks[key] = check


class _SurveyedInvestigation(Investigation):
    """An investigation that starts with a survey's samples and verdicts. It knows `input_index` as input 0."""

    # The survey's inputs can't confirm a tolerance, since it is sized on the worst of them.
    _FIRST_DRAWS = EARLY_STOP_CONFIRMING_INPUTS

    def __init__(self, test: TestResult, survey: Survey, input_index: int, verdicts: Verdicts) -> None:
        super().__init__(test, {})
        self._trials = {_swapped(trial.input_index, input_index): trial for trial in survey.trials}
        self._known = {
            (key, _swapped(index, input_index)): verdict
            for key, by_input in verdicts.items()
            for index, verdict in by_input.items()
        }
        self._input_indices = count(max(survey.input_indices) + 1)

    def _repeat(self) -> Steps:
        yield from super()._repeat()
        for key, sampling in self._samplings.items():
            distinct = {sampling.samples[0].operand_hashes: sampling.samples[0]}
            for index, trial in self._trials.items():
                if index and (sample := trial.samples.get(key)):
                    distinct.setdefault(sample.operand_hashes, sample.renumbered(index))
            sampling.samples = list(distinct.values())

    def _shadow(self, samples: dict[CheckKey, Sample]) -> Steps:
        unknown = {}
        for key, sample in samples.items():
            if verdict := self._known.get((key, sample.input_index)):
                self._add_verdict(key, sample.input_index, verdict)
            else:
                unknown[key] = sample
        yield from super()._shadow(unknown)


def cause_of(check: Check) -> Cause:
    """Returns why a check fails, as far as its statistics and its diagnosis tell."""
    if check.stats and check.stats.nonfinite:
        return Cause.NONFINITE
    if check.diagnosis:
        return check.diagnosis.effective_cause
    return Cause.EXACT if check.exact else Cause.UNVERIFIED


def _renumbered(steps: Steps, input_index: int, keys: Collection[CheckKey]) -> Steps:
    """Passes an investigation's requests on with inputs 0 and `input_index` swapped, and shows it only these checks."""
    try:
        request = next(steps)
        while True:
            wanted = 0 if request.restores_files else _swapped(request.input_index, input_index)
            try:
                replay = yield replace(request, input_index=wanted)
            except ReplayError as error:
                request = steps.throw(error)
            else:
                replay.result.checks = [check for check in replay.result.checks if check.key in keys]
                request = steps.send(replay)
    except StopIteration:
        return


def _swapped(index: int, with_zero: int) -> int:
    return with_zero if index == 0 else 0 if index == with_zero else index


def _check_of(trial: Trial, key: CheckKey) -> Check:
    return replace(trial.checks[key], input_index=trial.input_index)


def _failing_trials(survey: Survey, key: CheckKey) -> list[Trial]:
    """Returns the trials in which a check fails on distinct operands, the largest error first.

    A run of one other input, which is how a finding is reproduced, is about that input alone.
    """

    def size(trial: Trial) -> tuple[bool, float, int]:
        sample, stats = trial.samples.get(key), trial.checks[key].stats
        return sample is None, sample.required.primary if sample else 0.0, stats.mismatched if stats else 0

    trials = [trial for trial in survey.trials[len(survey.input_indices) == 1 :] if trial.fails(key)]
    distinct: Mapping[object, Trial] = {
        trial.samples[key].operand_hashes if key in trial.samples else trial.checks[key].digests: trial
        for trial in reversed(trials)
    }
    return sorted(distinct.values(), key=lambda trial: (size(trial), -trial.input_index), reverse=True)
