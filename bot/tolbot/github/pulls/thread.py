"""The comments of a pull request: the bot's report, its replies, and the approvals that they record."""

import hashlib
import re
from functools import cached_property

import msgspec
from msgspec import Struct

from tolbot.github.api.client import ACTIONS_BOT, Client
from tolbot.github.api.names import REPORT_MARKER
from tolbot.github.api.objects import Comment, Pull
from tolbot.github.pulls.commands import Approve, parse_command
from tolbot.report import escape

MAX_GRANTS_PER_REPLY = 2000
_RECORD = re.compile(r"<!-- tolbot:reply (\{.*\}) -->")
_MAY_WRITE = ("admin", "maintain", "write")


class ReplyRecord(Struct, frozen=True, omit_defaults=True):
    """The bot's record of a reply, hidden in the reply's first line."""

    # The comment that it answers.
    to: int
    # The folder of the project that answers.
    project: str = ""
    # In place of `to`: the comment whose command ended with an error.
    failed: int = 0
    # For an approval: a hash of that comment, what it granted, and the commit that the bot made on `parent`.
    said: str = ""
    grants: tuple[str, ...] = ()
    commit: str = ""
    parent: str = ""
    # For a retest: the run, and its attempt, outcome hash and headline before the retest.
    run: int = 0
    attempt: int = 0
    outcome: str = ""
    headline: str = ""


def hash_of(comment: Comment) -> str:
    return hashlib.sha256(comment.body.encode(errors="replace")).hexdigest()[:16]


class Thread:
    """A pull request's comments, read once. They are the only store of approvals."""

    def __init__(self, client: Client, pull: Pull, bot_login: str | None) -> None:
        self._client, self._pull = client, pull
        self.logins = {bot_login or client.login, ACTIONS_BOT}
        self.comments = {comment.id: comment for comment in client.comments(pull.number)}
        self._permission = client.permission
        by_bot = [comment for comment in self.comments.values() if comment.author in self.logins]
        # Two reporters at once can each post one. The first is kept.
        self.reports = [comment for comment in by_bot if comment.body.startswith(client.project.marker)]
        self._other_reports = [c for c in by_bot if c.body.startswith(REPORT_MARKER) and c not in self.reports]
        replies = {comment: record for comment in by_bot if (record := record_in(comment))}
        approvals = {record.to for record in replies.values() if record.grants} & self.comments.keys()
        self._edited = client.edited_ids([*replies, *(self.comments[number] for number in approvals)])
        # People with write access can edit the bot's comments, so an edited record is void.
        self._all_records = [record for comment, record in replies.items() if comment.id not in self._edited]
        self.records = [record for record in self._all_records if record.project == client.project.folder]

    def is_maintainer(self, login: str) -> bool:
        return self._permission(login) in _MAY_WRITE

    def may_approve(self, login: str) -> bool:
        """Returns whether the user may approve: it takes write access, or an admin on their own pull request."""
        return self._permission(login) == "admin" if self._pull.opened_by(login) else self.is_maintainer(login)

    def approver(self, login: str) -> str:
        """Returns how the approver is named in replies and entries."""
        return f"{login} (an admin, on their own pull request)" if self._pull.opened_by(login) else login

    @cached_property
    def granted(self) -> dict[str, str]:
        """Maps each valid grant to who gave it, and why.

        A grant lasts while the approver's comment is unedited and they may still approve.
        """
        granted: dict[str, str] = {}
        for record in self.records:
            comment = self.comments.get(record.to)
            if not record.grants or not comment or comment.id in self._edited or hash_of(comment) != record.said:
                continue
            command = parse_command(comment.body)
            if isinstance(command, Approve) and self.may_approve(comment.author):
                why = f": {command.reason}" if command.reason else ""
                granted |= dict.fromkeys(record.grants, f"approved by {self.approver(comment.author)}{why}")
        return granted

    @property
    def has_lapsed_approvals(self) -> bool:
        return any(grant not in self.granted for record in self.records for grant in record.grants)

    def is_for_another_project(self, comment: Comment, digest: str | None) -> bool:
        """Returns whether another project of a monorepo should answer the command, or has done so.

        Every project receives every command. An approval is for the one whose comment has its digest.
        """
        if digest and any(digest in report.body for report in self.reports):
            return False
        offered = digest and any(digest in report.body or not self.reports for report in self._other_reports)
        return bool(offered) or self.is_answered(comment)

    def is_answered(self, comment: Comment) -> bool:
        """Returns whether any project has replied to the comment."""
        return any(record.to == comment.id for record in self._all_records)

    def same_code_commits(self) -> list[str]:
        """Returns the head and, for as long as the bot made the commit, its parent. They differ only in tolerances."""
        parents = {record.commit: record.parent for record in self.records if record.commit}
        commits = [self._pull.head.sha]
        while commits[-1] in parents:
            commits.append(parents.pop(commits[-1]))
        return commits

    def reply(self, record: ReplyRecord, text: str) -> None:
        """Posts a reply with `record` hidden in it. A long list of grants continues in further comments."""
        if folder := self._client.project.folder:
            record, text = msgspec.structs.replace(record, project=folder), f"{escape.code(folder)}: {text}"
        for start in range(0, len(record.grants) or 1, MAX_GRANTS_PER_REPLY):
            part = msgspec.structs.replace(record, grants=record.grants[start : start + MAX_GRANTS_PER_REPLY])
            body = text if start == 0 else "This comment holds more of the record of the approval above."
            hidden = msgspec.json.encode(part).decode()
            self._client.post_comment(self._pull.number, f"<!-- tolbot:reply {hidden} -->\n{body}")


def record_in(comment: Comment) -> ReplyRecord | None:
    found = _RECORD.match(comment.body)
    try:
        return msgspec.json.decode(found[1], type=ReplyRecord) if found else None
    except msgspec.DecodeError:
        return None
