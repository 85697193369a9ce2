"""Serves a hub on two loopback ports: the API, and the storage that artifact downloads are redirected to."""

import json
import re
import threading
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from support.fake_github import api, openapi
from support.fake_github.hub import FORK, UPSTREAM, Hub


@dataclass
class Fault:
    """Meets the next `times` requests that match. With `after`, the request takes effect before it fails."""

    request: str
    status: int | None = None
    headers: dict = field(default_factory=dict)
    message: str = "Server Error"
    after: bool = False
    times: int = 1
    # Runs first, as if someone else had acted at that moment.
    meanwhile: object = None


class FakeGitHub(Hub):
    def __init__(self, folder):
        super().__init__(folder)
        self.faults, self.requests, self.violations = [], [], []
        self.lock = threading.RLock()
        self.url = self.storage_url = None

    def fail(self, request, status=None, **fields):
        self.faults.append(Fault(request, status, **fields))

    def answer_api(self, verb, target, headers, data):
        url = urlsplit(target)
        line = f"{verb} {unquote(url.path)}"
        with self.lock:
            self.requests.append(line)
            fault = next((f for f in self.faults if f.times and re.search(f.request, line)), None)
            if fault:
                fault.times -= 1
        if fault and fault.meanwhile:
            fault.meanwhile()
        if not fault or not fault.status or fault.after:
            with self.lock:
                answer = self._handle(verb, unquote(url.path), dict(parse_qsl(url.query)), headers, data)
        if fault and fault.status:
            return fault.status, fault.headers, {"message": fault.message}
        return answer

    def answer_storage(self, verb, target, headers, data):
        assert "Authorization" not in headers, "The token was sent to the storage host"
        return 200, {}, api.find_artifact(self, target.lstrip("/"))["data"]

    def _handle(self, verb, path, query, headers, data):
        secret = headers.get("Authorization", "").partition(" ")[2]
        body = json.loads(data) if data else None
        if (verb, path) == ("POST", "/graphql"):
            assert "pull-requests" in self.tokens[secret].permissions
            return 200, {}, api.graphql(self, api.Request(self.tokens[secret], secret, UPSTREAM, query, body, ""))
        routes = [(route, match) for route in api.ROUTES if route[0] == verb and (match := route[2].fullmatch(path))]
        assert routes, f"The fake has no {verb} {path}"
        (_, template, _, needs, status, handler), match = routes[0]
        arguments = match.groupdict()
        repo = f"{arguments.pop('owner')}/{arguments.pop('repo')}" if "owner" in arguments else UPSTREAM
        request = api.Request(self.tokens.get(secret), secret, repo, query, body, self.storage_url)
        self.violations += openapi.check_request(verb, template, query, body)
        try:
            api.authorise(self, request, verb, needs)
            api.found(repo if repo in (UPSTREAM, FORK) else None)
            answer = handler(self, request, **arguments)
        except api.Refusal as refusal:
            return refusal.status, {}, {"message": refusal.message}
        redirect = status == 302
        self.violations += openapi.check_response(verb, template, status, None if redirect else answer)
        return (status, {"Location": answer}, None) if redirect else (status, {}, answer)


@contextmanager
def serving(folder):
    """A fake GitHub. Leaving fails if any of its traffic broke the OpenAPI description, or a fault was never met."""
    hub = FakeGitHub(folder)
    with _listening(hub, hub.answer_api) as hub.url, _listening(hub, hub.answer_storage) as hub.storage_url:
        yield hub
    assert not hub.violations, "\n".join(hub.violations)
    assert not [fault.request for fault in hub.faults if fault.times == 1]


@contextmanager
def _listening(hub, answer):
    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                status, headers, body = answer(self.command, self.path, self.headers, data)
            except Exception:
                hub.violations.append(traceback.format_exc())
                status, headers, body = 400, {}, {"message": "The fake failed"}
            payload = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(payload), **headers}.items():
                self.send_header(name, str(value))
            with suppress(ConnectionError):  # The bot hangs up on an oversized download.
                self.end_headers()
                self.wfile.write(payload)

        do_GET = do_POST = do_PATCH = do_DELETE = respond

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
