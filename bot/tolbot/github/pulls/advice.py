"""The parts of the accuracy comment that tell people what to do, as Markdown."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from tolbot.github.api.names import ProjectNames
from tolbot.github.pulls.assess import Assessment
from tolbot.github.pulls.commands import APPROVE, HELP, RETEST
from tolbot.github.pulls.selection import named_groups
from tolbot.github.results.missing_results import is_missing_result
from tolbot.judge.baseline.machines import MachineChange
from tolbot.model.causes import Cause
from tolbot.model.tolerances import FILE_NAME
from tolbot.report import escape
from tolbot.report.phrases import headline, plural

# A group's name is pointed out only if it has more findings than this.
FEW = 3
_GROUPS = {"loosened": "loosened checks that pass the old tolerance too", "missing": "tests and checks that are gone"}


def lead(assessment: Assessment, project: ProjectNames) -> list[str]:
    """Returns the paragraphs that come before the findings, because they change how those should be read."""
    return list(filter(None, [retest_outcome(assessment), *_caveats(assessment, project)]))


def retest_outcome(assessment: Assessment) -> str | None:
    """Returns the sentence on whether a retest changed the outcome, or None if no retest has ended."""
    run, records = assessment.snapshot.judged_run, assessment.snapshot.thread.records
    before = next((r for r in reversed(records) if run and r.run == run.id and r.attempt < run.run_attempt), None)
    if before is None or assessment.is_partial:
        return None
    if before.outcome == assessment.outcome_hash:
        return "**Retested: the outcome is the same.**"
    was, now = escape.markdown(before.headline), headline(assessment.before_approvals)
    return f"**Retested: the outcome changed**, though the code did not. Before: {was}. Now: {now}."


def describe_machine_changes(changes: Mapping[str, Sequence[MachineChange]]) -> str:
    """Returns the machine changes as text, such as "torch 2.13 → 2.14 on a100"."""

    def describe(change: MachineChange) -> str:
        return "{} {} → {}".format(*(escape.shorten(part, 40) for part in change))

    listed = (f"{', '.join(map(describe, of_target))} on {target}" for target, of_target in changes.items())
    return escape.markdown(escape.shorten("; ".join(listed), 600))


def steps(assessment: Assessment) -> list[str]:
    """Returns what people can do next about the blocking findings."""
    unpushed = {finding.id for finding in assessment.unpushed}
    blocking = [finding for finding in assessment.report.findings if finding.blocking and finding.id not in unpushed]
    if assessment.digest is None:
        suggested = not assessment.is_partial and any(finding.suggestion for finding in blocking)
        return [f"`tolbot apply RESULTS` writes the suggestions into `{FILE_NAME}`."] if suggested else []
    ids, run = {finding.id for finding in blocking}, assessment.snapshot.judged_run
    bulk = [finding for finding in assessment.bulk_findings if finding.id in ids]
    command, steps = f"{APPROVE} {assessment.digest}", []
    if run and run.html_url and any(map(is_missing_result, blocking)):
        steps.append(f"Results are missing: see the jobs of [the run]({run.html_url})")
    if bulk:
        due_to = " or ".join(sorted({"noise" if finding.score else "rounding" for finding in bulk}, reverse=True))
        steps.append(f"A maintainer accepts the changes that are due to {due_to} with `{command}`")
    if any(finding.cause is Cause.NOISE and finding not in bulk for finding in blocking):
        steps.append("Push the new limit of a noisy score, and a maintainer can then approve it with no reason")
    if len(bulk) < len(blocking):
        groups = named_groups(blocking, assessment.upgrades)
        if groups["machine"]:
            count = plural(len(groups["machine"]), "finding")
            steps.append(
                f"To accept the {count} of rounding and drift on the changed machine: `{command} machine reason: TEXT`"
            )
        others = "Anything else" if bulk or groups["machine"] else "Each finding"
        steps.append(f"{others} needs a fix, or a maintainer's `{command} ID reason: TEXT`")
        for name, meaning in _GROUPS.items():
            if len(groups[name]) > FEW:
                steps.append(f"In place of an ID, `{name}` names the {len(groups[name]):,} {meaning}")
        steps.append(f"`{RETEST}` measures again, and `{HELP}` shows how to approve many at once")
    return steps


def _caveats(assessment: Assessment, project: ProjectNames) -> Iterator[str]:
    snapshot, fails = assessment.snapshot, assessment.report.verdict == "fail"
    if assessment.is_partial:
        yield f"**{escape.markdown(snapshot.waiting_for)}.** These results are partial. Approvals wait for the rest."
    if assessment.unpushed:
        count = plural(len(assessment.unpushed), "change is", "changes are")
        yield f"**{count} approved, but not yet pushed by the author.** The reply to the approval says how."
    if assessment.conflicts:
        verb = "conflicts" if snapshot.pull.mergeable is False else "may conflict"
        merge = escape.code(f"git merge {shlex.quote(f'origin/{snapshot.pull.base.ref}')}")
        where = f" in {escape.code(project.folder)}" if project.folder else ""
        yield (
            f"**This branch {verb} with its base, which has changed `{FILE_NAME}` too.** Run {merge}. "
            f"If git stops at that file, `tolbot merge`{where} merges it by entry. Approvals still hold afterwards."
        )
    renew = (
        f"`gh workflow run {project.workflow()}` or the nightly run measures the base again, and this report is "
        "then updated. If the base has moved on, push a commit."
    )
    if fails and assessment.upgrades:
        yield (
            f"**The machine differs from the base's: {describe_machine_changes(assessment.upgrades)}.** "
            f"Unless this pull request changed the machine, it may not be the cause of these findings. {renew}"
        )
    elif fails and assessment.base_coverage == "expired":
        yield f"**The base's results have expired**, so these findings may be the base's own. {renew}"
