"""What each release offered keeps working. A release wrote the JSON files in its folder: never renew them."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import jsonschema
import msgspec
import pytest
import typer.main
from typer.testing import CliRunner

import tolbot
from support.project import REPOSITORY, Project
from tolbot.cli.app import app
from tolbot.cli.exits import ending_cleanly
from tolbot.github.pulls.commands import parse_command
from tolbot.github.results import approvals
from tolbot.judge.pipeline import judge
from tolbot.model.causes import Cause
from tolbot.model.reasons import Reason
from tolbot.model.results_file import dump_results, load_results
from tolbot.model.settings import Settings, Target
from tolbot.model.tolerances import Tolerances
from tolbot.model.tolerances_file import dump_tolerances, load_tolerances

FOLDERS = {"ee27e15": Path(__file__).parent / "released", "daa9d40": Path(__file__).parent / "daa9d40"}


def read(path):
    return json.loads(path.read_text())


INTERFACES = {name: read(folder / "interface.json") for name, folder in FOLDERS.items()}


@pytest.fixture(params=FOLDERS)
def release(request, monkeypatch):
    """Its interface. The test runs among its files."""
    monkeypatch.chdir(FOLDERS[request.param])
    return INTERFACES[request.param]


def each(section):
    """Gives a test each `key` of that section and what is `expected` of it, for every release that has the section."""
    cases = [
        pytest.param(name, key, expected, id=f"{name}-{key}")
        for name, interface in INTERFACES.items()
        for key, expected in interface.get(section, {}).items()
    ]
    assert cases, section
    return pytest.mark.parametrize(("release", "key", "expected"), cases, indirect=["release"])


def report_of(*words):
    done = CliRunner().invoke(app, [*map(str, words), "--format", "json"])
    return done.exit_code, json.loads(done.stdout)


def paths_in(value, prefix=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from paths_in(item, f"{prefix}{key}.")
    elif isinstance(value, list):
        for item in value:
            yield from paths_in(item, prefix)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def violations(schema, file):
    return [error.message for error in jsonschema.Draft202012Validator(read(schema)).iter_errors(read(file))]


def choices_of(words, flag):
    usage = CliRunner().invoke(app, [*words.split(), "--help"]).stdout
    listed = re.search(rf"{flag} [\[<]([\w-]+(?:\|[\w-]+)+)", usage)
    return listed[1].split("|") if listed else []


def test_public_names(release):
    for name in release["names"]:
        assert name in tolbot.__all__
        assert callable(getattr(tolbot, name))


@each("flags")
def test_commands_and_flags(release, key, expected):
    command = typer.main.get_command(app)
    for word in key.split():
        command = command.commands[word]
    assert set(expected) <= {flag for parameter in command.params for flag in parameter.opts}


@each("choices")
def test_values_of_flags(release, key, expected):
    assert set(expected) <= set(choices_of(*key.rsplit(maxsplit=1)))


@each("exits")
def test_exit_codes(release, key, expected):
    with pytest.raises(SystemExit) as stopped, ending_cleanly():
        app(key.split(), prog_name="tolbot")
    assert stopped.value.code == expected


def test_settings_and_their_defaults(release):
    assert msgspec.convert(release["settings"], Settings) == Settings(targets={"a100": Target()})


@each("comments")
def test_comment_commands(release, key, expected):
    command = parse_command(key)
    assert holds({type(command).__name__: asdict(command)}, expected)


@each("causes")
def test_causes_and_their_reason_codes(release, key, expected):
    """An unknown name reads as `unverified`, so that it can be read proves nothing."""
    assert Cause(key).value == key
    assert set(expected) <= {reason.value for reason in Reason if reason.cause == key}


def test_json_fields(release):
    _, report = report_of("check", "head.json", "--tolerances", "empty.json")
    assert set(release["fields"]) <= set(paths_in(report))


@each("reports")
def test_stored_files_are_judged_as_before(release, key, expected):
    code, report = report_of(*key.split())
    findings = [{name: finding[name] for name in expected["findings"][0]} for finding in report["findings"]]
    assert (code, report["counts"], findings) == (expected["exit"], expected["counts"], expected["findings"])


@each("triage")
def test_triage_ids(release, key, expected):
    _, report = report_of("triage", REPOSITORY / "tests" / "triage" / "samples" / key)
    assert sorted(finding["id"] for finding in report["findings"]) == sorted(expected)


@each("approvals")
def test_approvals_keep_their_fingerprints(release, key, expected):
    head, base = (load_results(Path(name)) for name in ("head.json", "base.json"))
    findings = judge([head], load_tolerances(Path(key)), base=[base], base_tolerances=Tolerances()).findings
    assert {finding.id: approvals.grants_for(finding, "b" * 40) for finding in findings} == expected["grants"]
    assert approvals.digest("acme/kernels", 7, "a" * 40, findings, "b" * 40) == expected["digest"]
    if "digest_in_code" in expected:
        assert (
            approvals.digest("acme/kernels", 7, "a" * 40, findings, "b" * 40, edits=True) == expected["digest_in_code"]
        )


def test_stored_files_open_whole(release):
    tolerances = Path("tolerances.json")
    assert dump_tolerances(load_tolerances(tolerances)) == tolerances.read_bytes()
    for results in map(Path, ("head.json", "base.json")):
        assert holds(json.loads(dump_results(load_results(results))), read(results))


@pytest.mark.parametrize(("name", "stored"), [("results", "head.json"), ("tolerances", "tolerances.json")])
def test_schemas_keep_their_paths_and_accept_the_stored_files(release, name, stored):
    assert not violations(REPOSITORY / "bot" / "tolbot" / "model" / "schemas" / f"{name}.schema.json", Path(stored))


@pytest.fixture(scope="module", params=FOLDERS)
def today(request, tmp_path_factory):
    """A release's suite, run by today's code: the release's name, the project, and the findings."""
    project = Project(tmp_path_factory.mktemp(request.param))
    for source in FOLDERS[request.param].glob("*.txt"):
        shutil.copyfile(source, project.root / source.stem)
    done, _ = project.run("--format", "json", "--", *INTERFACES[request.param].get("pytest_args", ()))
    assert done.returncode == 1
    assert project.tolbot("apply", "results.json").returncode == 0
    return request.param, project, json.loads(done.stdout)["findings"]


@pytest.mark.parametrize("name", ["results", "tolerances"])
@pytest.mark.parametrize("reader", FOLDERS)
def test_the_release_can_read_what_is_written_today(today, reader, name):
    """The pull request that upgrades tolbot meets the base branch's reporter."""
    _, project, _ = today
    assert not violations(FOLDERS[reader] / f"{name}.schema.json", project.root / f"{name}.json")


def identities(results):
    """For each test, what entries, finding IDs and approvals know its checks by."""
    return {
        test["id"]: [
            {
                **{field: check[field] for field in ("name", "comparator", "dtype", "device", "mode")},
                "governed": check.get("governed", True),
                "parameters": test.get("parameters"),
                "tolerance": {part: float(f"{value:.9g}") for part, value in check["tolerance"].items() if value},
                "numbers": {part: number["text"] for part, number in check.get("numbers", {}).items()},
            }
            for check in test["checks"]
        ]
        for test in results["tests"]
        if test.get("checks")
    }


def test_checks_keep_their_names(today):
    name, project, _ = today
    found = identities(read(project.root / "results.json"))
    if expected := INTERFACES[name].get("checks"):
        for test, checks in expected.items():
            assert [check for check in found[test] if check in checks] == checks
    else:  # ee27e15 listed none, and its results have the names only.
        stored = identities(read(FOLDERS[name] / "head.json"))
        for test, checks in stored.items():
            assert [check["name"] for check in found[test]] == [check["name"] for check in checks]


def test_the_plainest_findings_keep_their_ids_and_causes(today):
    name, _, findings = today
    stored = INTERFACES[name]["reports"]["check head.json --tolerances empty.json"]["findings"]
    for test, cause in (("test_it.py::test_bug", "logic"), ("test_it.py::test_rounding[", "rounding")):
        expected = {(old["id"], cause, cause == "rounding") for old in stored if old["test"].startswith(test)}
        own = [finding for finding in findings if (finding["test"] or "").startswith(test)]
        assert own
        assert {(finding["id"], finding["cause"], bool(finding["suggestion"])) for finding in own} == expected
