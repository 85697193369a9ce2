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

_REPLAY_ENVIRONMENT = {
    # The idle threads of one process must not spin while another works.
    "OMP_WAIT_POLICY": "PASSIVE",
    # The highest that glibc would raise these thresholds by itself. With less, each temporary tensor is paged in anew.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    # Larger tensors are paged in 2 MiB at a time, where the kernel offers transparent huge pages.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def launch(job: Job, scratch: Path, log: Path, extra: Sequence[str] = ()) -> tuple[GuardedProcess, Path]:
    """Starts pytest. Returns the process and the folder for its journals."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    job = msgspec.structs.replace(job, folder=str(folder))
    files.write_atomically(folder / "job", msgspec.json.encode(job))
    tolbot_args = ["-p", "tolbot", f"--tolbot-job={folder / 'job'}", "--continue-on-collection-errors"]
    defaults = _REPLAY_ENVIRONMENT if job.serves_replays else {}
    variables = {**defaults, **os.environ, **environment(job.device, job.mode, job.seed, os.environ)}
    if job.import_paths:
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*job.import_paths, variables.get("PYTHONPATH")]))
    with log.open("ab") as output:
        process = GuardedProcess(
            [sys.executable, "-m", "pytest", *tolbot_args, *job.args, *extra],
            env=variables,
            cwd=job.cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[] if job.channel is None else [job.channel],
        )
    return process, folder
