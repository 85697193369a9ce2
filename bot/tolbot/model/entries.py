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
    """`|actual - expected| <= atol + rtol * |expected|`, or with `multiplier` the ratio rule."""

    atol: Amount = 0.0
    rtol: Amount = 0.0
    multiplier: Amount | None = None

    def __str__(self) -> str:
        if self.multiplier is not None:
            return f"multiplier {self.multiplier:g}"
        return f"atol {self.atol:g}, rtol {self.rtol:g}"

    def fields(self) -> dict[str, float]:
        """As `tolerances.json` spells it."""
        if self.multiplier is not None:
            return {"multiplier": self.multiplier}
        return {"atol": self.atol, "rtol": self.rtol}

    def same_rule(self, other: "Tolerance") -> bool:
        return (self.multiplier is None) == (other.multiplier is None)

    def same_as(self, other: "Tolerance") -> bool:
        """Equal but for the last bits, which differ between `3 * 0.1` and a typed `0.3`."""
        if self == other:
            return True
        mine, theirs = self.fields(), other.fields()
        return mine.keys() == theirs.keys() and all(math.isclose(mine[k], theirs[k], rel_tol=1e-9) for k in mine)

    def looser_than(self, other: "Tolerance") -> bool:
        """Whether any component is larger."""
        if self.multiplier is not None:
            return self.multiplier > (other.multiplier or 0) * (1 + 1e-9)
        atol, rtol = (other.atol, other.rtol) if other.multiplier is None else (0, 0)
        return self.atol > atol * (1 + 1e-9) or self.rtol > rtol * (1 + 1e-9)

    def growth_from(self, old: "Tolerance") -> float:
        """The largest factor by which a component grew: infinite where it was zero."""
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
        """The scope for an entry that reaches only this check. CPUs are not told apart, so laptops and CI agree."""
        return self._replace(
            test=patterns.escape(self.test),
            check=self.check and patterns.escape_check(self.check),
            chip=None if self.device == "cpu" else self.chip,
            former=None,
        )


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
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
        """No two entries of a file share this. A waiver may stand beside a tolerance of the same scope."""
        return self.scope, self.waive

    @property
    def identity(self) -> tuple[str | None, ...]:
        """The key as the id of a finding hashes it."""
        return self.test, self.check, self.dtype, self.device, self.chip, self.mode, self.waive

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.atol or 0.0, self.rtol or 0.0, self.multiplier)

    @property
    def replaced(self) -> Tolerance | None:
        return Tolerance(**self.replaces) if self.replaces else None

    @property
    def measured_on(self) -> list[str] | None:
        return (self.evidence or {}).get(MEASURED_ON)

    def belongs_to(self, parameters: str | None) -> bool:
        """`parameters` are those behind a test's positional id. Where either side names none, the id decides."""
        return parameters is None or not self.measured_on or parameters in self.measured_on

    def why_suspended(self, code: Tolerance, parameters: str | None) -> str:
        if self.belongs_to(parameters):
            return f"it replaces {self.replaced}, but the code now has {code}"
        own = self.measured_on or []
        measured = f"{own[0]} and {len(own) - 1} more" if len(own) > 1 else own[0]
        return f"it was measured on other parameters ({measured}) than this id now names ({parameters})"

    @property
    def precedence(self) -> tuple[bool, int]:
        """An exact test beats a pattern, then more scope fields beat fewer."""
        return not patterns.is_pattern(self.test), sum(field is not None for field in self.scope)

    def reaches(self, scope: Scope) -> bool:
        check = self.check and patterns.check_pattern(self.check)
        mine = (self.test, check, self.dtype, self.device, self.chip, self.mode)
        for pattern, value in zip(mine, scope, strict=False):
            if pattern is not None and not patterns.matches(pattern, value or ""):
                return bool(scope.former) and self.reaches(scope._replace(check=scope.former, former=None))
        return True
