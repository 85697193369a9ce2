"""Infers an entry's scope from a test's name, and builds the command that would verify its failure."""

import re
import shlex
from typing import NamedTuple

from tolbot.model import patterns
from tolbot.model.device_specs import DEVICES
from tolbot.model.entries import Scope
from tolbot.triage.logs.markers import DEVICE_NAMES
from tolbot.triage.logs.records import LoggedFailure

_DTYPE = re.compile(r"b?float(?:16|32|64)|complex(?:32|64|128)|u?int(?:8|16|32|64)|bool|float8|fp[48]")
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


class ScopeOverrides(NamedTuple):
    """What the user says about the machine that wrote the log. It wins over a test's name."""

    device: str | None = None
    chip: str | None = None
    mode: str | None = None


def _words(test: str) -> set[str]:
    """Returns the lower-case words in a test's classes and name, not its path. `TestConvCUDA` also gives `cuda`."""
    name = test.partition(".py::")[2] or test
    return {word.lower() for word in re.findall(r"[A-Za-z0-9]+", name) + re.findall(r"[A-Z]{3,4}(?=::)", name)}


def dtype_of(failure: LoggedFailure) -> str | None:
    """Returns the dtype in the test's name. With several it is None, since the name doesn't say which is compared."""
    named = {_SHORT_DTYPES.get(word, word) for word in _words(failure.test or "")}
    dtypes = set(filter(_DTYPE.fullmatch, named))
    return dtypes.pop() if len(dtypes) == 1 else None


def scope_of(failure: LoggedFailure, given: ScopeOverrides) -> Scope:
    """Returns the scope for a candidate, from the user's overrides, the log and the words in the test's name."""
    test, words, dtype = failure.test or "", _words(failure.test or ""), dtype_of(failure)
    device = given.device or failure.device or next((device for device in DEVICE_NAMES if device in words), None)
    tf32 = {"tf32", "hf32"} & words and not re.search(
        r"(?i)(?:no|without|disable)_?[th]f32|[th]f32[_=-](?:off|f)", test
    )
    partial = failure.runner in ("pytest", "unittest") and ".py::" not in test
    return Scope(
        test=("*::" if partial else "") + patterns.escape(test),
        dtype=dtype if dtype and re.match(r"b?float\d\d|complex", dtype) else None,
        device=device,
        chip=given.chip,
        mode=given.mode or ("tf32" if tf32 else None),
    )


def how_to_verify(failure: LoggedFailure, scope: Scope) -> str:
    """Returns a sentence that tells the user how to find out whether the failure is rounding."""
    test = failure.test or ""
    if failure.runner == "gtest":
        command = shlex.join([f"--gtest_filter={test}", "--gtest_repeat=16"])
        return (
            f"tolbot cannot run it: repeat it with `{command}`, and compare both values with a double-precision result."
        )
    if failure.runner == "dynamo":
        return "To verify, call `tolbot.check_model(model, inputs)` in a test, under `tolbot run`."
    words = ["tolbot", "run"]
    words += ["--device", scope.device] if scope.device in DEVICES else []
    words += ["--mode", scope.mode] if scope.mode else []
    if ".py::" in test:
        words += ["--", test]
    elif names := re.findall(r"\w+", test.partition("[")[0]):
        words += ["--", "-k", names[-1]]
    return f"To verify: `{shlex.join(words)}`"
