"""A new cause or reason can't fall through a table, a schema or the manual."""

import re

import pytest

from support.project import REPOSITORY
from tolbot.model.causes import TRAITS, Cause
from tolbot.model.reasons import Reason
from tolbot.model.schema import load_schema

pytestmark = pytest.mark.quick


def first_cells(page, section):
    text = (REPOSITORY / "docs" / page).read_text().partition(section)[2]
    table = text.partition("\n## ")[0]
    return [code for cell in re.findall(r"^\| (`[^|]*)\|", table, re.MULTILINE) for code in re.findall("`(.*?)`", cell)]


def test_the_table_the_schema_and_the_manual_name_every_cause():
    waivable = load_schema("tolerances")["properties"]["entries"]["items"]["properties"]["waive"]["enum"]
    assert list(TRAITS) == first_cells("findings.md", "## Causes") == list(Cause)
    assert sorted(waivable) == sorted(Cause)


def test_the_manual_explains_every_reason_under_its_cause():
    assert first_cells("findings.md", "## Reasons") == list(Reason)
    text = (REPOSITORY / "docs" / "findings.md").read_text()
    assert all(f"| `{reason}` | `{reason.cause}` |" in text for reason in Reason if not reason.cause.is_rounding)


def test_what_a_later_release_adds_reads_as_unverified():
    assert (Cause("later"), Reason("later").cause) == (Cause.UNVERIFIED, Cause.UNVERIFIED)
