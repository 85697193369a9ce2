"""What release ee27e15 offered keeps working. That release wrote every JSON file in `released/`: never renew them."""

import json
import shutil
from pathlib import Path

import jsonschema
import msgspec
import pytest
import typer.main
from typer.testing import CliRunner

import tolbot
from support.project import REPOSITORY, Project
from tolbot.cli.app import app
from tolbot.github import grants
from tolbot.judge.judging import judge
from tolbot.model.results_file import dump_results, load_results
from tolbot.model.settings import Settings, Target
from tolbot.model.tolerances import Tolerances
from tolbot.model.tolerances_file import dump_tolerances, load_tolerances

RELEASED = Path(__file__).parent / "released"
INTERFACE = json.loads((RELEASED / "interface.json").read_text())


@pytest.fixture(autouse=True)
def _among_the_released_files(monkeypatch):
    monkeypatch.chdir(RELEASED)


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


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_public_names(name):
    assert name in tolbot.__all__
    assert callable(getattr(tolbot, name))


@pytest.mark.parametrize(("words", "flags"), INTERFACE["flags"].items())
def test_commands_and_flags(words, flags):
    command = typer.main.get_command(app)
    for word in words.split():
        command = command.commands[word]
    assert set(flags) <= {flag for parameter in command.params for flag in parameter.opts}


def test_settings_and_their_defaults():
    assert msgspec.convert(INTERFACE["settings"], Settings) == Settings(targets={"a100": Target()})


def test_json_fields():
    _, report = report_of("check", "head.json", "--tolerances", "empty.json")
    assert set(INTERFACE["fields"]) <= set(paths_in(report))


@pytest.mark.parametrize("command", INTERFACE["reports"])
def test_stored_files_are_judged_as_before(command):
    expected = INTERFACE["reports"][command]
    code, report = report_of(*command.split())
    findings = [{name: finding[name] for name in expected["findings"][0]} for finding in report["findings"]]
    assert (code, report["counts"], findings) == (expected["exit"], expected["counts"], expected["findings"])


@pytest.mark.parametrize(("log", "ids"), INTERFACE["triage"].items())
def test_triage_ids(log, ids):
    _, report = report_of("triage", REPOSITORY / "tests" / "triage" / "samples" / log)
    assert sorted(finding["id"] for finding in report["findings"]) == sorted(ids)


@pytest.mark.parametrize(("file", "expected"), INTERFACE["approvals"].items())
def test_approvals_keep_their_fingerprints(file, expected):
    head, base = (load_results(RELEASED / name) for name in ("head.json", "base.json"))
    findings = judge([head], load_tolerances(RELEASED / file), base=[base], base_tolerances=Tolerances()).findings
    assert {finding.id: grants.grants_for(finding, "b" * 40) for finding in findings} == expected["grants"]
    assert grants.digest("acme/kernels", 7, "a" * 40, findings, "b" * 40) == expected["digest"]


def test_stored_files_open_whole():
    tolerances, results = RELEASED / "tolerances.json", RELEASED / "head.json"
    assert dump_tolerances(load_tolerances(tolerances)) == tolerances.read_bytes()
    assert holds(json.loads(dump_results(load_results(results))), json.loads(results.read_text()))


@pytest.mark.parametrize("name", ["results", "tolerances"])
def test_schemas_keep_their_paths_and_accept_the_stored_files(name):
    schema = json.loads((REPOSITORY / "bot" / "tolbot" / "model" / "schemas" / f"{name}.schema.json").read_text())
    stored = RELEASED / ("head.json" if name == "results" else "tolerances.json")
    assert not list(jsonschema.Draft202012Validator(schema).iter_errors(json.loads(stored.read_text())))


def test_the_release_can_read_what_is_written_today(tmp_path):
    """The pull request that upgrades tolbot meets the base branch's reporter."""
    project = Project(tmp_path)
    shutil.copyfile(RELEASED / "test_it.py.txt", tmp_path / "test_it.py")
    project.run()
    assert project.tolbot("apply", "results.json").returncode == 0
    for name in ("results", "tolerances"):
        validator = jsonschema.Draft202012Validator(json.loads((RELEASED / f"{name}.schema.json").read_text()))
        assert not list(validator.iter_errors(json.loads((tmp_path / f"{name}.json").read_text())))
