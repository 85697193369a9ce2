"""Links from a report to the lines that it names."""

import os
import posixpath
from functools import cache
from urllib.parse import quote

from tolbot.github.api.client import Client
from tolbot.github.api.objects import is_sha
from tolbot.model.findings import Finding, Report
from tolbot.model.suspects import Suspect
from tolbot.report.markdown import Link


def source_links(client: Client, report: Report, head: str) -> Link:
    """Returns a function that gives the address of a suspect's line, or None for a path outside the repository.

    Line numbers are those of the commit that was measured, which for a pull request is a merge of `head` with its base.
    """
    server = os.environ.get("GITHUB_SERVER_URL") or "https://github.com"
    runs = {run.target: run for run in report.runs}

    @cache
    def known(commit: str | None) -> str:
        return commit if commit and commit != head and is_sha(commit) and client.commit(commit) else head

    def link(finding: Finding, suspect: Suspect) -> str | None:
        run = runs.get(finding.target or "")
        path = posixpath.normpath(posixpath.join(client.project.folder, run.root if run else "", suspect.file))
        if path.startswith(("/", "../")):
            return None
        return (
            f"{server}/{client.name}/blob/{known(run and run.commit)}/{quote(path, errors='replace')}#L{suspect.line}"
        )

    return link
