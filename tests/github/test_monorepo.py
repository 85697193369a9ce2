"""Two projects in one repository, each with its own settings, file, comment and status."""

import json

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, SOURCE, Conversation, on_a100, on_ascend
from tolbot.github.api.names import ProjectNames
from tolbot.github.init.workflows import Choices, render

FOLDER = "packages/speech"


@pytest.fixture
def speech(bare, hub, tmp_path):
    """`bare` is the project at the root. This one has another target."""
    other = Conversation(hub, tmp_path)
    other.env["TOLBOT_PROJECT"] = FOLDER
    files = render(Choices(SOURCE, "main", "true", project=ProjectNames(FOLDER))) | {f"{FOLDER}/pyproject.toml": ASCEND}
    other.finish(
        folder_run(hub, bare.install(on_a100(b.check(0.004)), settings=SETTINGS, files=files)), on_ascend(0.004)
    )
    return other


def folder_run(hub, run):
    """Returns the run that the same event starts for the project in the folder."""
    own = hub.add_run(run.event, run.repo, run.branch, run.head_sha, run.sha)
    own.path = ".github/workflows/packages-speech-accuracy.yml"
    return own


def statuses(hub, commit):
    return {status["context"]: status["state"] for sha, status in hub.statuses if sha == commit}


@pytest.mark.parametrize("first", ["root", "folder"])
def test_each_project_has_its_verdict_and_answers_its_own_approval(bare, speech, hub, first):
    pull = bare.open(on_a100(b.failing("logic")))
    run = speech.finish(folder_run(hub, hub.run_of(pull)), on_ascend(0.008, diagnosis=b.diagnosis(proposed=0.02)))
    assert "does not belong to accuracy.yml" in bare.report(run).stdout
    speech.report(run)
    assert statuses(hub, hub.head(pull)) == {"tolbot/accuracy": "failure", f"tolbot/accuracy/{FOLDER}": "failure"}
    _, comment = (one["body"] for one in hub.comments.values())
    assert f"**Accuracy of {FOLDER}: 1 tolerance change to review**" in comment

    said = hub.say(pull, "maintainer", comment[comment.index("/approve") :].partition("`")[0])
    for project in (bare, speech) if first == "root" else (speech, bare):
        project.answer(said)
    (reply,) = bare.replies_to(said)
    assert f"`{FOLDER}`: Approved by maintainer" in reply["body"]
    (entry,) = json.loads(hub.store.read(hub.head(pull), f"{FOLDER}/tolerances.json"))["entries"]
    assert (entry["atol"], bare.entries(pull)) == (0.02, [])
    bare.report(hub.run_of(pull))
    assert statuses(hub, hub.head(pull)) == {"tolbot/accuracy": "pending", f"tolbot/accuracy/{FOLDER}": "success"}


def test_each_project_watches_main_for_itself(bare, speech, hub):
    run = bare.finish(hub.push({"kernel.py": ""}), on_a100())
    speech.report(speech.finish(folder_run(hub, run), on_ascend(0.5)))
    bare.report(run)
    assert statuses(hub, run.sha) == {
        "tolbot/accuracy (main)": "success",
        f"tolbot/accuracy/{FOLDER} (main)": "failure",
    }
    assert [(issue["title"], issue["state"]) for issue in hub.issues.values()] == [
        (f"Accuracy of {FOLDER} fails on main", "open")
    ]
