"""Links from a report to the lines that it names."""

import os
import posixpath
from collections.abc import Collection
from functools import cache
from urllib.parse import quote

from tolbot.github.api.client import Client
from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import is_sha
from tolbot.model.findings import Finding, Report
from tolbot.report.markdown import Link


def source_links(client: Client, report: Report, head: str) -> Link:
    """Returns a function that gives the address of a line, or None if the repository doesn't have its file.

    Line numbers are those of the commit that was measured, which for a pull request is a merge of `head` with its base.
    """
    server = os.environ.get("GITHUB_SERVER_URL") or "https://github.com"
    runs = {run.target: run for run in report.runs}

    @cache
    def known(commit: str | None) -> str:
        return commit if commit and commit != head and is_sha(commit) and client.commit(commit) else head

    @cache
    def files(commit: str) -> Collection[str]:
        try:
            return client.tree(commit)
        except ApiError:  # The report matters more than its links.
            return ()

    def link(finding: Finding, file: str, line: int) -> str | None:
        run = runs.get(finding.target or "")
        commit = known(run and run.commit)
        path = posixpath.normpath(posixpath.join(client.project.folder, run.root if run else "", file))
        address = f"{server}/{client.name}/blob/{commit}/{quote(path, errors='replace')}#L{line}"
        return address if path in files(commit) else None

    return link
