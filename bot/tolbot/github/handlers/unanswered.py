"""Finds commands whose job could not even reply, as when the token's requests had run out."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from itertools import islice

from tolbot.github.api.client import ACTIONS_BOT, Client
from tolbot.github.api.objects import Pull
from tolbot.github.pulls import replies
from tolbot.github.pulls.commands import parse_command
from tolbot.github.pulls.thread import ReplyRecord, Thread, record_in
from tolbot.model.settings import Settings

_MAX_AGE = timedelta(hours=6)
_MAX_READ, _MAX_ANSWERED = 500, 10


def answer_lost_commands(client: Client, pulls: Mapping[int, Pull], settings: Settings) -> None:
    """Asks for each recent unanswered command to be posted again, since the sweep may neither commit nor re-run."""
    since = datetime.now(UTC) - _MAX_AGE
    comments = list(islice(client.comments_since(since), _MAX_READ))
    records = (record_in(comment) for comment in comments if comment.author in (ACTIONS_BOT, settings.bot_login))
    answered = {record.to or record.failed for record in records if record}
    by_number = {str(number): pull for number, pull in pulls.items()}
    lost = {
        comment: pull
        for comment in comments
        if comment.from_person and comment.id not in answered and datetime.fromisoformat(comment.created_at) >= since
        if (pull := by_number.get(comment.issue_url.rpartition("/")[2])) and parse_command(comment.body)
    }
    if not lost or any(run.under_way for run in client.runs("command")):
        return
    edited = client.edited_ids(list(lost))
    for comment in [comment for comment in lost if comment.id not in edited][:_MAX_ANSWERED]:
        thread = Thread(client, lost[comment], settings.bot_login)
        if not thread.is_answered(comment):
            thread.reply(ReplyRecord(to=comment.id), replies.lost(comment.html_url))
