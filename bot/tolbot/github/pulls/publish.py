"""Writes a verdict out: the one comment, the commit status, the job summary and the HTML page."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tolbot.github.api import actions
from tolbot.github.api.client import Client
from tolbot.github.api.objects import Comment, Pull, Status
from tolbot.github.pulls import advice
from tolbot.github.pulls.assess import Assessment
from tolbot.github.pulls.filters import Skip
from tolbot.github.pulls.links import source_links
from tolbot.github.pulls.snapshot import Snapshot
from tolbot.github.pulls.thread import Thread
from tolbot.github.results.missing_results import is_missing_result
from tolbot.judge.baseline.machines import MachineChange
from tolbot.model.files import write_atomically
from tolbot.model.findings import Report
from tolbot.report import escape, phrases
from tolbot.report.markdown import render_markdown
from tolbot.report.render import render

MAX_DESCRIPTION = 140
_PAGE_LINK = re.compile(r"\[HTML report\]\(\S+\)")
_OUTDATED = "> **This is an earlier report.** The status has the head commit's verdict, or says what it waits for.\n\n"
_BASE_COVERAGE_NOTES = {
    "all": "",
    "some": "partial base results",
    "none": "no base results",
    "expired": "base results expired",
}


def publish(client: Client, assessment: Assessment, html_dir: Path | None) -> None:
    """Writes the comment and the status.

    The status is written even if the comment can't be, as on a locked conversation. Partial results can fail a pull
    request, but never pass it.
    """
    snapshot, run = assessment.snapshot, assessment.snapshot.judged_run
    state = state_of(assessment.report)
    if assessment.is_partial and state == "success":
        return publish_waiting(client, snapshot)
    link = run.html_url if run else actions.this_run_url()
    try:
        comment = _write_comment(client, assessment, html_dir)
        link = (comment and comment.html_url) or link
    finally:
        set_pull_status(client, snapshot.pull, state, _describe(assessment), assessment.status_inputs.add_to_link(link))
    return None


def publish_waiting(client: Client, snapshot: Snapshot) -> None:
    """Sets the status of a pull request that has nothing to judge, yet or at all, and marks its comment as outdated."""
    link = snapshot.status_inputs.add_to_link(snapshot.run.html_url if snapshot.run else None)
    state = snapshot.skipped.value[0] if snapshot.skipped else "pending"
    set_pull_status(client, snapshot.pull, state, snapshot.waiting_for, link)
    if reports := snapshot.thread.reports:
        text = _OUTDATED + reports[0].body.partition("\n")[2].removeprefix(_OUTDATED)
        if snapshot.skipped is Skip.PATHS:
            text = f"**{escape.markdown(client.project.title)}.** {snapshot.waiting_for}."
        _update_comment(client, snapshot.thread, f"{client.project.marker}\n{text}")


def as_markdown(client: Client, assessment: Assessment, title: str, footer: str = "", limit: int = 60_000) -> str:
    return render_markdown(
        assessment.report,
        title=title,
        commit=assessment.snapshot.pull.head.sha,
        lead=advice.lead(assessment, client.project),
        steps=advice.steps(assessment),
        optional=assessment.snapshot.settings.optional_targets,
        footer=footer,
        limit=limit,
        link=source_links(client, assessment.report, assessment.snapshot.pull.head.sha),
    )


def state_of(report: Report) -> str:
    return "success" if report.verdict == "pass" else "failure"


def machine_change_note(changes: Mapping[str, Sequence[MachineChange]]) -> str:
    """Returns the status's note on which parts of the machine differ from the base's."""
    parts = sorted({part for of_target in changes.values() for part, _, _ in of_target})
    return f"the base had a different {', '.join(parts)}"


def set_pull_status(client: Client, pull: Pull, state: str, description: str, link: str | None) -> None:
    """Sets the status of the pull request's head, unless another pull request has the better claim to it.

    A status belongs to a commit. Of two pull requests from one branch, the one into the default branch sets it.
    """
    default = pull.base.repo and pull.base.repo.default_branch
    if default and pull.base.ref != default and pull.head.repo:
        same_branch = client.open_pulls(head=f"{pull.head.repo.full_name.partition('/')[0]}:{pull.head.ref}")
        if any(other.base.ref == default and other.head.sha == pull.head.sha for other in same_branch):
            return
    set_status(client, pull.head.sha, state, description, link)


def set_status(client: Client, commit: str, state: str, description: str, link: str | None, context: str = "") -> None:
    """Sets a commit's status, unless it says nothing new: GitHub keeps only 1,000 statuses for a commit."""
    description = escape.shorten(escape.printable(description[:1].upper() + description[1:]), MAX_DESCRIPTION)
    status = Status(state, context or client.project.status, description, link)
    if client.status(commit, status.context) != status:
        client.post_status(commit, status)


def _describe(assessment: Assessment) -> str:
    """Returns the status's description: the headline, then each caveat in parentheses."""
    report, pull = assessment.report, assessment.snapshot.pull
    default = pull.base.repo and pull.base.repo.default_branch
    caveats = (
        assessment.is_partial and "so far",
        report.verdict == "pass" and _has_optional_findings(assessment, count_missing=True) and "on optional targets",
        report.verdict == "fail" and assessment.upgrades and machine_change_note(assessment.upgrades),
        _BASE_COVERAGE_NOTES[assessment.base_coverage],
        report.verdict == "pass" != assessment.before_approvals.verdict and "with approvals",
        default and pull.base.ref not in ("", default) and f"into {escape.shorten(pull.base.ref, 20)}",
    )
    blocking = sum(finding.blocking for finding in report.findings)
    only_unpushed = 0 < len(assessment.unpushed) == blocking
    verdict = "Approved: the author has yet to push the change" if only_unpushed else phrases.headline(report)
    return verdict + "".join(f" ({caveat})" for caveat in caveats if caveat)


def _has_optional_findings(assessment: Assessment, *, count_missing: bool) -> bool:
    """Returns whether an optional target has a new, unwaived finding. A missing result counts only if asked for."""
    optional = assessment.snapshot.settings.optional_targets
    new = (f for f in assessment.report.findings if f.target in optional and not f.on_base and not f.waived)
    return any(count_missing or not is_missing_result(finding) for finding in new)


def _write_comment(client: Client, assessment: Assessment, html_dir: Path | None) -> Comment | None:
    """Writes the HTML page and the comment. A first comment is posted only if there is something to say."""
    pull, thread, report = assessment.snapshot.pull, assessment.snapshot.thread, assessment.report
    footer = ""
    if html_dir and report.findings:
        write_atomically(html_dir / f"pr-{pull.number}.html", render(report, "html").encode(errors="replace"))
        footer = f"[HTML report]({run_url}#artifacts)" if (run_url := actions.this_run_url()) else ""
    body = f"{client.project.marker}\n{as_markdown(client, assessment, client.project.title, footer)}".strip()
    if thread.reports:
        return _update_comment(client, thread, body)
    news = (
        assessment.conflicts
        or advice.retest_outcome(assessment)
        or _has_optional_findings(assessment, count_missing=False)
    )
    return _post_comment(client, pull, thread, body) if news or assessment.before_approvals.verdict == "fail" else None


def _update_comment(client: Client, thread: Thread, body: str) -> Comment:
    """Edits the first accuracy comment if its text changed, and deletes any duplicates."""
    first, *duplicates = thread.reports
    # Every run has a page of its own, which alone is no reason for an edit.
    if _PAGE_LINK.sub("", first.body.strip()) != _PAGE_LINK.sub("", body):
        client.edit_comment(first.id, body)
    for duplicate in duplicates:
        client.delete_comment(duplicate.id)
    return first


def _post_comment(client: Client, pull: Pull, thread: Thread, body: str) -> Comment:
    comment = client.post_comment(pull.number, body)
    if comment.user and comment.author not in thread.logins:
        print(
            f'tolbot: to find its comment again, it needs bot-login = "{escape.printable(comment.author)}" '
            "under [tool.tolbot] on the base branch.",
            file=sys.stderr,
        )
    return comment
