"""Gives a replay the configuration that Triton's autotuner chose in the run.

Triton's own cache of timings would change outcomes: it raises on keys and configurations that JSON can't hold.
"""

import hashlib
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tolbot.protocol.job import Job
from tolbot.tensors.internals.import_hooks import when_imported
from tolbot.tensors.internals.monkeypatch import Function, replace

# The scope of a choice that stands in for a missing one, as when another test made a lazy cache in the run.
_ANY_SCOPE = ""


class AutotunerChoices:
    """Notes each choice in a file that all processes of a run share. Only those that repeat a test follow it."""

    def __init__(self, job: Job) -> None:
        # The running test, fixture or child process. With xdist or ranks, each process chooses for itself.
        self.scope = _ANY_SCOPE
        self._file = Path(job.folder).parent / "autotuner-choices"
        self._follows = job.serves_replays or job.is_second_pass
        self._choices: dict[str, str] = {}
        self._bytes_read = 0
        stack = ExitStack()
        when_imported(
            stack, "triton.runtime.autotuner", lambda module: replace(stack, module.Autotuner, "run", self._wrap)
        )

    def _wrap(self, original: Function) -> Function:
        def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            keys, chosen = list[str](), None
            with suppress(Exception):  # These are private parts of Triton, and the user's own objects.
                keys = self._keys(tuner, args, kwargs)
                chosen = self._chosen(tuner.configs, keys) if self._follows else None
            if chosen is None:
                result = original(tuner, *args, **kwargs)
            else:
                configs, tuner.configs = tuner.configs, [chosen]
                try:
                    result = original(tuner, *args, **kwargs)
                finally:
                    tuner.configs = configs
            with suppress(Exception):
                self._note(tuner, keys)
            return result

        return run

    def _keys(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """Returns the launch's key in this scope and in any. Like Triton's own, it holds `key=` and every dtype."""
        if len(tuner.configs) < 2:
            return []
        given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
        values = [given.get(name) for name in tuner.keys if not hasattr(given.get(name), "data_ptr")]
        dtypes = [value.dtype for value in given.values() if hasattr(value, "dtype")]
        key = _digest((tuner.base_fn.__module__, tuner.base_fn.__qualname__, values, dtypes))
        return [f"{scope}/{key}" for scope in (self.scope.encode("unicode_escape").decode(), _ANY_SCOPE)]

    def _chosen(self, configs: list[Any], keys: list[str]) -> Any:
        """Returns the configuration that was noted first, or None if there is none or the code no longer has it."""
        if keys and keys[0] not in self._choices:
            with self._file.open("rb") as file:
                file.seek(self._bytes_read)
                lines = file.read().split(b"\n")[:-1]
            for line in lines:
                self._bytes_read += len(line) + 1
                self._choices.setdefault(*line.decode().split("\t"))
        for choice in filter(None, map(self._choices.get, keys)):
            index = int(choice.split()[0])
            if index < len(configs) and _name(configs, index) == choice:
                return configs[index]
        return None

    def _note(self, tuner: Any, keys: list[str]) -> None:
        if new := [key for key in keys if key not in self._choices]:
            choice = _name(tuner.configs, tuner.configs.index(tuner.best_config))
            self._choices |= dict.fromkeys(new, choice)
            with self._file.open("ab", buffering=0) as file:
                file.write("".join(f"{key}\t{choice}\n" for key in new).encode())


def _name(configs: list[Any], index: int) -> str:
    return f"{index} {_digest(str(configs[index]))}"


def _digest(value: object) -> str:
    """Hashes a value's text without the addresses in it, which differ by process."""
    return hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", ascii(value)).encode()).hexdigest()[:16]
