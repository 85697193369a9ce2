"""Rules that leave the cause unverified, because a side's error is more than that of rounding each result."""

import math
from collections.abc import Collection, Iterator

from tolbot.model.reasons import Reason
from tolbot.numerics.thresholds import AGREE_RATIO, SIDE_ERROR_LIMITS, SIGNIFICANT_SHARE
from tolbot.protocol.verdict import Verdict, because
from tolbot.shadow.analysis.error_norms import ErrorNorm, norm_of
from tolbot.shadow.analysis.op_names import format_amount
from tolbot.shadow.rules.case import Case
from tolbot.shadow.tape.ops import Op
from tolbot.tensors.dtypes import name_of

NONFINITE_IN_FLOAT64 = because(
    Reason.NO_FINITE_TWIN, "the float64 result is NaN or infinite where the test's own is finite"
)


def nonfinite_in_float64(case: Case) -> Verdict | None:
    """Flags a side whose float64 result is NaN or infinite where its real result is finite."""
    finite = all(math.isfinite(norm_of(case.evidence.errors[index]).worst) for index in case.float64_sides)
    return None if finite else NONFINITE_IN_FLOAT64


def flipped_mask(case: Case) -> Verdict | None:
    """Flags a side whose result changes notably when its masks, indices and floors are computed in float64 too."""
    evidence, free = case.evidence, case.evidence.unfrozen_float64_results
    for index in case.float64_sides:
        jump = (
            norm_of(evidence.minus(free[index], evidence.float64_results[index]))
            if free
            else ErrorNorm(math.inf, math.inf)
        )
        if not jump.within(evidence.expected_errors[index].at_least(case.failure.scaled(SIGNIFICANT_SHARE))):
            return flipped_mask_verdict(case, evidence.ops[index])
    return None


def flipped_mask_verdict(case: Case, among: Collection[Op] | None = None) -> Verdict:
    """Returns a `flipped-mask` verdict naming the first operator (of `among`) that decides otherwise in float64."""
    op = next((op for op in case.evidence.flipped if among is None or op in among), None)
    where = f" at {case.op_names.describe(op)}" if op else ""
    message = f"a mask, index or `floor`{where} comes out differently in float64, which changes the result"
    return case.blame(op, Reason.FLIPPED_MASK, message)


def overflow(case: Case) -> Verdict | None:
    """Flags an operator that overflows on the way to a finite result with a large error."""
    for index, _ in _large_errors(case):
        if op := next((op for op in case.evidence.ops[index] if case.evidence.checker.check(op).overflowed), None):
            return case.blame(
                op, Reason.OVERFLOW, f"{case.op_names.describe(op)} overflows {name_of(op.outputs[0].dtype)}"
            )
    return None


def unexplained_error(case: Case) -> Verdict | None:
    """Flags a side whose error is well above both the expected one and that of correctly rounded operators."""
    for index, error in _large_errors(case):
        expected = case.evidence.expected_errors[index].at_least(case.evidence.ideal_errors[index])
        if not error.within(expected.scaled(*SIDE_ERROR_LIMITS)):
            return because(
                Reason.UNEXPLAINED_ERROR,
                f"against float64, {case.text(index)} has {format_amount(error.ratio_to(expected))}× the expected "
                "rounding error, though no single operator is at fault",
            )
    return None


def _large_errors(case: Case) -> Iterator[tuple[int, ErrorNorm]]:
    """Yields the index and error of each side whose error exceeds the expected one and matters to the failure."""
    for index in case.float64_sides:
        error = norm_of(case.evidence.errors[index])
        if not error.within(
            case.evidence.expected_errors[index].scaled(*SIDE_ERROR_LIMITS).at_least(case.failure.scaled(AGREE_RATIO))
        ):
            yield index, error
