"""Turns the outcomes of one test's comparisons into the checks of a results file."""

import ast
import dataclasses
import hashlib
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch
from msgspec.structs import replace

from tolbot.capture.comparison import Comparison
from tolbot.capture.loops import Loop, copy_of
from tolbot.capture.scores import score_of
from tolbot.capture.sites.arguments import numbers_at
from tolbot.capture.sites.differences import scope_of
from tolbot.capture.sites.expressions import without_conversions
from tolbot.capture.sites.literals import follow_to_literals
from tolbot.capture.stored_values import StoredSummaries
from tolbot.capture.watcher import Outcome
from tolbot.model.checks import Check, CheckKey
from tolbot.model.entries import Tolerance
from tolbot.model.scores import MAX_SCORES_PER_CHECK
from tolbot.model.stats import Stats, json_float
from tolbot.numerics.criteria import criterion_of
from tolbot.tensors import statistics
from tolbot.tensors.chunks import digest
from tolbot.tensors.conversion import as_tensor, dtype_name, is_numeric
from tolbot.tensors.error_summary import make_picture
from tolbot.tensors.integers import holds_integers
from tolbot.tensors.internals.modes import unobserved

Digests = tuple[str, str]
_CALLS_BEFORE_BATCHING, _MAX_LOOPS = 4, 256


class Recorder:
    """A listener that turns each outcome into a `Check`, merging the calls of a loop into one."""

    def __init__(
        self, *, hash_all: bool = False, pictures: bool = True, extra_tolerances: Collection[Tolerance] = ()
    ) -> None:
        """Creates a recorder whose statistics can also judge `extra_tolerances`, such as the base's."""
        self._checks: dict[CheckKey, Check] = {}
        # With `hash_all`: a hash of each side over every call of a check.
        self.operand_hashes: dict[CheckKey, Digests] = {}
        self._hash_all = hash_all
        self._pictures = pictures
        self._extra_tolerances = extra_tolerances
        self._loops: dict[object, Loop] = {}
        self._stored = StoredSummaries()
        # Comparisons that count toward a pass rate, by the inequality that will assert that enough were close.
        self._trials: dict[ast.AST, dict[CheckKey, Check]] = {}

    @property
    def checks(self) -> dict[CheckKey, Check]:
        for loop in self._loops.values():
            loop.flush()
        for key, check in self._checks.items():
            check.stored = self._stored.of(key) or check.stored
        return self._checks

    def __call__(self, outcome: Outcome) -> None:
        if outcome.comparison.written:
            # Only diagnosis goes on past a failing `==`, and its replay must match the run.
            if outcome.key not in self._checks:
                self._record(outcome)
            return
        self._record(outcome)
        self._batch_later_calls(outcome)
        self._stored(outcome)

    def _batch_later_calls(self, outcome: Outcome) -> None:
        """Gives the outcome a `Loop`, once its check has passed often enough."""
        comparison, check = outcome.comparison, self._checks.get(outcome.key)
        if self._hash_all or not check or check.calls < _CALLS_BEFORE_BATCHING or not outcome.passed or not check.stats:
            return
        counted = outcome.site.tally or (comparison.claim and comparison.claim.is_tally)
        in_bulk = not (
            counted or 0 < len(check.scores) < MAX_SCORES_PER_CHECK or comparison.ratio or comparison.bitwise
        )
        if in_bulk and (copy := copy_of(comparison.actual, comparison.expected)):
            key = outcome.key, copy[0]
            if key not in self._loops and len(self._loops) < _MAX_LOOPS:
                self._loops[key] = self._loop(outcome)
            outcome.loop = self._loops.get(key)

    def merge(self, checks: Iterable[Check], operand_hashes: Mapping[CheckKey, Digests]) -> None:
        """Adds the checks and operand hashes that another process recorded."""
        for check in checks:
            _add(self._checks, check)
        for key, hashes in operand_hashes.items():
            self.operand_hashes[key] = _chained(self.operand_hashes.get(key), hashes)

    def rename(self, names: Mapping[str, str]) -> None:
        self._checks = {check.key: check for check in renamed(self.checks.values(), names)}

    def _loop(self, first: Outcome) -> Loop:
        """Creates the `Loop` that records later passes of this check in bulk."""
        # Neither the operands nor the test's frame may be kept.
        template = dataclasses.replace(first.comparison, actual=None, expected=None, frame=None, metric_and_limit=None)
        outcome, tolerance = dataclasses.replace(first, comparison=template), first.resolution.tolerance

        def record(actual: torch.Tensor, expected: torch.Tensor, calls: int) -> None:
            comparison = dataclasses.replace(template, actual=actual, expected=expected)
            self._record(dataclasses.replace(outcome, comparison=comparison), calls)

        rtols = {candidate.rtol for candidate in (tolerance, template.code, *self._extra_tolerances)}
        return Loop(None if tolerance is template.code else tolerance, rtols, record)

    def _record(self, outcome: Outcome, calls: int = 1) -> None:
        comparison, (tolerance, entry, _) = outcome.comparison, outcome.resolution
        check = Check(
            name=outcome.name,
            former=outcome.former,
            comparator=comparison.comparator,
            file=outcome.site.file,
            line=outcome.site.line,
            dtype=outcome.dtype,
            device=outcome.device,
            mode=outcome.mode,
            passed=outcome.passed,
            tolerance=_storable(tolerance),
            origin="entry" if entry else "code",
            replaced=None if tolerance is comparison.code else _storable(comparison.code),
            calls=calls,
            exact=why_exact(comparison, tolerance),
            governed=outcome.governed,
            discarded=outcome.site.discarded,
        )
        if bound := comparison.bound:
            check.bound, check.limit = bound.description, bound.limit
            number, leans_on = follow_to_literals(
                bound.expression, bound.value, outcome.site.calls, outcome.site.code_kinds
            )
            check.numbers, check.leans_on = {criterion_of(check).component: number} if number else {}, list(leans_on)
        elif outcome.governed:
            check.numbers, check.leans_on = numbers_at(outcome.site, comparison.code, comparison.parameters)
        if not (comparison.mismatch or comparison.score) and (
            self._hash_all or not (comparison.bitwise and check.passed)
        ):
            with unobserved():
                self._measure(check, comparison)
        elif comparison.mismatch and all(map(holds_integers, operands := (comparison.actual, comparison.expected))):
            with unobserved():  # Sequences of tokens that part may also end at different lengths.
                check.digests = digest(as_tensor(operands[0])), digest(as_tensor(operands[1]))
            self.operand_hashes[check.key] = _chained(self.operand_hashes.get(check.key), check.digests)
        if score := score_of(outcome, check):
            check.scores, check.digests = [score], None  # A score may differ from run to run.
        if check.stats and bound and bound.scale:
            check.stats.scale = bound.scale.name
        if comparison.claim and comparison.claim.is_tally:
            self._resolve_tally(comparison.claim.node, check)
        _add(self._trials.setdefault(outcome.site.tally, {}) if outcome.site.tally else self._checks, check)

    def _resolve_tally(self, tally: ast.AST, pass_rate: Check) -> None:
        """Records the comparisons that were counted toward a pass rate, now that its own verdict is known.

        If too few are close, the failure is assigned to those that aren't, since only they can be diagnosed.
        """
        trials = self._trials.pop(tally, {}).values()
        blamed = not pass_rate.passed and pass_rate.replaced is None and any(not trial.passed for trial in trials)
        for trial in trials:
            trial.passed = trial.passed or not blamed
            _add(self._checks, trial)
        pass_rate.passed |= blamed

    def _measure(self, check: Check, comparison: Comparison) -> None:
        """Fills in the check's statistics, and the hashes of its operands if they are needed."""
        operands = operand_tensors(comparison)
        if operands is None:
            return
        rtols = [t.rtol for t in (check.tolerance, check.code_tolerance, *self._extra_tolerances)][:16]
        measured, limit = operands, comparison.mismatch_tolerance or check.tolerance
        if ratio := comparison.ratio:
            measured = statistics.aligned(operands[0], as_tensor(comparison.golden))
            limit = _storable(Tolerance(ratio.element_limit(limit.multiplier or 0.0)))
        stats = check.stats = statistics.measure(*measured, rtols)
        if ratio:
            stats.ref_rmse, stats.ref_max_abs = (_finite(error) for error in (ratio.ref_rmse, ratio.ref_max_abs))
            stats.needed_multiplier, stats.cosine = json_float(ratio.needed), ratio.cosine
        if not check.passed:
            statistics.count_mismatches(stats, *measured, limit, comparison.equal_nan)
            if self._pictures and stats.total:
                stats.picture = make_picture(*measured, limit, comparison.equal_nan)
        if self._hash_all or not check.passed:
            # A bound's second operand is zero, which must not be mistaken for a golden value.
            check.digests = digest(operands[0]), digest(operands[0 if comparison.bound else 1])
            hashes = check.digests
            for tensor in _subtracted_tensors(comparison) if self._hash_all else ():
                hashes = _chained(hashes, (digest(tensor),) * 2)
            self.operand_hashes[check.key] = _chained(self.operand_hashes.get(check.key), hashes)


def renamed(checks: Iterable[Check], names: Mapping[str, str]) -> Iterator[Check]:
    """Yields the checks with `names` applied. A renamed check keeps its earlier name in `former`."""
    for check in checks:
        name = names.get(check.name, check.name)
        yield check if name == check.name else replace(check, name=name, former=check.former or check.name)


def _subtracted_tensors(comparison: Comparison) -> Iterator[torch.Tensor]:
    """Yields the variables that a bound subtracts, unless they are sliced or masked on the way to its metric.

    They are hashed because the metric alone, which is often one ulp, can't distinguish inputs.
    """
    bound, frame = comparison.bound, comparison.frame
    for subtraction in filter(None, bound.subtractions) if bound and frame else ():
        for name in (without_conversions(operand) for operand in subtraction.operands if not subtraction.selected):
            value = scope_of(frame)(name.id) if frame and isinstance(name, ast.Name) else None
            if is_numeric(value) and (values := operand_tensors(Comparison("", value, value, Tolerance()))):
                yield values[0]


def _add(checks: dict[CheckKey, Check], check: Check) -> None:
    earlier = checks.get(check.key)
    checks[check.key] = _merged(earlier, check) if earlier else check


def operand_tensors(comparison: Comparison) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns both operands as plain tensors, or None if they hold no values to read, as on the meta device."""
    try:
        operands = [as_tensor(comparison.actual), as_tensor(comparison.expected)]
        same_layout = operands[0].layout == operands[1].layout
        actual, expected = (_plain(operand, same_layout) for operand in operands)
        if any(t.is_meta or (t.numel() and not t.data_ptr()) for t in (actual, expected)):
            return None
        return statistics.aligned(actual, expected)
    except (RuntimeError, TypeError, OverflowError):
        return None


def _plain(tensor: torch.Tensor, same_layout: bool) -> torch.Tensor:
    """Returns the values of a quantized, sparse or MKL-DNN tensor as a strided tensor."""
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout == torch.strided:
        return tensor
    if not same_layout or tensor.is_mkldnn:
        return tensor.to_dense()
    return tensor._values() if tensor.is_sparse else tensor.values()


def why_exact(comparison: Comparison, tolerance: Tolerance) -> str | None:
    """Returns the reason why no tolerance applies to this comparison, or None if one does."""
    if comparison.mismatch:
        return comparison.mismatch
    if not comparison.inexact:
        return f"{dtype_name(comparison.actual)} values are compared exactly"
    bitwise = comparison.bitwise or (comparison.governed and tolerance == Tolerance())
    return "the comparison is bitwise" if bitwise else None


def _finite(error: float) -> float:
    return error if math.isfinite(error) else sys.float_info.max


def _storable(tolerance: Tolerance) -> Tolerance:
    """Returns the tolerance with finite values. Tests switch a component off with infinity, which JSON lacks."""
    if 0 <= tolerance.atol < math.inf and 0 <= tolerance.rtol < math.inf:
        return tolerance
    atol, rtol = (min(v, sys.float_info.max) if v > 0 else 0.0 for v in (tolerance.atol, tolerance.rtol))
    return Tolerance(atol, rtol)


def _chained(earlier: Digests | None, later: Digests) -> Digests:
    """Combines two pairs of hashes into one pair."""
    if earlier is None:
        return later
    first, second = (hashlib.sha256((a + b).encode()).hexdigest()[:16] for a, b in zip(earlier, later, strict=True))
    return first, second


def _merged(earlier: Check, later: Check) -> Check:
    """Merges two calls of a check, keeping the statistics of the worst and the hashes of the first that failed."""
    worst = replace(max(earlier, later, key=_badness), calls=earlier.calls + later.calls)
    if earlier.stats and later.stats and worst.stats:
        worst.stats = _with_maxima(worst.stats, earlier.stats, later.stats)
    has_room = len(earlier.scores) < MAX_SCORES_PER_CHECK or (earlier.passed and not later.passed)
    # One call that is no score makes the whole check an ordinary one.
    is_a_score = earlier.scores and (later.scores or not has_room)
    worst.scores = earlier.scores + later.scores * has_room if is_a_score else []
    if not earlier.passed:
        worst.digests = earlier.digests
    elif later.passed and later.digests:
        worst.digests = _chained(earlier.digests, later.digests)
    return worst


def _badness(check: Check) -> tuple[bool, bool, bool, float, float]:
    """Returns a sort key that is greatest for the worst call of a check."""
    stats = check.stats
    if stats is None:
        return not check.passed, not check.passed, False, -1.0, -1.0
    required = criterion_of(check).required(stats, check.tolerance)
    return not check.passed, False, stats.nonfinite > 0, required.primary if required else 0.0, stats.max_abs


def _with_maxima(worst: Stats, *both: Stats) -> Stats:
    """Returns `worst` with the maxima over all calls, since a tolerance passes a loop only if every call passes."""
    absolute = max(both, key=lambda stats: stats.max_abs)
    relative = max(both, key=lambda stats: float(stats.max_rel))
    return replace(
        worst,
        max_abs=absolute.max_abs,
        abs_at=absolute.abs_at,
        max_rel=relative.max_rel,
        rel_at=relative.rel_at,
        expected_max=max(stats.expected_max for stats in both),
        needs=[(rtol, max(stats.needed_atol(rtol)[1] for stats in both)) for rtol, _ in worst.needs],
    )
