"""The hub's state as GitHub's JSON. Only some of the fields are given, so the bot must not need the others."""

from support.fake_github.hub import FORK, UPSTREAM


def user(login):
    return {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


def repo(name):
    return {"id": [UPSTREAM, FORK].index(name) + 1, "full_name": name}


def pull(hub, pull):
    return {
        "number": pull.number,
        "state": pull.state,
        "draft": pull.draft,
        "user": user(pull.author),
        "head": {"sha": hub.head(pull), "ref": pull.branch, "repo": repo(pull.repo)},
        "base": {"sha": hub.tip(pull.base), "ref": pull.base, "repo": repo(UPSTREAM) | {"default_branch": "main"}},
    }


def comment(comment):
    return {
        **{key: comment[key] for key in ("id", "body", "created_at", "updated_at")},
        "node_id": f"IC_{comment['id']}",
        "issue_url": f"http://127.0.0.1/repos/{UPSTREAM}/issues/{comment['issue']}",
        "user": user(comment["login"]),
        "html_url": f"http://127.0.0.1/{UPSTREAM}/pull/{comment['issue']}#issuecomment-{comment['id']}",
    }


def issue(issue):
    return {key: issue[key] for key in ("number", "title", "body", "state")} | {"user": user(issue["login"])}


def run(run):
    return {
        "id": run.id,
        "event": run.event,
        "path": run.path,
        "head_sha": run.head_sha,
        "head_branch": run.branch,
        "head_repository": repo(run.repo),
        "status": run.status,
        "conclusion": run.conclusion,
        "run_attempt": run.attempt,
        "run_started_at": run.started_at,
        "html_url": f"http://127.0.0.1/{UPSTREAM}/actions/runs/{run.id}",
        # GitHub leaves this empty for forks.
        "pull_requests": [],
    }


def artifact(artifact):
    size = artifact.get("size", len(artifact["data"]))
    fields = {key: artifact[key] for key in ("id", "name", "created_at")}
    return fields | {"size_in_bytes": size, "expired": artifact.get("expired", False)}


def run_event(finished):
    return {"action": "completed", "workflow_run": run(finished), "repository": repo(UPSTREAM)}


def comment_event(said, action="created"):
    issue = {"number": said["issue"], "state": "open", "pull_request": {"html_url": "http://127.0.0.1/"}}
    return {"action": action, "issue": issue, "comment": comment(said), "repository": repo(UPSTREAM)}
