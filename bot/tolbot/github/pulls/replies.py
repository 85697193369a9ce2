"""The text of the bot's replies to commands. Nothing here posts."""

import difflib
from collections.abc import Mapping, Sequence

from tolbot.github.pulls.commands import APPROVE, HELP, RETEST, USAGE, Mistake
from tolbot.judge.edits.code_edits import CodeEdits
from tolbot.model.findings import Finding
from tolbot.model.tolerances import FILE_NAME
from tolbot.report import escape
from tolbot.report.phrases import plural

MAX_DIFF = 15_000
MAX_NAMED = 10

EDITED = "This comment was edited before it was read, so it does nothing. Post the command in a new comment."
CLOSED = "This pull request is closed, so the command does nothing."
NOT_A_MAINTAINER = "Only someone with write access to this repository can approve tolerances."
OWN_PULL = "Only an admin can approve tolerances on their own pull request. Ask another maintainer."
MALFORMED = f"Nothing can be approved until `{FILE_NAME}` is corrected. The accuracy comment says where."
MOVED = "The branch moved while the entries were being committed, so nothing was approved. Wait for the new report."
NOTHING_BLOCKS = "Nothing blocks this pull request, so there is nothing to approve."
MAY_NOT_RETEST = "Only the author of this pull request, or someone with write access, can retest it."
NO_RUN = "The head commit has no accuracy run to repeat. A merge conflict prevents one; otherwise push a commit."
STILL_RUNNING = "The accuracy run hasn't finished yet, and GitHub can't re-run it until it has."
NOTHING_MATCHES = (
    "No finding that blocks meets those filters, so nothing was approved. "
    "A failure that may be a bug is approved only if `cause:` names its cause."
)
COMMANDS = f"""\
Start a line with a command, without the backticks.

- `{USAGE[RETEST]}` measures the head commit again. For the author and maintainers.
- `{APPROVE} DIGEST` accepts the changes that are due to rounding. For maintainers. The digest is in the \
accuracy comment.
- `{APPROVE} DIGEST WHICH... reason: TEXT` accepts anything else. Each of `WHICH` is one of:
  - a finding's ID;
  - `cause:drift`, `target:a100` or `test:tests/test_conv.py::test_*`. Filters of different kinds narrow each other. \
A failure that may be a bug is approved only if `cause:` names its cause;
  - `loosened`: loosened checks that pass the old tolerance too;
  - `missing`: tests and checks that the change removes or skips;
  - `machine`: rounding and drift on a target whose torch, driver or chip is not the base's.
- `{HELP}` shows this."""
AWAITS_APPROVAL = (
    "The accuracy run of this commit has never started, and a retest doesn't start it. "
    "A maintainer can, after reading the change, with **Approve workflows to run**."
)


def mistake(found: Mistake) -> str:
    word = f" {_quoted(found.word)}" if found.word else ""
    return f"{found.problem}{word}. Nothing was done. The form is `{USAGE[found.intended]}`."


def failed(run_url: str | None) -> str:
    log = f"[The job's log]({run_url})" if run_url else "The job's log"
    return f"The command could not be finished. {log} says why."


def lost(link: str | None) -> str:
    """Returns the reply to a command whose job never answered it."""
    command = f"[This command]({link})" if link else "A command above"
    return f"{command} was never carried out, perhaps because GitHub's rate limit was reached. Please post it again."


def not_ready(waiting_for: str) -> str:
    return f"The results of the head commit are not in, so nothing was approved. {escape.markdown(waiting_for)}."


def stale(digest: str) -> str:
    return (
        f"`{digest}` is not the current digest: the branch or its results have changed, so nothing was approved. "
        "Read the accuracy comment again, and use the digest that it now gives."
    )


def unknown_ids(ids: Sequence[str]) -> str:
    return f"No finding has the ID {_listed(ids)}, so nothing was approved. The IDs are in the accuracy comment."


def needs_reason(digest: str, findings: Sequence[Finding]) -> str:
    ids = [finding.id for finding in findings]
    return (
        f"Nothing was approved: a maintainer has to name {_listed(ids)} and say why. "
        f"Only changes purely due to rounding need no reason. The form is `{APPROVE} {digest} ID reason: TEXT`."
    )


def approved(approver: str, count: int, left: int) -> str:
    """Returns the reply to an approval of `count` findings, after which `left` still block."""
    rest = f" {plural(left, 'other finding still blocks', 'other findings still block')}." if left else ""
    return f"Approved by {escape.markdown(approver)}: {plural(count, 'finding')}.{rest}"


def committed(entries: int, numbers: int, commit: str, by_app: bool) -> str:
    """Returns the sentence on the bot's commit. Its workflows start by themselves only if a GitHub App made it."""
    parts = [f"{plural(entries, 'entry', 'entries')} to `{FILE_NAME}`"] if entries else []
    parts += [f"{plural(numbers, 'number')} to test code"] if numbers else []
    text = f"Committed {' and '.join(parts)} in {commit[:7]}."
    held = " GitHub holds that commit's workflows until someone approves them; the accuracy verdict carries over."
    return text if by_app else text + held


def edits(done: CodeEdits) -> str:
    """Returns a list of the numbers that were changed in test code, and of those that were not."""
    lines = [f"{_quoted(f'{e.file}:{e.line}')}: {_quoted(e.old)} → {_quoted(e.new)}" for e, _ in done.made]
    for left in done.left:
        why = escape.markdown(escape.shorten(left.message, 400))
        lines.append(f"The number for {_quoted(left.finding.id)} was not changed. {why}")
    more = [f"and {len(lines) - MAX_NAMED:,} more"] if len(lines) > MAX_NAMED else []
    return "\n" * bool(lines) + "".join(f"\n- {line}" for line in lines[:MAX_NAMED] + more)


def apply_by_hand(why: str, changes: Mapping[str, tuple[bytes, bytes]], command: str) -> str:
    """Returns the reply that gives the author a diff and a command, where the bot can't commit.

    `changes` maps each path to its content before and after. The former is empty if there is no such file.
    """
    text = f"Nothing was committed: {why}. The approval holds once the author pushes exactly these values."
    lines: list[str] = []
    for path, contents in changes.items():
        old, new = (data.decode(errors="replace").splitlines(keepends=True) for data in contents)
        lines += difflib.unified_diff(old, new, f"a/{path}" if old else "/dev/null", f"b/{path}")
    diff = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    run = f"run this in the branch:\n\n{escape.code_block(command, 'sh')}"
    if len(diff) > MAX_DIFF or not diff.replace("\n", "").isprintable():
        return f"{text} The diff can't be shown here; {run}"
    return f"{text} Give this to `git apply`:\n\n{escape.code_block(diff, 'diff')}\n\nOr {run}"


def unknown_target(name: str, known: Sequence[str]) -> str:
    return f"The run has no target {_quoted(name)}. It has {_listed(known) or 'none'}."


def too_many_retests(limit: int) -> str:
    return (
        f"This commit has been re-run {plural(limit, 'time')}, the limit for its author. A maintainer can still retest."
    )


def retesting(commit: str, target: str | None, whole: bool) -> str:
    """Returns the reply to a retest. `whole` says that all targets are re-run."""
    what = "every target" if whole else _quoted(target or "")
    why = f" GitHub can't re-run only the shards of {_quoted(target)}." if whole and target else ""
    return f"Retesting {what} at {commit[:7]}.{why} The accuracy comment will say whether the outcome changed."


def refused_by_github(detail: str) -> str:
    return f"GitHub refused the re-run: {escape.markdown(detail)}. Pushing a commit starts a new run."


def _quoted(word: str) -> str:
    return escape.code(escape.shorten(word, 64))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(_quoted, names[:MAX_NAMED])) + more
