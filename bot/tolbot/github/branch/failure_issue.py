"""Keeps the one issue about the default branch, which is open while the branch is red and says where that began."""

import re
import sys
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tolbot.github.api.client import Client
from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import Issue, WorkflowRun
from tolbot.github.pulls import advice
from tolbot.github.pulls.links import source_links
from tolbot.github.results.base import BaseBranch
from tolbot.github.results.progress import Progress
from tolbot.github.results.status_inputs import StatusInputs, inputs_of
from tolbot.judge.baseline.machines import machine_changes
from tolbot.model.causes import Cause
from tolbot.model.findings import Report
from tolbot.model.results import Results
from tolbot.report.markdown import render_markdown

_RECORD = re.compile(r"<!-- tolbot:issue (\{.*\}) -->")
_MAX_ISSUES_READ, _MAX_COMMITS_READ = 200, 30
# Opens the description of a status if the run has findings that only other inputs show.
FLAKY = "Fails on other inputs. On the tests' own: "
_UNTRIED = " It did not try other inputs, so the tests that failed on those may still fail."


class CommitVerdict(NamedTuple):
    """The report on one commit of a branch, with the run and the results that it comes from."""

    progress: Progress
    report: Report
    results: Sequence[Results]
    # The names of the optional targets.
    optional: Collection[str]
    # The report with the other inputs of `--seeds`, if any of them fails.
    seeded: Report | None = None

    @property
    def flaky(self) -> bool:
        """Whether other inputs show a failure that the tests' own don't."""
        own = {finding.id for finding in self.report.findings}
        return any(f.blocking and f.id not in own for f in self.seeded.findings) if self.seeded else False

    @property
    def state(self) -> str:
        """Returns the state of the commit's status.

        It is `error` if results are missing and nothing else is wrong, which says nothing about the commit.
        """
        causes = {finding.cause for finding in self.report.findings if finding.blocking}
        if causes - {Cause.MISSING}:
            return "failure"
        return "pending" if not self.progress.settled else "error" if causes else "success"


class IssueRecord(Struct, frozen=True, omit_defaults=True):
    """The bot's record of the issue, hidden in the issue's first line."""

    project: str = ""
    # The version of the run that the issue shows.
    shown: str = ""
    # The sentence on where the failure began, once no later verdict can change that.
    origin: str = ""
    # Tests failed on other inputs, and no nightly run has passed since.
    flaky: bool = False


class Nightly(NamedTuple):
    """The newest run that tried other inputs to the end, and whether they show failures."""

    run: WorkflowRun
    version: str
    flaky: bool


JudgeRun = Callable[[WorkflowRun], CommitVerdict]


def update(
    client: Client, branch: BaseBranch, commits: Sequence[str], nightlies: Sequence[WorkflowRun], judge: JudgeRun
) -> None:
    """Opens, edits or closes the issue to match the branch's newest verdict.

    `commits` are the newest that have a run, and `nightlies` the runs that tried other inputs, both newest first. Their
    statuses must be up to date.
    """
    if (latest := _latest_verdict(client, branch, commits)) is None:
        return
    nightly = _latest_nightly(client, branch, nightlies)
    try:
        _update(client, branch, *latest, nightly, judge)
    except ApiError as error:
        if error.status not in (403, 410):
            raise
        if latest[0] != "success" or (nightly and nightly.flaky):
            remedy = "Turn issues on, and let `tolbot init --update` give the workflow that permission."
            print(f"tolbot: no issue says that the branch is red: {error.detail}. {remedy}", file=sys.stderr)


def _latest_verdict(
    client: Client, branch: BaseBranch, commits: Sequence[str]
) -> tuple[str, StatusInputs, WorkflowRun] | None:
    """Returns the state, inputs and run of the newest verdict. A run that someone cancelled gives none."""
    runs = {run.id: run for run in branch.runs}
    for sha in commits:
        for status in client.statuses(sha, client.project.branch_status(branch.name)):
            inputs = inputs_of(status)
            run = runs.get(inputs.judged) if inputs else None
            if (
                inputs
                and run
                and status.state != "pending"
                and (status.state, run.conclusion) != ("error", "cancelled")
            ):
                return status.state, inputs, run
    return None


def _latest_nightly(client: Client, branch: BaseBranch, runs: Sequence[WorkflowRun]) -> Nightly | None:
    """Reads the newest nightly verdict from the statuses. A run that only lacks results gives none."""
    for run in runs:
        for status in client.statuses(run.head_sha, client.project.branch_status(branch.name)):
            inputs, flaky = inputs_of(status), (status.description or "").startswith(FLAKY)
            if inputs and inputs.judged == run.id and (flaky or status.state in ("success", "failure")):
                return Nightly(run, inputs.run, flaky)
    return None


def _update(
    client: Client,
    branch: BaseBranch,
    state: str,
    inputs: StatusInputs,
    run: WorkflowRun,
    nightly: Nightly | None,
    judge: JudgeRun,
) -> None:
    listed = ((issue, _record_in(issue)) for issue in islice(client.own_issues(), _MAX_ISSUES_READ))
    issues = [(issue, record) for issue, record in listed if record and record.project == client.project.folder]
    # Two reporters at once can each open one. The first is kept.
    issues.sort(key=lambda pair: pair[0].number)
    issue, record = issues[0] if issues else (None, IssueRecord(client.project.folder))
    for duplicate, _ in issues[1:]:
        if duplicate.state == "open":
            client.edit_issue(replace(duplicate, state="closed"))
    flaky = nightly if nightly and nightly.flaky else None
    if state == "success" and not flaky:
        if issue and (issue.state == "open" or record.shown):
            text = f"**Green again** at {run.head_sha}, in [this run]({run.html_url})."
            text += _UNTRIED * (record.flaky and not nightly)
            client.edit_issue(replace(issue, state="closed", body=_body(IssueRecord(record.project), text)))
        return
    # A pass on the tests' own inputs says nothing of the others, so the nightly run's findings stay.
    run, shown = (flaky.run, flaky.version) if flaky and state == "success" else (run, inputs.run)
    shown += f" {flaky.run.id}" if flaky else ""
    if record.shown == shown and (record.origin or state != "failure"):
        return
    verdict = judge(run)
    if verdict.state == "pending" or (verdict.state == "success" and not verdict.flaky):  # The run is being repeated.
        return
    first_failure, certain = record.origin if state == "failure" else "", True
    if not first_failure and state == "failure":
        first_failure, certain = _find_first_failure(client, branch, verdict, judge)
    report = verdict.seeded or verdict.report
    text = render_markdown(
        report,
        title=f"{client.project.title} on {branch.name}",
        commit=run.head_sha,
        lead=list(filter(None, (first_failure, flaky and _describe_flaky(flaky.run)))),
        optional=verdict.optional,
        link=source_links(client, report, run.head_sha),
        footer=f"From [this run]({run.html_url}). This issue is edited after each run, and closed once one passes.",
    )
    title = f"{client.project.title} fails on {branch.name}"
    body = _body(
        IssueRecord(
            record.project, shown, first_failure if certain else "", flaky=nightly.flaky if nightly else record.flaky
        ),
        text,
    )
    if issue is None:
        client.open_issue(title, body)
    elif body != issue.body:
        client.edit_issue(Issue(issue.number, title, body))


def _describe_flaky(run: WorkflowRun) -> str:
    return (
        f"**Tests fail on other inputs**, in [the nightly run]({run.html_url}) of {run.head_sha}. A push tries only "
        "each test's own input, so this issue stays open until a nightly run passes."
    )


def _find_first_failure(
    client: Client, branch: BaseBranch, verdict: CommitVerdict, judge: JudgeRun
) -> tuple[str, bool]:
    """Returns the sentence on where the failure began, and whether that is certain.

    It walks back through the statuses to the last pass. The answer is not certain while a commit in between is being
    measured.
    """
    bad, bad_run_id, certain = verdict.progress.run.head_sha, verdict.progress.run.id, True
    between: list[str] = []
    for sha in islice(branch.first_parents(bad), _MAX_COMMITS_READ):
        statuses = list(client.statuses(sha, client.project.branch_status(branch.name)))
        for status in statuses:
            inputs = inputs_of(status)
            if inputs and status.state == "failure":
                bad, bad_run_id, between, certain = sha, inputs.judged, [], True
            elif inputs and status.state == "success":
                failing = verdict if bad_run_id == verdict.progress.run.id else judge(client.run(bad_run_id))
                changes = machine_changes(failing.results, judge(client.run(inputs.judged)).results)
                return _describe_first_failure(
                    bad, sha, len(between), advice.describe_machine_changes(changes)
                ), certain
        if sha != bad:
            between.append(sha)
            certain = certain and not (statuses and statuses[0].state == "pending")
    return f"**It has failed since {bad} at least.** No pass is on record shortly before that.", certain


def _describe_first_failure(bad: str, good: str, unmeasured: int, changes: str) -> str:
    """Returns the sentence that blames a commit, a range or the machine. GitHub turns a commit's hash into a link."""
    if bad == good:
        why = f"The machine changed: {changes}." if changes else "Its machines look the same: is a test flaky?"
        return f"**No commit is to blame: {bad} passed, and failed when it was measured again.** {why}"
    if changes:
        return f"**The machine changed: {changes}.** That was between {good}, which passed, and {bad}, which failed."
    if unmeasured:
        among = f"{bad}, or is among the {unmeasured} without a verdict before it"
        return f"**The first bad commit is {among}.** {good} passed."
    return f"**The first bad commit is {bad}.** Its parent, {good}, passed."


def _body(record: IssueRecord, text: str) -> str:
    hidden = msgspec.json.encode(record).decode().replace(">", "\\u003e")
    return f"<!-- tolbot:issue {hidden} -->\n{text}".strip()


def _record_in(issue: Issue) -> IssueRecord | None:
    found = _RECORD.match(issue.body or "")
    try:
        return msgspec.json.decode(found[1], type=IssueRecord) if found else None
    except msgspec.DecodeError:
        return None
