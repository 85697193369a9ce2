"""Refuses to be one of several ranks that `torchrun` or the like has started.

Each rank would diagnose by itself, and its replays would wait for peers or join the group of another's replay.
"""

import shlex
from collections.abc import Mapping, Sequence
from itertools import takewhile

from tolbot.model.errors import InputError

# Each launcher's variables for a process's rank, and for the number of processes. Those of Slurm and PMI show nothing:
# a shell that `srun --pty` has opened has them too.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def refuse_launcher(environment: Mapping[str, str], args: Sequence[str], *, is_a_shard: bool) -> None:
    """Raises if this process is one of several, with the command to run instead. `args` are tolbot's own.

    `mpirun` may also start one process for each shard. Those are no ranks.
    """
    for launcher, rank, size in _LAUNCHERS[: 1 if is_a_shard else None]:
        count = environment.get(size, "")
        if rank in environment and count.isdecimal() and int(count) > 1:
            raise InputError(
                f"{size} is {count}, so {launcher} seems to have started this process. tolbot starts the ranks itself. "
                f"Run this once, without {launcher}: `{_with_ranks(args, int(count))}`. "
                f"If the tests need no other rank, unset {size}."
            )


def _with_ranks(args: Sequence[str], count: int) -> str:
    """Returns the command with `--ranks` added, unless it has that option."""
    has_ranks = any(arg.partition("=")[0] == "--ranks" for arg in takewhile("--".__ne__, args))
    return shlex.join(["tolbot", "run", *(() if has_ranks else ("--ranks", str(count))), *args[1:]])
