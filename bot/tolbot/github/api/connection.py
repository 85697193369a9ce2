"""HTTP to GitHub through PyGithub, with retries that never repeat a write which may have happened."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import requests
from github import Auth, Github, GithubException

from tolbot.model.errors import InputError

TRIES = 4
PAGE = 100
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 600
TIMEOUT = 30
RATE_LIMITED = 429
T = TypeVar("T")


class ApiError(InputError):
    """A request to GitHub that failed. `status` is None if no answer came."""

    def __init__(self, request: str, status: int | None, detail: str) -> None:
        self.status, self.detail = status, detail
        remedies: dict[int | None, str] = {
            401: "Check GITHUB_TOKEN.",
            403: "Check the workflow's `permissions`.",
            404: "Check the name, and that the token can see it.",
            None: "Check GITHUB_API_URL and the network.",
        }
        super().__init__(f"{request}: {status or 'no answer'}: {detail}. {remedies.get(status, 'Try again later.')}")

    @property
    def refused(self) -> bool:
        """Returns whether GitHub understood and said no, so that nothing was written and a retry would not help."""
        return self.status is not None and self.status < 500 and self.status != RATE_LIMITED


class Connection:
    def __init__(self, api_url: str, auth: Auth.Auth) -> None:
        self.api_url, self._auth = api_url.rstrip("/"), auth
        self.requests_sent = 0
        # PyGithub's own retry repeats a POST after a 502, which posts a comment twice.
        self._requester = Github(
            base_url=self.api_url,
            auth=auth,
            retry=None,
            timeout=TIMEOUT,
            seconds_between_requests=None,
            seconds_between_writes=None,
        ).requester

    def send(self, verb: str, path: str, body: Any = None, *, once: bool = False, **query: Any) -> Any:
        """Sends a request with retries, and returns the decoded JSON.

        With `once`, a request that may have taken effect is not retried: the error is raised for the caller to look
        into.
        """
        self.requests_sent += 1
        return _with_retries(
            f"{verb} {path}",
            lambda: self._requester.requestJsonAndCheck(verb, path, parameters=query or None, input=body)[1],
            once,
        )

    def graphql(self, query: str, **variables: Any) -> Any:
        """Runs a GraphQL query, and returns its data. A node that is gone comes back as None."""
        answer = self.send("POST", self._requester.graphql_url, {"query": query, "variables": variables})
        for error in answer.get("errors", ()):
            if error.get("type") != "NOT_FOUND":
                raise ApiError("POST /graphql", 502, str(error.get("message"))[:200])
        return answer["data"]

    def pages(self, path: str, key: str | None = None, **query: Any) -> Iterator[Any]:
        """Yields the items of a list, fetching pages as needed. `key` names the list where GitHub wraps it."""
        page = 1
        while True:
            answer = self.send("GET", path, per_page=PAGE, page=page, **query)
            items = answer[key] if key else answer
            yield from items
            if len(items) != PAGE:
                return
            page += 1

    def download(self, path: str, limit: int) -> bytes:
        """Downloads a file, stopping at most one chunk beyond `limit` bytes.

        `requests` drops the token when it is redirected to the storage host.
        """
        headers = {"Authorization": f"{self._auth.token_type} {self._auth.token}"}

        def fetch() -> bytes:
            with requests.get(self.api_url + path, headers=headers, stream=True, timeout=TIMEOUT) as answer:
                if not answer.ok:
                    raise GithubException(answer.status_code, answer.reason, dict(answer.headers))
                return _read(answer, limit)

        self.requests_sent += 1
        return _with_retries(f"GET {path}", fetch, once=False)


def _with_retries(request: str, call: Callable[[], T], once: bool) -> T:
    """Returns `call()`, retrying after rate limits and, unless `once`, after server and network errors."""
    attempt = 0
    while True:
        attempt += 1
        pause = None
        try:
            return call()
        except GithubException as problem:
            detail = _detail(problem.data)
            pause = _rate_limit_pause(problem.status, problem.headers or {}, detail)
            error = ApiError(request, problem.status if pause is None else RATE_LIMITED, detail)
        except (requests.RequestException, ValueError) as problem:
            error = ApiError(request, None, type(problem).__name__)
        if error.refused or attempt == TRIES or (once and pause is None) or (pause or 0) > LONGEST_PAUSE:
            raise error
        time.sleep(FIRST_PAUSE * 2 ** (attempt - 1) if pause is None else pause)


def _detail(data: Any) -> str:
    """Returns GitHub's error message as one short line.

    PyGithub files an answer that isn't JSON, such as a proxy's error page, under `data`.
    """
    text = data.get("message") or data.get("data") if isinstance(data, dict) else data
    return " ".join(re.sub(r"<[^<>]*>", " ", str(text or "")[:5000]).split())[:200] or "no reason was given"


def _read(answer: requests.Response, limit: int) -> bytes:
    data = bytearray()
    for chunk in answer.iter_content(1 << 16):
        data += chunk
        if len(data) > limit:
            break
    return bytes(data)


def _rate_limit_pause(status: int, headers: Mapping[str, Any], message: str) -> float | None:
    """Returns the seconds to wait, by the rules in GitHub's REST guide, or None if this is no rate limit."""
    if status not in (403, 429):
        return None
    found = {name.lower(): str(value) for name, value in headers.items()}
    if found.get("retry-after", "").isdigit():
        return float(found["retry-after"])
    if found.get("x-ratelimit-remaining") == "0" and found.get("x-ratelimit-reset", "").isdigit():
        return max(float(found["x-ratelimit-reset"]) - time.time(), 0) + 1
    return 60 if status == 429 or "rate limit" in message.lower() else None
