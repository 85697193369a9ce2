"""A tolerance, the scope that it applies to, and the entry that joins them."""

import math
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from tolbot.model import patterns

Mode = Literal["strict", "tf32", "emulated-tf32"]
Amount = Annotated[float, Meta(ge=0)]
# The key of an entry's evidence that lists the parameters behind the positional ids that it was written for.
MEASURED_ON = "measured_on"


class Tolerance(Struct, frozen=True, omit_defaults=True):
    """The limit `|actual - expected| <= atol + rtol * |expected|`, or the ratio rule if `multiplier` is set."""

    atol: Amount = 0.0
    rtol: Amount = 0.0
    multiplier: Amount | None = None

    def __str__(self) -> str:
        if self.multiplier is not None:
            return f"multiplier {self.multiplier:g}"
        return f"atol {self.atol:g}, rtol {self.rtol:g}"

    def fields(self) -> dict[str, float]:
        """Returns the components as `tolerances.json` spells them."""
        if self.multiplier is not None:
            return {"multiplier": self.multiplier}
        return {"atol": self.atol, "rtol": self.rtol}

    def same_rule(self, other: "Tolerance") -> bool:
        """Returns whether both use the ratio rule, or neither does."""
        return (self.multiplier is None) == (other.multiplier is None)

    def same_as(self, other: "Tolerance") -> bool:
        """Returns whether they are equal up to the last bits, which differ between `3 * 0.1` and a typed `0.3`."""
        if self == other:
            return True
        mine, theirs = self.fields(), other.fields()
        return mine.keys() == theirs.keys() and all(math.isclose(mine[k], theirs[k], rel_tol=1e-9) for k in mine)

    def looser_than(self, other: "Tolerance") -> bool:
        """Returns whether any component is larger than `other`'s."""
        if self.multiplier is not None:
            return self.multiplier > (other.multiplier or 0) * (1 + 1e-9)
        atol, rtol = (other.atol, other.rtol) if other.multiplier is None else (0, 0)
        return self.atol > atol * (1 + 1e-9) or self.rtol > rtol * (1 + 1e-9)

    def growth_from(self, old: "Tolerance") -> float:
        """Returns the largest factor by which a component grew, which is infinite if it was zero."""
        before = old.fields()
        grown = ((value, before.get(name, 0)) for name, value in self.fields().items() if value)
        return max((round(value / was, 9) if was else math.inf for value, was in grown), default=0.0)


class Scope(NamedTuple):
    """Where a check ran. In an entry, each field is a pattern and None matches everything."""

    test: str
    check: str | None = None
    dtype: str | None = None
    device: str | None = None
    chip: str | None = None
    mode: str | None = None
    # A check's former name. An entry has no such field.
    former: str | None = None

    def narrowest(self) -> "Scope":
        """Returns the scope for an entry that applies to this check alone.

        It names no chip for a CPU, so that laptops and CI agree.
        """
        return self._replace(
            test=patterns.escape(self.test),
            check=self.check and patterns.escape_check(self.check),
            chip=None if self.device == "cpu" else self.chip,
            former=None,
        )


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One item of `tolerances.json`: a tolerance or a waiver, its scope, and the reason for it."""

    test: str
    check: str | None = None
    dtype: str | None = None
    device: str | None = None
    chip: str | None = None
    mode: str | None = None
    atol: float | None = None
    rtol: float | None = None
    multiplier: float | None = None
    waive: str | None = None
    replaces: dict[str, float] | None = None
    reason: str
    evidence: dict[str, Any] | None = None
    approved_by: str | None = None

    @classmethod
    def of(
        cls,
        scope: Scope,
        tolerance: Tolerance,
        *,
        reason: str,
        replaces: Tolerance | None = None,
        evidence: dict[str, Any] | None = None,
    ) -> "Entry":
        fields: dict[str, Any] = {**scope._asdict(), **tolerance.fields()}
        del fields["former"]
        return cls(**fields, replaces=replaces.fields() if replaces else None, reason=reason, evidence=evidence)

    @property
    def scope(self) -> Scope:
        return Scope(self.test, self.check, self.dtype, self.device, self.chip, self.mode)

    @property
    def key(self) -> tuple[Scope, str | None]:
        """Returns what no two entries of a file may share. A waiver and a tolerance may have the same scope."""
        return self.scope, self.waive

    @property
    def identity(self) -> tuple[str | None, ...]:
        """Returns the key in the flat form that a finding's id hashes."""
        return self.test, self.check, self.dtype, self.device, self.chip, self.mode, self.waive

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.atol or 0.0, self.rtol or 0.0, self.multiplier)

    @property
    def replaced(self) -> Tolerance | None:
        """Returns the tolerance that the test's code had when the entry was written, if the entry records it."""
        return Tolerance(**self.replaces) if self.replaces else None

    @property
    def measured_on(self) -> list[str] | None:
        """Returns the parameters behind the positional ids that the entry was written for, if it records them."""
        return (self.evidence or {}).get(MEASURED_ON)

    def matches_parameters(self, parameters: str | None) -> bool:
        """Returns whether the entry was measured on `parameters`, the values behind a test's positional id.

        Where the test or the entry names none, the id alone decides, so the answer is True.
        """
        return parameters is None or not self.measured_on or parameters in self.measured_on

    def why_suspended(self, code: Tolerance, parameters: str | None) -> str:
        """Returns a clause that says why the entry is not in force: the code's tolerance or the parameters changed."""
        if self.matches_parameters(parameters):
            return f"it replaces {self.replaced}, but the code now has {code}"
        recorded = self.measured_on or []
        measured = f"{recorded[0]} and {len(recorded) - 1} more" if len(recorded) > 1 else recorded[0]
        return f"it was measured on other parameters ({measured}) than this id now names ({parameters})"

    @property
    def precedence(self) -> tuple[bool, int]:
        """Returns the entry's rank, where higher wins: an exact test beats a pattern, then more fields beat fewer."""
        return not patterns.is_pattern(self.test), sum(field is not None for field in self.scope)

    def reaches(self, scope: Scope) -> bool:
        """Returns whether the entry's patterns match `scope`, under the check's present or former name."""
        check = self.check and patterns.check_pattern(self.check)
        own_patterns = (self.test, check, self.dtype, self.device, self.chip, self.mode)
        for pattern, value in zip(own_patterns, scope, strict=False):
            if pattern is not None and not patterns.matches(pattern, value or ""):
                return bool(scope.former) and self.reaches(scope._replace(check=scope.former, former=None))
        return True
