"""A command in a comment, with what is needed to answer it."""

from dataclasses import dataclass
from functools import cached_property

from tolbot.github.api.client import Client
from tolbot.github.api.objects import Comment
from tolbot.github.pulls.snapshot import Snapshot


class Refusal(Exception):
    """The command does nothing, and `reply` says why. `reconcile` is set if the accuracy comment may be out of date."""

    def __init__(self, reply: str, *, reconcile: bool = False) -> None:
        self.reply, self.reconcile = reply, reconcile


@dataclass
class CommandRequest:
    client: Client
    snapshot: Snapshot
    comment: Comment
    # A GitHub App's ID and private key.
    app: tuple[str, str] | None = None

    @property
    def has_app(self) -> bool:
        return self.app is not None

    @cached_property
    def actor(self) -> Client:
        """Returns the client for re-runs and commits: the GitHub App's, if there is one.

        An App's re-runs and commits start workflows as a person's do.
        """
        return self.client.as_app(*self.app) if self.app else self.client
