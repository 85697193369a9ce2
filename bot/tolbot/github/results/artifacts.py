"""Downloads the results that a workflow run uploaded. A pull request wrote them, so nothing about them is trusted."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from tolbot.github.api.client import Client
from tolbot.github.api.connection import ApiError
from tolbot.github.api.objects import Artifact, WorkflowJob, WorkflowRun
from tolbot.model.errors import InputError
from tolbot.model.results import Results
from tolbot.model.results_file import parse_results

MEMBER = "results.json"
MAX_ARTIFACTS = 2000
MAX_ZIP_BYTES = 64 << 20
MAX_MEMBER_BYTES = 256 << 20
MAX_RUN_BYTES = 1024 << 20
_NAME = re.compile(r"tolbot-([A-Za-z0-9][A-Za-z0-9_.-]{0,63})-([0-9]{1,4})-([0-9]{1,3})")
_JOB = re.compile(r"measure \((\S+), ([0-9]{1,4})/[0-9]+\)")
# A target and a shard number: what one job measures.
Slot = tuple[str, int]


class BadArtifactError(InputError):
    pass


class ExpiredError(BadArtifactError):
    pass


@dataclass
class RunArtifacts:
    """The usable results of a workflow run with their artifacts' names, and what was left out."""

    results: list[Results] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    # One message for each artifact that was left out.
    problems: list[str] = field(default_factory=list)
    # The targets that have an expired artifact.
    expired: set[str] = field(default_factory=set)


def slot_of(job: WorkflowJob) -> Slot | None:
    """Returns the target and shard that a job of the accuracy workflow measures, or None for any other job."""
    found = _JOB.fullmatch(job.name)
    return (found[1], int(found[2])) if found else None


def first_artifact_name(target: str) -> str:
    """Returns the name of the artifact that a target's first shard uploads at the first attempt."""
    return f"tolbot-{target}-1-1"


def collect(client: Client, artifacts: Mapping[Slot, Artifact]) -> RunArtifacts:
    """Downloads and parses the artifacts. A bad one is left out, and noted in `problems`."""
    collected, bytes_left = RunArtifacts(), MAX_RUN_BYTES
    for slot, artifact in sorted(artifacts.items()):
        try:
            data = _download(client, artifact, min(bytes_left, MAX_MEMBER_BYTES))
            bytes_left -= len(data)
            collected.results.append(_parse(data, slot))
            collected.names.append(artifact.name)
        except BadArtifactError as error:
            collected.problems.append(f"The artifact {artifact.name} was left out: {error}")
            if isinstance(error, ExpiredError):
                collected.expired.add(slot[0])
    return collected


def latest_artifacts(client: Client, run: WorkflowRun) -> dict[Slot, Artifact]:
    """Returns the artifact of the latest attempt of each slot's job. An older pass never hides a newer crash."""
    named = [(found, a) for a in client.artifacts(run.id, MAX_ARTIFACTS) if (found := _NAME.fullmatch(a.name))]
    named.sort(key=lambda pair: (int(pair[0][3]), pair[1].id))
    newest = {(found[1], int(found[2])): (int(found[3]), artifact) for found, artifact in named}
    # A partial re-run lists the jobs that it kept under the new attempt too. Their start times tell them apart.
    jobs = {slot_of(job): job for job in client.jobs(run.id)} if run.run_attempt > 1 else {}
    return {
        slot: artifact
        for slot, (attempt, artifact) in newest.items()
        if attempt >= run.run_attempt or _made_by(artifact, jobs.get(slot))
    }


def _made_by(artifact: Artifact, job: WorkflowJob | None) -> bool:
    """Returns whether the job has ended, and started before the artifact was uploaded."""
    if job is None or job.started_at is None or artifact.created_at is None:
        return False
    return job.status == "completed" and job.started_at <= artifact.created_at


def _download(client: Client, artifact: Artifact, limit: int) -> bytes:
    """Returns the results file inside the artifact's zip, which may expand to at most `limit` bytes."""
    too_large = BadArtifactError("it is too large. Split the suite into more shards.")
    expired = ExpiredError("it has expired.")
    if artifact.expired:
        raise expired
    if artifact.size_in_bytes > MAX_ZIP_BYTES:
        raise too_large
    try:
        packed = client.download(artifact.id, MAX_ZIP_BYTES)
    except ApiError as error:
        if error.status not in (404, 410):
            raise
        raise expired from None
    if len(packed) > MAX_ZIP_BYTES:
        raise too_large
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            member = archive.getinfo(MEMBER)
            if member.file_size > limit:
                raise too_large
            # Only for these two methods does zipfile stop expanding at the size that was asked for.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise NotImplementedError
            with archive.open(member) as file:
                return file.read(limit)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError):
        raise BadArtifactError(f"it is not a zip file that holds {MEMBER}.") from None


def _parse(data: bytes, slot: Slot) -> Results:
    try:
        results = parse_results(data, MEMBER)
    except InputError as error:
        raise BadArtifactError(str(error)) from None
    if (results.run.target, results.run.shard[0]) != slot:
        raise BadArtifactError("it holds the results of another target or shard.")
    return results
