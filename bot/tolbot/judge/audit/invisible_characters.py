"""Finds entries that match nothing only because of invisible characters, as when pasted from a page or a log."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tolbot.judge.core.outcomes import JudgedTest
from tolbot.judge.core.summary import finding_about_entry
from tolbot.model.causes import Cause
from tolbot.model.entries import Entry
from tolbot.model.findings import Finding
from tolbot.model.text import without_colour
from tolbot.model.tolerances import Tolerances


def mistyped_entries(tolerances: Tolerances, tests: Sequence[JudgedTest]) -> Iterator[tuple[Entry, Finding]]:
    """Yields each entry that would match a check without its invisible characters, with a `stale` finding.

    The finding's `entry` is None, since `audit --write` would otherwise remove an entry that should be retyped.
    """
    for entry in tolerances:
        test, check = _visible(entry.test), entry.check and _visible(entry.check)
        if (test, check) == (entry.test, entry.check):
            continue
        if not _reaches(entry, tests) and _reaches(replace(entry, test=test, check=check), tests):
            field, text, meant = ("test", entry.test, test) if test != entry.test else ("check", entry.check, check)
            message = f"The entry matches nothing: its `{field}`, `{text!a}`, has an invisible character."
            finding = finding_about_entry(Cause.STALE, entry, f"{message} Retype it as `{meant}`.")
            yield entry, replace(finding, entry=None)


def _visible(text: str) -> str:
    """Returns the text without colour codes, unprintable characters and surrounding spaces."""
    if text.isprintable():
        return text.strip()
    spaced = (" " if character.isspace() else character for character in without_colour(text))
    return "".join(filter(str.isprintable, spaced)).strip()


def _reaches(entry: Entry, tests: Sequence[JudgedTest]) -> bool:
    only_this = Tolerances([entry])
    return any(
        entry.reaches(judged.scope)
        for judged_test in tests
        if only_this.for_test(judged_test.test.id)
        for judged in judged_test.checks
    )
