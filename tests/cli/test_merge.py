"""`tolbot merge`, with real git."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from support.builders import entry, tolerances
from support.project import Project
from tolbot.model.tolerances_file import dump_tolerances, load_tolerances, parse_tolerances
from tolbot.model.tolerances_merge import merge_tolerances

A, B, C = (entry(test=f"t.py::{name}") for name in "abc")
NAME = "tolerances.json"


def dump(*entries):
    return dump_tolerances(tolerances(*entries))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    git(project, "init", "-b", "main")
    return project


def git(project, *words, check=True):
    alone = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words]
    return subprocess.run(command, cwd=project.root, env=alone, capture_output=True, text=True, check=check)


def diverge(project, base, ours, theirs, how="merge"):
    def commit(data):
        (project.root / NAME).unlink(missing_ok=True)
        if data is not None:
            (project.root / NAME).write_bytes(data)
        git(project, "add", "-A")
        git(project, "commit", "-m", "Change")

    commit(base)
    git(project, "checkout", "-b", "other")
    commit(theirs)
    git(project, "checkout", "main")
    commit(ours)
    return git(project, how, "other", check=False)


@pytest.mark.parametrize(("base", "how"), [(dump(), "merge"), (None, "merge"), (dump(), "rebase")], ids=range(3))
def test_neighbours_are_merged_and_staged(project, base, how):
    assert diverge(project, base, dump(C), dump(A), how).returncode == 1
    assert project.tolbot("merge").returncode == 0
    assert (project.root / NAME).read_bytes() == dump(A, C)
    assert git(project, "status", "--short").stdout[1] == " "


def test_one_scope_on_both_sides_stays_a_conflict(project):
    diverge(project, dump(B), dump(A, entry(0.1, test=B.test)), dump(entry(0.2, test=B.test), C))
    done = project.tolbot("merge")
    assert (done.returncode, done.stdout.splitlines()[0]) == (
        1,
        "Conflict in t.py::b: ours atol 0.1, rtol 0; theirs atol 0.2, rtol 0.",
    )
    assert git(project, "status", "--short").stdout == f"UU {NAME}\n"
    assert project.tolbot("merge").stdout == done.stdout
    by_hand = keep((project.root / NAME).read_text(), 2)
    assert list(parse_tolerances(by_hand)) == [A, entry(0.2, test=B.test), C]

    (project.root / NAME).write_bytes(by_hand)
    again = project.tolbot("merge")
    assert (again.returncode, "resolved by hand" in again.stderr) == (2, True)
    assert (project.root / NAME).read_bytes() == by_hand


@pytest.mark.parametrize("style", ["merge", "diff3"])
@pytest.mark.parametrize("place", ["t.py::a", "t.py::n", "t.py::o"], ids=["outside", "ours", "theirs"])
def test_an_edit_among_the_markers_is_not_lost(project, place, style):
    git(project, "config", "merge.conflictStyle", style)
    n, o, z = (entry(test=f"t.py::{name}") for name in "noz")
    diverge(project, dump(A, B, z), dump(A, B, n, z), dump(A, B, o, z))
    edited = (project.root / NAME).read_text().replace(place, f"{place}2")
    (project.root / NAME).write_text(edited)
    done = project.tolbot("merge")
    assert (done.returncode, "edited by hand" in done.stderr, (project.root / NAME).read_text()) == (2, True, edited)

    git(project, "checkout", "--merge", "--", NAME)
    git(project, "update-ref", "-d", "AUTO_MERGE")
    assert project.tolbot("merge").returncode == 0
    assert (project.root / NAME).read_bytes() == dump(A, B, n, o, z)


@pytest.mark.parametrize(("theirs", "code"), [(A, 0), (entry(0.2, test=C.test), 1)], ids=["clean", "conflict"])
def test_as_a_merge_driver(project, theirs, code):
    git(project, "config", "merge.tolbot.driver", f"{shlex.quote(sys.executable)} -m tolbot merge %O %A %B")
    project.write(".gitattributes", f"{NAME} merge=tolbot\n")
    done = diverge(project, None, dump(C), dump(theirs))
    assert done.returncode == code
    assert "Conflict in t.py::c" in done.stdout if code else list(load_tolerances(project.root / NAME)) == [A, C]


def test_bad_input_is_named_and_nothing_is_lost(project):
    assert "git has no conflict" in project.tolbot("merge").stderr
    assert "give three files" in project.tolbot("merge", "pytest.ini").stderr
    diverge(project, dump(), dump(A), dump(B).replace(b"atol", b"atoll"))
    before, done = (project.root / NAME).read_bytes(), project.tolbot("merge")
    assert (done.returncode, f"{NAME} on their side:6" in done.stderr) == (2, True)
    assert (project.root / NAME).read_bytes() == before


def keep(text, side):
    return re.sub(r"<{7} ours\n(.*?)={7}\n(.*?)>{7} theirs\n", rf"\{side}", text, flags=re.DOTALL).encode()


def test_every_history_of_one_entry():
    states = [None, entry(0.1, test=C.test), entry(0.2, test=C.test), entry(0.3, test=C.test)]
    for was, ours, theirs in itertools.product(states[:2], states[:3], states):
        versions = (dump(*filter(None, entries)) for entries in ([was], [A, ours], [B, theirs]))
        merged = merge_tolerances(*versions, NAME)
        clash = len({repr(one) for one in (was, ours, theirs)}) == 3
        assert len(merged.conflicts) == clash
        for side, kept in enumerate((ours, theirs), 1):
            expected = kept if clash else theirs if ours == was else ours
            assert dump(*parse_tolerances(keep(merged.text, side))) == dump(*filter(None, [A, B, expected]))


def test_entries_that_tie_are_a_conflict():
    merged = merge_tolerances(None, dump(entry(0.1, device="cuda")), dump(entry(0.2, dtype="float16")), NAME)
    assert "tie for" in merged.tie
    assert len(json.loads(merged.text)["entries"]) == 2


def test_the_schema_key_and_odd_text_survive():
    odd = entry(reason="é\u2028<<<<<<< ours")
    theirs = dump_tolerances(tolerances(odd), b'{"$schema": "s.json"}')
    assert merge_tolerances(dump(A), dump(), theirs, NAME).text.encode() == theirs
    assert merge_tolerances(dump(A), dump(A), None, NAME).text.encode() == dump()
