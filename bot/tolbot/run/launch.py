"""Starts the pytest process for a job."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from tolbot.model import files
from tolbot.protocol.job import Job
from tolbot.run.environment import environment
from tolbot.run.processes import GuardedProcess


def launch(job: Job, scratch: Path, log: Path, extra: Sequence[str] = ()) -> tuple[GuardedProcess, Path]:
    """Starts pytest. Returns the process and the folder for its journals."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    job = msgspec.structs.replace(job, folder=str(folder))
    files.write_atomically(folder / "job", msgspec.json.encode(job))
    own = ["-p", "tolbot", f"--tolbot-job={folder / 'job'}", "--continue-on-collection-errors"]
    # Replay processes take turns. The idle threads of one must not spin while the other works.
    waiting = {"OMP_WAIT_POLICY": "PASSIVE"} if job.replays else {}
    with log.open("ab") as output:
        process = GuardedProcess(
            [sys.executable, "-m", "pytest", *own, *job.args, *extra],
            env={**waiting, **os.environ, **environment(job.device, job.mode, job.seed, os.environ)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[] if job.channel is None else [job.channel],
        )
    return process, folder
