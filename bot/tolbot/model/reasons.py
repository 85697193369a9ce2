"""Why a finding has no suggestion. The codes are stable, and `docs/findings.md` explains each."""

from enum import StrEnum

from tolbot.model.causes import Cause


class Reason(StrEnum):
    """A reason code, with the cause that it implies."""

    _cause: Cause | None

    NO_RESULTS = "no-results", Cause.MISSING
    INCOMPLETE_RUN = "incomplete-run", Cause.MISSING
    MIXED_RESULTS = "mixed-results", Cause.MISSING
    NOTHING_MEASURED = "nothing-measured", Cause.MISSING
    NEEDS_RERUN = "needs-rerun", Cause.MISSING
    DROPPED = "dropped", Cause.MISSING
    NO_BASE = "no-base", Cause.MISSING

    TWINS_DIFFER = "twins-differ", Cause.LOGIC
    FAR_FROM_REFERENCE = "far-from-reference", Cause.LOGIC

    BROKEN_OPERATOR = "broken-operator", Cause.EXCESS
    KERNEL_AT_FAULT = "kernel-at-fault", Cause.EXCESS
    MISCOMPILED = "miscompiled", Cause.EXCESS
    LARGE_IN_LOG = "large-in-log", Cause.EXCESS

    CANCELLATION = "cancellation", Cause.UNSTABLE
    NARROW_SUM = "narrow-sum", Cause.UNSTABLE
    NARROW_POSITIONS = "narrow-positions", Cause.UNSTABLE
    UNSTABLE_FORMULA = "unstable-formula", Cause.UNSTABLE
    NONFINITE = "nonfinite", Cause.NONFINITE

    UNREPEATABLE = "unrepeatable", Cause.NONDETERMINISTIC
    TEST_ORDER = "test-order", Cause.NONDETERMINISTIC

    EXACT = "exact", Cause.EXACT

    TIE = "tie", Cause.TIE

    TEST_ERROR = "test-error", Cause.ERROR
    BAD_FILE = "bad-file", Cause.ERROR

    UNVERIFIED = "unverified", Cause.UNVERIFIED
    NOT_DIAGNOSED = "not-diagnosed", Cause.UNVERIFIED
    FROM_A_LOG = "from-a-log", Cause.UNVERIFIED
    OUT_OF_TIME = "out-of-time", Cause.UNVERIFIED
    OUT_OF_MEMORY = "out-of-memory", Cause.UNVERIFIED
    REPLAY_FAILED = "replay-failed", Cause.UNVERIFIED
    NOT_REPRODUCED = "not-reproduced", Cause.UNVERIFIED
    NO_TWIN = "no-twin", Cause.UNVERIFIED
    TWO_ORIGINS = "two-origins", Cause.UNVERIFIED
    UNSEEN_RANK = "unseen-rank", Cause.UNVERIFIED
    OWN_INPUTS = "own-inputs", Cause.UNVERIFIED
    NO_FINITE_TWIN = "no-finite-twin", Cause.UNVERIFIED
    FEW_DIGITS = "few-digits", Cause.UNVERIFIED
    FAINT_DIFFERENCE = "faint-difference", Cause.UNVERIFIED
    ROUNDS_ON_PURPOSE = "rounds-on-purpose", Cause.UNVERIFIED
    CARRIED_ROUNDING = "carried-rounding", Cause.UNVERIFIED
    KERNEL_IN_DOUBT = "kernel-in-doubt", Cause.UNVERIFIED
    STORED_IN_DOUBT = "stored-in-doubt", Cause.UNVERIFIED
    CHANGED_MATH = "changed-math", Cause.UNVERIFIED
    COARSE_KERNEL = "coarse-kernel", Cause.UNVERIFIED
    STRAY_CAST = "stray-cast", Cause.UNVERIFIED
    NARROW_CONSTANT = "narrow-constant", Cause.UNVERIFIED
    LOST_INTEGERS = "lost-integers", Cause.UNVERIFIED
    FLIPPED_MASK = "flipped-mask", Cause.UNVERIFIED
    OVERFLOW = "overflow", Cause.UNVERIFIED
    UNEXPLAINED_ERROR = "unexplained-error", Cause.UNVERIFIED
    OTHER_DIFFERENCE = "other-difference", Cause.UNVERIFIED
    UNCONFIRMED = "unconfirmed", Cause.UNVERIFIED
    METRIC_LOSS = "metric-loss", Cause.UNVERIFIED
    COVERS_A_FAULT = "covers-a-fault", Cause.UNVERIFIED
    AS_LARGE_AS_VALUES = "as-large-as-values", Cause.UNVERIFIED
    SHORT_HISTORY = "short-history", Cause.UNVERIFIED

    DRIFT = "drift", Cause.DRIFT
    SCORE_DROP = "score-drop", Cause.DRIFT
    SCORE_STEP = "score-step", Cause.DRIFT
    SCORE_SLIDE = "score-slide", Cause.DRIFT
    TWO_LEVELS = "two-levels", Cause.DRIFT
    MEAN_MISSES = "mean-misses", Cause.DRIFT

    NOISE = "noise", Cause.NOISE

    LOOSENED = "loosened", Cause.LOOSENED
    EXPECTED_CHANGED = "expected-changed", Cause.LOOSENED

    BLIND = "blind", Cause.BLIND

    STALE = "stale", Cause.STALE

    # The policy's vetoes of an offer for rounding. They leave the cause as it is.
    LOSSY_FORMULA = "lossy-formula"
    ZEROS_PASS = "zeros-pass"
    TOO_WIDE = "too-wide"
    OVERSIZED = "oversized"
    UNSIZED = "unsized"
    WITHHELD = "withheld"
    NO_LONGER_RELATIVE = "no-longer-relative"
    BOUND_IN_CODE = "bound-in-code"
    SHARED_BOUND = "shared-bound"
    OUT_OF_REACH = "out-of-reach"

    def __new__(cls, code: str, cause: Cause | None = None) -> "Reason":
        reason = str.__new__(cls, code)
        reason._value_, reason._cause = code, cause
        return reason

    @classmethod
    def _missing_(cls, value: object) -> "Reason":
        """Reads an unknown code as `unverified`, since a newer runner may know more codes."""
        return cls.UNVERIFIED

    @property
    def cause(self) -> Cause:
        """Returns the cause of a finding that has this reason."""
        return self._cause or Cause.ROUNDING


# These mean that the rounding error is so large that a tolerance which passes it would check little.
TOO_LARGE = frozenset({Reason.ZEROS_PASS, Reason.TOO_WIDE, Reason.OVERSIZED, Reason.WITHHELD})


def default_reason(cause: Cause) -> Reason:
    """Returns the first reason that is listed for a cause, for results that give the cause without a code."""
    return next(reason for reason in Reason if reason.cause is cause)
