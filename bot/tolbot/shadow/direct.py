"""Diagnoses one function in this process, without pytest. For tables of cases and for trying a rule out."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path

from tolbot.capture import hooks
from tolbot.capture.hooks import ast_rewrite, bounds, equal, modules
from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.capture.sites.locate import Locator
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.devices.base import Device
from tolbot.devices.select import select_device
from tolbot.model.setting_values import Settings
from tolbot.model.tolerances import Tolerances
from tolbot.protocol.verdict import Verdict
from tolbot.shadow.inspector import Inspector
from tolbot.shadow.tape.recorder import BORROWED_DATA_CHANGED, TapeRecorder

_DEFAULTS = Settings()


def diagnose(
    function: Callable[[], object],
    settings: Settings = _DEFAULTS,
    *,
    borrows: bool = True,
    device: Device | None = None,
    tries_edits: bool = False,
) -> list[Verdict]:
    """Runs `function` once as a test, and returns a verdict for each check that fails.

    Nothing is repeated, sized or timed. Bounds written by hand are seen in the function's own module, unless it is
    nested in another. Tensors made before the call count as opaque, unless `storages.note_existing_tensors` has seen
    them. `borrows` lets the tape hold large tensors copy-on-write. With `tries_edits`, a fault's repair is sought.
    """
    inner = inspect.unwrap(getattr(function, "func", function))
    code = inner.__code__
    device, code_kinds = device or select_device("cpu"), CodeKinds(Path(code.co_filename).parent, settings.helpers)
    code_kinds.add_test_file(code.co_filename)
    watcher = Watcher(Tolerances(), Locator(code_kinds), device)
    recording = TapeRecorder(device, settings.diagnose_memory * 2**20, borrows=borrows)
    inspector = Inspector(recording, code_kinds, None, math.inf, {})
    with hooks.install(watcher, settings.comparators) as stack:
        bounds.install(watcher, stack, replaying=True)
        equal.install(watcher, stack)
        ast_rewrite.recompile(stack, modules.functions_of(inner.__globals__), inner.__globals__)
        with recording.running():
            watcher.begin(WatchedTest(code.co_name, inner.__code__, listeners=[inspector], continue_on_failure=True))
            function()
            inspector.finish(tries_edits)
    if recording.failure is BORROWED_DATA_CHANGED:
        return diagnose(function, settings, borrows=False, device=device, tries_edits=tries_edits)
    return list(inspector.verdicts.values())
