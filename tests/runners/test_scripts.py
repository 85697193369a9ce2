"""The runners' shell scripts, with a server on loopback for GitHub and a script for docker."""

import json
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.project import REPOSITORY

TOKEN, JIT_CONFIG = "the-hosts-token", "b25lIGpvYg=="
RUNNERS = "/repos/octo/kernels/actions/runners"

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("bash", "curl", "jq", "timeout"))), reason="needs bash, curl, jq and timeout"
)


class Registrations(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(body, 201, {"runner": {"id": 23}, "encoded_jit_config": JIT_CONFIG})

    def do_DELETE(self):
        self.answer(None, 404, {"message": "Not Found"})

    def answer(self, body, status, reply):
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            status, reply = 401, {"message": "Bad credentials"}
        self.server.requests.append((self.command, self.path, body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def github():
    with HTTPServer(("127.0.0.1", 0), Registrations) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    """Runs a script. `docker` and `python` print their arguments and environment, and exit with $STATUS."""
    for program in "docker", "python":
        (tmp_path / program).write_text('#!/bin/sh\necho "$@"\nenv\nexit "${STATUS:-0}"\n')
        (tmp_path / program).chmod(0o755)

    def run(script, *args, **variables):
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **variables}
        command = ["bash", REPOSITORY / "runners" / script, *args]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    return run


@pytest.fixture
def one_job(run, github, tmp_path):
    def one_job(token=TOKEN, **variables):
        (tmp_path / "token").write_bytes(f"{token}\r\n".encode())
        settings = {
            "RUNNER_API": f"http://127.0.0.1:{github.server_port}/repos/octo/kernels",
            "RUNNER_IMAGE": "tolbot-runner:a100",
            "RUNNER_LABELS": "self-hosted,a100",
            "CREDENTIALS_DIRECTORY": str(tmp_path),
        }
        return run("host/one-job.sh", "tolbot-a100-0", "--gpus", "device=0", **settings | variables)

    return one_job


def test_the_container_gets_a_one_job_registration_and_not_the_token(one_job, github):
    done = one_job()

    assert done.returncode == 0, done.stderr
    method, path, body = github.requests[0]
    assert (method, path) == ("POST", f"{RUNNERS}/generate-jitconfig")
    assert (body["labels"], body["runner_group_id"]) == (["self-hosted", "a100"], 1)
    command, *variables = done.stdout.splitlines()
    assert command.startswith("run --rm ") and command.endswith(" --gpus device=0 tolbot-runner:a100")
    assert JIT_CONFIG not in command and f"ACTIONS_RUNNER_INPUT_JITCONFIG={JIT_CONFIG}" in variables
    assert TOKEN not in done.stdout


def test_the_images_chip_stands_unless_the_host_names_one(one_job):
    """Docker reads `--env NAME`, for a variable that is not set, as an order to drop the image's value."""
    assert "--env RUNNER_CHIP" not in one_job().stdout
    assert "--env RUNNER_CHIP" in one_job(RUNNER_CHIP="h100").stdout


def test_a_container_that_fails_leaves_no_registration(one_job, github):
    assert one_job(STATUS="3").returncode == 3
    assert github.requests[-1] == ("DELETE", f"{RUNNERS}/23", None)


def test_a_refused_token_starts_no_container(one_job):
    done = one_job(token="expired")

    assert (done.returncode, done.stdout) == (1, "")
    assert "Bad credentials" in done.stderr


def test_a_missing_setting_is_named(one_job, github):
    done = one_job(RUNNER_IMAGE="")

    assert (done.returncode, github.requests) == (1, [])
    assert "RUNNER_IMAGE: set it in runner.env" in done.stderr


@pytest.mark.parametrize("status", [0, 1, 3])
def test_the_runner_starts_only_if_the_doctor_passes(run, tmp_path, status):
    (tmp_path / "set_env.sh").write_text("export ASCEND_HOME_PATH=/cann$UNSET\n")
    settings = {"RUNNER_DEVICE": "npu", "RUNNER_CHIP": "ascend910b*", "RUNNER_SETUP": str(tmp_path / "set_env.sh")}

    done = run("image/start.sh", "echo", "listening", STATUS=str(status), **settings)

    assert done.stdout.startswith("-m tolbot doctor --device npu --chip ascend910b* --mode strict\n")
    assert "ASCEND_HOME_PATH=/cann\n" in done.stdout
    assert (done.returncode, "listening" in done.stdout) == (status, status == 0)


@pytest.mark.parametrize(
    ("event", "status"),
    [("pull_request", 0), ("merge_group", 0), ("push", 0), ("pull_request_target", 1), ("issue_comment", 1), ("", 1)],
)
def test_privileged_events_are_refused(run, event, status):
    assert run("image/job-started.sh", GITHUB_EVENT_NAME=event, RUNNER_DEVICE="cuda").returncode == status


def test_a_device_that_was_lost_while_waiting_fails_the_job_as_it_starts(run):
    done = run("image/job-started.sh", GITHUB_EVENT_NAME="push", RUNNER_DEVICE="cuda", STATUS="3")

    assert done.stdout.startswith("-m tolbot doctor --device cuda")
    assert (done.returncode, "no longer fit" in done.stderr) == (1, True)


def test_the_image_runs_the_self_test_when_asked(run):
    done = run("image/start.sh", "--self-test", "--format", "json", RUNNER_DEVICE="cuda", STATUS="1")

    assert done.stdout.startswith("-m tolbot doctor --device cuda --chip * --mode strict --self-test --format json\n")
    assert done.returncode == 1


def test_ascend_gets_all_three_of_canns_scripts(run, tmp_path):
    for index, folder in enumerate(("ascend-toolkit", "cann-9.0.0/share/info/ascendnpu-ir/bin", "nnal/atb")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "set_env.sh").write_text(f"export SOURCED=${{SOURCED}}{index}\n")
    settings = {"RUNNER_DEVICE": "npu", "RUNNER_SETUP": str(REPOSITORY / "runners/ascend/set-env.sh")}

    assert "SOURCED=012\n" in run("image/start.sh", "true", ASCEND_ROOT=str(tmp_path), **settings).stdout
    assert run("image/start.sh", "true", ASCEND_ROOT=str(tmp_path / "absent"), **settings).returncode == 1


@pytest.mark.parametrize("image", ["a100", "ascend"])
def test_each_images_torch_is_one_that_the_tests_run_on(image):
    (version,) = re.findall(r"ARG TORCH_VERSION=(.*)", (REPOSITORY / "runners" / image / "Dockerfile").read_text())
    (pairs,) = re.findall(r"^VERSIONS \?= (.*)", (REPOSITORY / ".ci/extras.mk").read_text(), re.MULTILINE)
    pinned = re.findall(r"^torch==(.*)", (REPOSITORY / "requirements-dev.txt").read_text(), re.MULTILINE)

    assert version in [*pinned, *(pair.partition("_")[0] for pair in pairs.split())]
