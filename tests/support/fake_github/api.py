"""The REST endpoints. Each is registered under its path in the OpenAPI description, with the right it needs."""

import base64
import re
from dataclasses import dataclass

import jwt

from support.fake_github import shapes
from support.fake_github.hub import ACTIONS_BOT, UPSTREAM, Token

ROUTES = []
REPO = "/repos/{owner}/{repo}"


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


@dataclass
class Request:
    token: Token | None
    secret: str
    repo: str
    query: dict
    body: dict | None
    storage_url: str

    def page(self, items):
        size = min(int(self.query.get("per_page", 30)), 100)
        start = (int(self.query.get("page", 1)) - 1) * size
        return list(items)[start : start + size]


def route(verb, template, needs=None, status=200):
    pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", re.sub(r"\{(path|ref|branch|basehead)\}", r"(?P<\1>.+)", template))

    def register(handler):
        ROUTES.append((verb, template, re.compile(pattern), needs, status, handler))
        return handler

    return register


def found(value):
    if value is None:
        raise Refusal(404, "Not Found")
    return value


@route("GET", "/user")
def get_user(hub, request):
    if request.token.login.endswith("[bot]"):
        raise Refusal(403, "Resource not accessible by integration")
    return {"login": request.token.login}


@route("GET", REPO)
def get_repo(hub, request):
    return shapes.repo(request.repo) | {"default_branch": "main"}


@route("GET", REPO + "/installation", "app")
def get_installation(hub, request):
    check_app(hub, request)
    return {"id": 7}


@route("POST", "/app/installations/{installation_id}/access_tokens", "app", 201)
def create_token(hub, request, installation_id):
    check_app(hub, request)
    return {"token": hub.token(request.body["permissions"], "tolbot-app[bot]")}


def check_app(hub, request):
    try:
        jwt.decode(request.secret, hub.app_public_key, algorithms=["RS256"])
    except jwt.PyJWTError:
        raise Refusal(401, "A JSON web token could not be decoded") from None


@route("GET", REPO + "/collaborators/{username}/permission")
def get_permission(hub, request, username):
    return {"permission": hub.permissions.get(username, "read")}


@route("GET", REPO + "/pulls", "pull-requests")
def list_pulls(hub, request):
    wanted = request.query.get("head")
    pulls = (pull for pull in hub.pulls.values() if pull.state == request.query["state"])
    pulls = (pull for pull in pulls if wanted in (None, f"{pull.repo.split('/')[0]}:{pull.branch}"))
    return [shapes.pull(hub, pull) for pull in request.page(pulls)]


@route("GET", REPO + "/pulls/{pull_number}", "pull-requests")
def get_pull(hub, request, pull_number):
    pull = found(hub.pulls.get(int(pull_number)))
    mergeable = hub.store.merges(hub.tip(pull.base), hub.head(pull))
    return shapes.pull(hub, pull) | {"maintainer_can_modify": pull.maintainer_can_modify, "mergeable": mergeable}


@route("GET", REPO + "/issues", "issues")
def list_issues(hub, request):
    issues = (issue for issue in reversed(hub.issues.values()) if issue["login"] == request.query["creator"])
    return [shapes.issue(issue) for issue in request.page(issues) if request.query["state"] in ("all", issue["state"])]


@route("POST", REPO + "/issues", "issues", 201)
def create_issue(hub, request):
    number = hub.next_id()
    comment_body(request)
    hub.issues[number] = {"number": number, "login": request.token.login, "state": "open", **request.body}
    return shapes.issue(hub.issues[number])


@route("PATCH", REPO + "/issues/{issue_number}", "issues")
def update_issue(hub, request, issue_number):
    issue = found(hub.issues.get(int(issue_number)))
    issue.update(request.body)
    return shapes.issue(issue)


@route("GET", REPO + "/issues/comments", "pull-requests")
def list_all_comments(hub, request):
    comments = [comment for comment in hub.comments.values() if comment["updated_at"] >= request.query["since"]]
    return [shapes.comment(c) for c in request.page(comments[:: -1 if request.query["direction"] == "desc" else 1])]


def graphql(hub, request):
    """The one query that the bot makes."""
    assert request.body["query"] == "query($ids: [ID!]!) { nodes(ids: $ids) { ... on IssueComment { lastEditedAt } } }"
    assert len(request.body["variables"]["ids"]) <= 100
    comments = [hub.comments.get(int(node.removeprefix("IC_"))) for node in request.body["variables"]["ids"]]
    answer = {"data": {"nodes": [comment and {"lastEditedAt": comment.get("edited_at")} for comment in comments]}}
    return answer if all(comments) else answer | {"errors": [{"type": "NOT_FOUND", "message": "Could not resolve"}]}


@route("GET", REPO + "/issues/{issue_number}/comments", "pull-requests")
def list_comments(hub, request, issue_number):
    return [
        shapes.comment(c) for c in request.page(c for c in hub.comments.values() if c["issue"] == int(issue_number))
    ]


@route("POST", REPO + "/issues/{issue_number}/comments", "pull-requests", 201)
def create_comment(hub, request, issue_number):
    return shapes.comment(hub.say(found(hub.pulls.get(int(issue_number))), request.token.login, comment_body(request)))


@route("PATCH", REPO + "/issues/comments/{comment_id}", "pull-requests")
def update_comment(hub, request, comment_id):
    comment = found(hub.comments.get(int(comment_id)))
    hub.edit(comment, comment_body(request))
    return shapes.comment(comment)


def comment_body(request):
    if len(request.body["body"]) > 65_536:
        raise Refusal(422, "Body is too long (maximum is 65536 characters)")
    return request.body["body"]


@route("DELETE", REPO + "/issues/comments/{comment_id}", "pull-requests", 204)
def delete_comment(hub, request, comment_id):
    found(hub.comments.pop(int(comment_id), None))


@route("POST", REPO + "/issues/comments/{comment_id}/reactions", "pull-requests", 201)
def create_reaction(hub, request, comment_id):
    hub.reactions.append((int(comment_id), request.body["content"]))
    return {"id": hub.next_id(), "content": request.body["content"]}


@route("GET", REPO + "/commits/{ref}/statuses", "statuses")
def list_statuses(hub, request, ref):
    return request.page(status for sha, status in reversed(hub.statuses) if sha == ref)


@route("POST", REPO + "/statuses/{sha}", "statuses", 201)
def create_status(hub, request, sha):
    if len(request.body.get("description") or "") > 140 or not hub.store.describe(sha):
        raise Refusal(422, "Validation Failed")
    hub.statuses.append((sha, request.body))
    return request.body


@route("GET", REPO + "/actions/workflows/{workflow_id}/runs", "actions")
def list_runs(hub, request, workflow_id):
    runs = [run for run in reversed(hub.runs.values()) if run.path.endswith(f"/{workflow_id}")]
    for key in request.query.keys() & {"event", "head_sha", "branch", "status"}:
        runs = [run for run in runs if getattr(run, key) == request.query[key]]
    return {"total_count": len(runs), "workflow_runs": [shapes.run(run) for run in request.page(runs)]}


@route("POST", REPO + "/actions/workflows/{workflow_id}/dispatches", "actions", 204)
def create_dispatch(hub, request, workflow_id):
    path = f".github/workflows/{workflow_id}"
    if b"workflow_dispatch:" not in found(hub.store.read(hub.tip(request.body["ref"]), path)):
        raise Refusal(422, "Workflow does not have 'workflow_dispatch' trigger")
    if path == hub.workflow:
        hub.dispatched(request.body["ref"])
    else:
        hub.dispatches.append(request.body["inputs"])


@route("GET", REPO + "/actions/runs/{run_id}", "actions")
def get_run(hub, request, run_id):
    return shapes.run(found(hub.runs.get(int(run_id))))


@route("GET", REPO + "/actions/runs/{run_id}/attempts/{attempt_number}", "actions")
def get_attempt(hub, request, run_id, attempt_number):
    run, number = found(hub.runs.get(int(run_id))), int(attempt_number)
    return shapes.run(run) | {"run_attempt": number, "status": "completed", "conclusion": run.conclusions[number - 1]}


@route("POST", REPO + "/actions/runs/{run_id}/cancel", "actions", 202)
def cancel_run(hub, request, run_id):
    run = found(hub.runs.get(int(run_id)))
    for name in [name for name, job in run.jobs.items() if job["status"] != "completed"]:
        hub.set_job(run, name, "completed", "cancelled")
    hub.finish(run, "cancelled")
    return {}


@route("GET", REPO + "/actions/runs/{run_id}/jobs", "actions")
def list_jobs(hub, request, run_id):
    run = found(hub.runs.get(int(run_id)))
    jobs = [job | {"run_attempt": run.attempt} for job in run.jobs.values()]
    return {"total_count": len(jobs), "jobs": request.page(jobs)}


@route("POST", REPO + "/actions/runs/{run_id}/rerun", "actions", 201)
def rerun_run(hub, request, run_id):
    run = found(hub.runs.get(int(run_id)))
    return rerun(hub, request, run, list(run.jobs))


@route("POST", REPO + "/actions/jobs/{job_id}/rerun", "actions", 201)
def rerun_job(hub, request, job_id):
    jobs = ((run, job) for run in hub.runs.values() for job in run.jobs.values() if job["id"] == int(job_id))
    run, job = found(next(jobs, None))
    return rerun(hub, request, run, [job["name"]])


def rerun(hub, request, run, jobs):
    """Also starts a run that waits for approval, as GitHub is reported to."""
    if run.status != "completed":
        raise Refusal(403, "This workflow is already running")
    hub.rerun(run, jobs, request.token.login)
    return {}


@route("GET", REPO + "/actions/runs/{run_id}/artifacts", "actions")
def list_artifacts(hub, request, run_id):
    artifacts = found(hub.runs.get(int(run_id))).artifacts
    return {"total_count": len(artifacts), "artifacts": [shapes.artifact(a) for a in request.page(artifacts)]}


@route("GET", REPO + "/actions/artifacts", "actions")
def list_all_artifacts(hub, request):
    pairs = ((run, artifact) for run in reversed(hub.runs.values()) for artifact in run.artifacts)
    named = [
        shapes.artifact(a) | {"workflow_run": {"id": r.id}} for r, a in pairs if a["name"] == request.query["name"]
    ]
    return {"total_count": len(named), "artifacts": request.page(named)}


@route("GET", REPO + "/actions/artifacts/{artifact_id}/{archive_format}", "actions", 302)
def download_artifact(hub, request, artifact_id, archive_format):
    if find_artifact(hub, artifact_id).get("expired"):
        raise Refusal(410, "Artifact has expired")
    return f"{request.storage_url}/{artifact_id}"


def find_artifact(hub, artifact_id):
    return found(next((a for run in hub.runs.values() for a in run.artifacts if a["id"] == int(artifact_id)), None))


@route("GET", REPO + "/contents/{path}", "contents")
def get_content(hub, request, path):
    sha = hub.tip(request.query["ref"]) or request.query["ref"]
    data = found(hub.store.read(sha, path))
    file = {"type": "file", "size": len(data)}
    if len(data) > 1 << 20:
        return file | {"encoding": "none", "content": "", "sha": hub.store.blob_id(sha, path)}
    return file | {"encoding": "base64", "content": base64.encodebytes(data).decode()}


@route("GET", REPO + "/git/blobs/{file_sha}", "contents")
def get_blob(hub, request, file_sha):
    return {"encoding": "base64", "content": base64.encodebytes(hub.store.blob(file_sha)).decode()}


@route("GET", REPO + "/git/commits/{commit_sha}", "contents")
def get_commit(hub, request, commit_sha):
    tree, parents, _ = found(hub.store.describe(commit_sha))
    return {"sha": commit_sha, "tree": {"sha": tree}, "parents": [{"sha": parent} for parent in parents]}


@route("GET", REPO + "/commits", "contents")
def list_commits(hub, request):
    history = hub.store.history(hub.tip(request.query["sha"]) or request.query["sha"], request.query["per_page"])
    return [{"sha": sha, "parents": [{"sha": parent} for parent in parents]} for sha, *parents in history]


@route("GET", REPO + "/compare/{basehead}", "contents")
def compare(hub, request, basehead):
    base, head = (hub.tip(end) or end for end in basehead.split("..."))
    fork_point = found(hub.store.merge_base(base, head))
    files = [
        {"filename": name} | ({"previous_filename": before[0]} if before else {})
        for _, *before, name in hub.store.changes(fork_point, head)[:300]
    ]
    return {"merge_base_commit": {"sha": fork_point}, "files": files}


@route("GET", REPO + "/branches/{branch}", "contents")
def get_branch(hub, request, branch):
    found(hub.tip(branch, request.repo))
    return {"name": branch, "protected": request.repo == UPSTREAM and branch in hub.protected}


@route("POST", REPO + "/git/trees", "contents", 201)
def create_tree(hub, request):
    files = {file["path"]: file["content"] for file in request.body["tree"]}
    modes = {file["path"]: file["mode"] for file in request.body["tree"]}
    return {"sha": hub.store.tree(request.body.get("base_tree"), files, modes)}


@route("GET", REPO + "/git/trees/{tree_sha}", "contents")
def get_tree(hub, request, tree_sha):
    assert request.query["recursive"]
    listed = hub.store.listing(tree_sha)
    return {
        "tree": [{"mode": mode, "sha": sha, "size": int(size), "path": path} for mode, _, sha, size, path in listed]
    }


@route("POST", REPO + "/git/commits", "contents", 201)
def create_commit(hub, request):
    return {"sha": hub.store.commit(*(request.body[key] for key in ("tree", "parents", "message")))}


@route("PATCH", REPO + "/git/refs/{ref}", "contents")
def update_ref(hub, request, ref):
    branch, sha = ref.removeprefix("heads/"), request.body["sha"]
    old = found(hub.tip(branch, request.repo))
    if not request.body.get("force") and hub.store.merge_base(old, sha) != old:
        raise Refusal(422, "Update is not a fast forward")
    if sha != old:
        hub.move(request.repo, branch, sha, by=request.token.login)
    return {"ref": f"refs/{ref}", "object": {"sha": sha, "type": "commit"}}


def authorise(hub, request, verb, needs):
    if needs == "app":
        return
    if request.token is None:
        raise Refusal(401, "Bad credentials")
    allowed = ("write",) if verb != "GET" else ("read", "write")
    to_fork = verb != "GET" and request.repo != UPSTREAM and request.token.login == ACTIONS_BOT
    if (needs and request.token.permissions.get(needs) not in allowed) or (to_fork and not hub.forks_accept_tokens):
        raise Refusal(403, "Resource not accessible by integration")
