"""What `tolbot run` asks of one pytest process."""

from pathlib import Path

import msgspec
from msgspec import Struct

from tolbot.model.entries import Mode, Tolerance


class Job(Struct, kw_only=True):
    args: list[str]
    device: str
    mode: Mode
    seed: int
    shard: tuple[int, int] = (1, 1)
    # How many ranks run each test, which of them this process is, and its socket to rank 0 if it is another.
    ranks: int = 1
    rank: int = 0
    link: int | None = None
    # Hash every operand, to compare two runs.
    hash_all: bool = False
    # This is the second pass of `--twice`.
    is_second_pass: bool = False
    # Note which tests draw random numbers, for `--seeds`.
    tracks_draws: bool = False
    # For each test, the base's tolerances. Its checks are measured so that they can be judged against these too.
    base_tolerances: dict[str, list[Tolerance]] = {}
    # After a restart: the tests that are still to run, each with its position among its function's parameters.
    remaining: dict[str, int] | None = None
    # For a replay process: which inputs it draws at import, the tests to collect, and the socket for requests.
    input_index: int = 0
    only: list[str] = []
    channel: int | None = None
    # For a replay of the base's code: the folder to run in, and those to import from before any other.
    cwd: str | None = None
    import_paths: list[str] = []
    # The folder for the journals, set by `launch`.
    folder: str = ""

    @property
    def serves_replays(self) -> bool:
        return self.channel is not None


def read_job(path: Path) -> Job:
    return msgspec.json.decode(path.read_bytes(), type=Job)
