"""A repository with tolbot installed on the fake GitHub, and the workflows' part played by the real commands.

Each command gets a token with just the permissions that its shipped workflow asks for.
"""

import json
import os
import re
from functools import cache

import msgspec
import yaml
from typer.testing import CliRunner

from support import builders
from support.fake_github import shapes
from support.fake_github.hub import ACTIONS_BOT, UPSTREAM, zipped
from support.project import Project
from tolbot.cli.app import app
from tolbot.github.init.source import Source
from tolbot.github.init.workflows import Choices, render
from tolbot.model.results_file import dump_results
from tolbot.model.tolerances_file import dump_tolerances

SOURCE = Source("acme/tolbot", "1" * 40)
SETTINGS = '[tool.tolbot.targets.a100-tf32]\ndevice = "cuda"\nmode = "tf32"\n'
ASCEND = '[tool.tolbot.targets.ascend-910b]\ndevice = "npu"\n'


@cache
def workflows():
    return render(Choices(SOURCE, "main", "true"))


@cache
def permissions(workflow, job):
    return yaml.safe_load(workflows()[f".github/workflows/{workflow}.yml"])["jobs"][job]["permissions"]


def tolerances_file(*entries):
    return {"tolerances.json": dump_tolerances(builders.tolerances(*entries))}


def on_a100(*checks, **fields):
    """Results with one test. With no checks, one that passes."""
    return builders.results(builders.case(*checks or [builders.check()]), **fields)


def on_ascend(error=0.001, **fields):
    machine = builders.machine(device="npu", chip="ascend910b1", name="Ascend910B1", driver=None, cann="9.1.0")
    check = builders.check(error, device="npu", mode="strict", **fields)
    return builders.results(builders.case(check), target="ascend-910b", mode="strict", machine=machine)


class Conversation:
    def __init__(self, hub, folder):
        self.hub, self.folder = hub, folder
        self.env, self.rights = {}, permissions

    def install(self, *base, settings=SETTINGS, files=None):
        """The first commit of main, and its results if any are given."""
        run = self.hub.push({**workflows(), "pyproject.toml": settings, **tolerances_file(), **(files or {})})
        if base:
            self.finish(run, *base)
        return run

    def open(self, *results, files=None, author="colleague", **fields):
        """A pull request. If results are given, they are measured and reported."""
        pull = self.hub.open_pull(files or {"model.py": f"VERSION = {self.hub.next_id()}\n"}, author, **fields)
        if results:
            self.measure(pull, *results)
        return pull

    def push(self, pull, *results, files=None):
        self.hub.push(files or {"model.py": f"VERSION = {self.hub.next_id()}\n"}, pull.branch, pull.repo)
        if results:
            self.measure(pull, *results)

    def measure(self, pull, *results):
        return self.report(self.finish(self.hub.run_of(pull), *results))

    def really_measure(self, run, *targets, pull=None):
        """What the measure jobs do, with real torch. Main's failures are not diagnosed, to save time."""
        folder = self.hub.store.checkout(run.sha, self.folder / f"run-{run.id}")
        self.env["GITHUB_SHA"], measured = run.sha, []
        if pull:
            event, rights = {"pull_request": shapes.pull(self.hub, pull)}, permissions("accuracy", "plan")
            self.succeed(["base", "--out", folder / "base"], event, rights)
        for target in targets:
            options = [f"--base={path}" for path in (folder / "base" / target).iterdir()] if pull else ["--no-diagnose"]
            measured.append(Project(folder).run("--target", target, *options)[1])
            self.upload(run, target, zipped((folder / "results.json").read_bytes()))
        self.report(self.finish(run), "--html", self.folder / "pages")
        return measured

    def finish(self, run, *results):
        for one in results:
            one = msgspec.structs.replace(one, run=msgspec.structs.replace(one.run, commit=run.sha))
            self.upload(run, one.run.target, zipped(dump_results(one)), one.run.shard)
        self.hub.finish(run)
        return run

    def leave_open(self, run, waiting, *results):
        """The results have arrived, and no runner has taken the job of the target `waiting`."""
        self.finish(run, *results)
        self.hub.set_job(run, f"measure ({waiting}, 1/1)", "queued")
        run.status, run.conclusion = "queued", None
        return run

    def upload(self, run, target, data, shard=(1, 1)):
        self.hub.set_job(run, f"measure ({target}, {shard[0]}/{shard[1]})", "completed", "success")
        self.hub.upload(run, f"tolbot-{target}-{shard[0]}-{run.attempt}", data)
        return run.artifacts[-1]

    def report(self, run, *args):
        return self.reporter(shapes.run_event(run), *args)

    def sweep(self):
        return self.succeed(["report"], {"schedule": "37 * * * *"}, self.rights("accuracy-sweep", "report"))

    def reporter(self, event, *args):
        return self.succeed(["report", *args], event, self.rights("accuracy-report", "report"))

    def say(self, pull, login, body):
        """Posts a comment. Returns the bot's reply, without its hidden line."""
        return self.answer(self.hub.say(pull, login, body))

    def answer(self, comment, action="created"):
        self.succeed(["command"], shapes.comment_event(comment, action), self.rights("accuracy-command", "command"))
        replies = self.replies_to(comment)
        return replies[0]["body"].partition("\n")[2] if replies else None

    def approve(self, pull, *words, login="maintainer"):
        return self.say(pull, login, " ".join(["/approve-tolerances", self.digest(pull), *words]))

    def waive_all(self, pull, login="maintainer"):
        return self.approve(pull, *self.ids(pull), "reason: known and tracked", login=login)

    def succeed(self, args, event, rights):
        done = self.tolbot(args, event, rights)
        assert done.exit_code == 0, (done.exception, done.output, self.hub.violations)
        return done

    def tolbot(self, args, event, rights):
        """`tolbot github ...` in this process. An expected error is left in `exception`."""
        done = CliRunner().invoke(app, ["github", *map(str, args)], env=self.environment(event, rights))
        if not isinstance(done.exception, SystemExit | None) and not hasattr(done.exception, "exit_code"):
            raise done.exception
        return done

    def environment(self, event, rights):
        path = self.folder / f"event-{self.hub.next_id()}.json"
        path.write_text(json.dumps(event))
        self.summary = path.with_suffix(".md")
        return {
            **{name: None for name in os.environ if name.startswith(("GITHUB_", "TOLBOT_"))},
            "NO_PROXY": "127.0.0.1",
            "GITHUB_API_URL": self.hub.url,
            "GITHUB_SERVER_URL": "http://127.0.0.1",
            "GITHUB_REPOSITORY": UPSTREAM,
            "GITHUB_TOKEN": self.hub.token(rights),
            "GITHUB_RUN_ID": str(self.hub.next_id()),
            "GITHUB_EVENT_PATH": str(path),
            "GITHUB_STEP_SUMMARY": str(self.summary),
            **self.env,
        }

    def replies_to(self, comment):
        start = re.compile(rf'<!-- tolbot:reply {{"to":{comment["id"]}\b')
        return [c for c in list(self.hub.comments.values()) if c["login"] == ACTIONS_BOT and start.match(c["body"])]

    def reports(self, pull):
        own = (c for c in self.hub.comments.values() if (c["issue"], c["login"]) == (pull.number, ACTIONS_BOT))
        return [comment for comment in own if comment["body"].startswith("<!-- tolbot:report -->")]

    def comment(self, pull):
        (report,) = self.reports(pull)
        return report["body"]

    def digest(self, pull):
        return re.search(r"`/approve-tolerances ([0-9a-f]{12})", self.comment(pull))[1]

    def ids(self, pull):
        """Those in the comment's tables, worst first."""
        rows = (line for line in self.comment(pull).splitlines() if line.startswith("|"))
        return [found for row in rows for found in re.findall(r"`([0-9a-f]{10})`", row)]

    def status(self, pull):
        return self.status_of(self.hub.head(pull))

    def description(self, pull):
        return next(status["description"] for sha, status in reversed(self.hub.statuses) if sha == self.hub.head(pull))

    def status_of(self, commit):
        return next((status["state"] for sha, status in reversed(self.hub.statuses) if sha == commit), None)

    def entries(self, pull):
        return json.loads(self.hub.store.read(self.hub.head(pull), "tolerances.json"))["entries"]
