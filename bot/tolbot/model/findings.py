"""Findings and the report that holds them. `--format json` prints a `Report` exactly as it is defined here."""

import hashlib
import re
from typing import Literal, NamedTuple

from msgspec import Struct

from tolbot.model.against import Against
from tolbot.model.causes import Cause, Subject
from tolbot.model.diagnosis import Diagnosis
from tolbot.model.entries import Entry, Tolerance
from tolbot.model.failure_rates import FailureRate
from tolbot.model.reasons import TOO_LARGE, Reason
from tolbot.model.results import Metric, Run
from tolbot.model.scores import ScoreEvidence
from tolbot.model.spans import Edit, Parting, Remedy
from tolbot.model.stats import JsonFloat, Stats
from tolbot.model.suspects import Repair, Suspect

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]+")


def finding_id(*parts: object) -> str:
    """Returns an id that is stable from run to run, so that a comment or a command line can name a finding."""
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:10]


class Place(NamedTuple):
    """A line that a finding points to, with a sentence that names it and the line's code."""

    file: str
    line: int
    text: str
    source: str | None = None

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"


class Passing(Struct, frozen=True):
    """The result of a finding's check on another target, which has nothing to report about it."""

    target: str
    dtype: str | None
    tolerance: Tolerance
    stats: Stats | None


class Finding(Struct, kw_only=True):
    """Something that needs a person's attention, with its cause, its statistics and any offer."""

    id: str
    # The same for findings with one cause and one first place, and for the same error. A `Report` fills it in.
    group: str = ""
    test: str | None
    check: str | None = None
    target: str | None = None
    cause: Cause
    message: str
    blocking: bool = True
    file: str | None = None
    line: int | None = None
    dtype: str | None = None
    mismatched: int | None = None
    total: int | None = None
    max_abs: JsonFloat | None = None
    max_rel: JsonFloat | None = None
    # The tolerance in force.
    atol: float | None = None
    rtol: float | None = None
    multiplier: float | None = None
    rmse: JsonFloat | None = None
    ref_rmse: JsonFloat | None = None
    suggestion: Entry | None = None
    candidate: Entry | None = None
    # The offer for a bound that no entry can apply to. It is verified, as a suggestion is.
    edit: Edit | None = None
    # What to change in the code, in place of a wider tolerance.
    remedy: Remedy | None = None
    # Where the two sides first differ.
    parts_at: Parting | None = None
    # The lines that may have caused it, the best first.
    suspects: list[Suspect] | None = None
    repair: Repair | None = None
    # Under `--against`: whether that commit's code gives the check the same float64 result.
    against: Against | None = None
    # Under `--seeds`: on how many inputs the check fails.
    failure_rate: FailureRate | None = None
    score: ScoreEvidence | None = None
    # A shell command that repeats the failure on a similar machine.
    reproduce: str | None = None
    # Why there is no suggestion.
    reasons: list[Reason] = []
    # The factor by which the offer, or a loosening, widens the tolerance.
    growth: JsonFloat | None = None
    # The smallest uniform relative error that the check catches, before and after that change.
    cost: tuple[JsonFloat, JsonFloat] | None = None
    # For `loosened`: the cause of the failure that the change covers, and the tolerance before it.
    because: Cause | None = None
    previous: Tolerance | None = None
    # The entry of `tolerances.json` that the finding is about.
    entry: Entry | None = None
    # For `loosened`: the base's entry, which `entry` changes or which is gone.
    previous_entry: Entry | None = None
    # The base fails in the same way.
    on_base: bool = False
    # Who or what accepted it, and why.
    waived: str | None = None
    stats: Stats | None = None
    diagnosis: Diagnosis | None = None
    metrics: list[Metric] = []
    # For `loosened` over rounding: the tolerance that diagnosis confirmed.
    enough: Tolerance | None = None
    # For `drift`: the factor by which the error grew.
    error_growth: JsonFloat | None = None
    # For `missing`: the change itself removes or skips it, as opposed to a result that failed to arrive.
    dropped: bool = False
    # The same check on the targets that have nothing to report about it.
    passes_on: list[Passing] = []

    @property
    def is_too_large(self) -> bool:
        """Returns whether the rounding error is so large that a tolerance which passes it would check little."""
        return not TOO_LARGE.isdisjoint(self.reasons)

    @property
    def places(self) -> list[Place]:
        """Returns the suspects and then the remedy, or else the line where the two sides first differ."""
        found = filter(None, (*(self.suspects or ()), self.remedy))
        places = [Place(each.file, each.line, each.text, each.source) for each in found]
        if not places and (parting := self.parts_at):
            return [Place(parting.file, parting.line, f"Actual and expected first differ at {parting}.")]
        return places


def _group_id(finding: Finding) -> str:
    """Returns the finding's `group`, which is shorter than an id so that neither is taken for the other."""
    key: tuple[object, ...]
    subject = finding.cause.traits.subject
    if places := finding.places:
        key = (places[0].where,)
    elif subject is Subject.ERROR:
        key = (_ADDRESS.sub("", finding.message),)
    elif finding.test and (finding.target or subject is Subject.COMPARISON):
        key = finding.test, finding.check or finding.line, finding.dtype
    else:  # It is about an entry or a whole target.
        key = (finding.id,)
    return finding_id(finding.cause, *key)[:8]


class Counts(Struct, kw_only=True):
    tests: int = 0
    passed: int = 0
    failed: int = 0
    skipped: int = 0
    # Tests in which a check was seen.
    observed: int = 0


class Report(Struct, kw_only=True):
    """The verdict on a set of results or logs, with every finding."""

    verdict: Literal["pass", "fail"]
    counts: Counts
    # Worst first.
    findings: list[Finding]
    # What a reader should know that is not a finding, such as what was not checked.
    notes: list[str] = []
    # Tests that ran and in which no check was seen.
    unobserved: list[str] = []
    runs: list[Run] = []
    # True for `tolbot audit`, which judges the tolerances, not the tests.
    audit: bool = False

    def __post_init__(self) -> None:
        for finding in self.findings:
            finding.group = finding.group or _group_id(finding)
