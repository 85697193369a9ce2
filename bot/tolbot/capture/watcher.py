"""Connects the hooks to the running test: names each check and picks its tolerance."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any

import torch

from tolbot.capture.comparison import Comparison
from tolbot.capture.loops import Copy, Loop, copy_of
from tolbot.capture.sites.locate import Locator, Site, call_path
from tolbot.capture.unique_names import Names
from tolbot.devices.base import Device
from tolbot.devices.convolutions import ConvolutionDetector
from tolbot.devices.select import mode_in_force
from tolbot.model import patterns
from tolbot.model.checks import CheckKey
from tolbot.model.entries import Mode, Scope, Tolerance
from tolbot.model.errors import TolbotError
from tolbot.model.results import Metric
from tolbot.model.tolerances import Resolution, Tolerances
from tolbot.tensors.internals.graph_capture import is_capturing


@dataclass(slots=True)
class Iteration:
    """One call of a hook, with the `Loop` that records it if it passes.

    If `loop` is None, the hook must pass the call to `Watcher.observe`.
    """

    key: object
    copy: Copy
    loop: Loop | None


@dataclass
class Outcome:
    """The result of one comparison that is a check, as listeners receive it."""

    comparison: Comparison
    site: Site
    name: str
    dtype: str | None
    device: str
    mode: Mode
    governed: bool
    resolution: Resolution
    passed: bool = False
    # A listener may set this to record later passes of this check in bulk. Listeners are not notified of those.
    loop: Loop | None = None
    # The check has an entry for mode strict, which doesn't apply because a reduced-precision flag is on.
    strict_entry_skipped: bool = False
    former: str | None = None
    # A listener may set this to let the test go on past a failing `==`.
    goes_on: bool = False

    @property
    def key(self) -> CheckKey:
        return self.name, self.dtype, self.device, self.mode


@dataclass
class WatchedTest:
    """The settings and state of the test that is running."""

    id: str
    code: CodeType | None
    # An entry that made an expected failure pass would change the test's outcome.
    expects_failure: bool = False
    listeners: list[Callable[[Outcome], None]] = field(default_factory=list)
    # Replays only: tolerances to use in place of those in force, and whether a failing check lets the test go on.
    overrides: Mapping[CheckKey, Tolerance] = field(default_factory=dict)
    continue_on_failure: bool = False
    parameters: str | None = None
    allocations: int = 0
    # What the test helpers report.
    metrics: list[Metric] = field(default_factory=list)
    unrepeatable: str | None = None
    loops: dict[Site, dict[object, Loop]] = field(default_factory=dict)
    # The same loops by `Watcher.iteration`'s keys, where the code's own tolerance is in force.
    shortcuts: dict[object, Loop] = field(default_factory=dict)
    names: Names = field(default_factory=Names)


class _Thread(threading.local):
    busy = False


class Watcher:
    """Receives every comparison from the hooks, runs it with the right tolerance, and notifies the test's listeners."""

    def __init__(self, tolerances: Tolerances, locator: Locator, device: Device) -> None:
        self.tolerances = tolerances
        self.locator = locator
        self.device = device
        self.test: WatchedTest | None = None
        # An error that shows only at run time, such as a tie between two entries that match the same check.
        self.error: TolbotError | None = None
        # The library file in which a comparison last failed, to explain a failure that was not a check.
        self.failed_in_library: str | None = None
        # The project's own comparators whose module has not been imported.
        self.unimported_comparators: list[str] = []
        self.checks_seen = 0
        # Set only under plain pytest on an accelerator.
        self.convolutions: ConvolutionDetector | None = None
        self._chip: str | None = None
        self._thread = _Thread()

    def begin(self, test: WatchedTest) -> None:
        test.allocations = self.device.allocations()
        named = (entry.check for entry in self.tolerances.for_test(test.id) if entry.check)
        test.names.known += (patterns.pieces(patterns.check_pattern(check))[0] for check in named)
        self.test, self.failed_in_library = test, None
        if self.convolutions:
            self.convolutions.seen = False

    def end(self) -> None:
        self.test = None

    @property
    def active(self) -> bool:
        """Whether hooks should report comparisons. Not between tests, in a watched comparator or in graph capture."""
        return self.test is not None and not self._thread.busy and not is_capturing()

    def iteration(self, caller: FrameType | None, settings: object, actual: Any, expected: Any) -> Iteration | None:
        """Looks up the fast path for a repeated check. A cheap comparator's hook does so before it builds a comparison.

        Returns None unless the test has a loop and the operands can be copied. `settings` is everything that the
        comparison depends on, besides its operands and its call path.
        """
        test = self.test
        if not (test and test.loops and (copy := copy_of(actual, expected))):
            return None
        key = call_path(caller, test.code), settings, copy[0], self.device.reduced_precision()
        return Iteration(key, copy, test.shortcuts.get(key))

    def record_loop_pass(self, loop: Loop, copy: Copy) -> None:
        """Records a passing iteration on the fast path, without notifying the listeners."""
        self.checks_seen += 1
        loop.add(copy)

    def observe(
        self, comparison: Comparison, decide: Callable[[Tolerance], bool], iteration: Iteration | None = None
    ) -> bool:
        """Runs the real comparator, `decide`, under the right tolerance. Returns the verdict that the test sees."""
        __tracebackhide__ = True
        test, self.locator.blocked_by = self.test, None
        self._thread.busy = True
        try:
            site = self.locator.find(test.code, comparison.returns, comparison.claim) if test else None
            if test is None or site is None:
                passed = decide(comparison.code)
                self.failed_in_library = None if passed else self.locator.blocked_by
                return passed
            self.checks_seen += 1
            loops = test.loops.get(site)
            operands = comparison.actual, comparison.expected
            copy = copy_of(*operands) if loops else None
            loop = loops.get(self._loop_key(comparison, copy)) if loops and copy else None
            if loop and copy and decide(loop.tolerance or comparison.code):
                loop.add(copy)
                if iteration and iteration.copy == copy and loop.tolerance is None and not site.managers:
                    test.shortcuts[iteration.key] = loop
                return True
            outcome = self._prepare(test, site, comparison)
            outcome.passed = not loop and decide(outcome.resolution.tolerance)
            for listener in test.listeners:
                listener(outcome)
            # The device may be inferred from allocations, so a later iteration of a CPU check may be another check.
            if outcome.loop and outcome.device == self.device.name and (copy := copy_of(*operands)):
                test.loops.setdefault(site, {})[self._loop_key(comparison, copy)] = outcome.loop
            if comparison.written:
                return outcome.goes_on
            return outcome.passed or (
                test.continue_on_failure and not (site.discarded or site.tally or comparison.mismatch)
            )
        finally:
            self._thread.busy = False

    def _loop_key(self, comparison: Comparison, copy: Copy) -> object:
        return (
            copy[0],
            comparison.code,
            comparison.item,
            comparison.governed,
            comparison.metric_dtype_device,
            self.device.reduced_precision(),
        )

    def _prepare(self, test: WatchedTest, site: Site, comparison: Comparison) -> Outcome:
        """Builds a check's outcome, with its name and the tolerance in force, before the comparator runs."""
        dtype, device = comparison.dtype, self._device_of(test, comparison)
        mode = mode_in_force(self.device) if device == self.device.name else "strict"
        governed = comparison.governed and comparison.inexact and not test.expects_failure
        name, former = test.names.of(site, comparison)
        if comparison.sides or comparison.swapped:
            site = replace(site, sides=comparison.sides or (site.sides[1], site.sides[0]))
        if comparison.written:  # See `model/equalities.py`.
            site = replace(site, discarded=True)
        outcome = Outcome(comparison, site, name, dtype, device, mode, governed, Resolution(comparison.code))
        outcome.former = former
        if outcome.key in test.overrides:
            outcome.resolution = Resolution(test.overrides[outcome.key])
        elif governed and self.tolerances.for_test(test.id):
            scope = Scope(test.id, name, dtype, device, self._chip_of(device), mode, former)
            try:
                self._resolve(test, outcome, scope)
            except TolbotError as error:
                self.error = error
        return outcome

    def _resolve(self, test: WatchedTest, outcome: Outcome, scope: Scope) -> None:
        """Looks up the check's entry. One for mode strict still applies while no reduced-precision op has run."""
        code = outcome.comparison.code
        outcome.resolution = self.tolerances.resolve(scope, code, test.parameters)
        if self.convolutions and scope.mode != "strict":
            strict = self.tolerances.resolve(scope._replace(mode="strict"), code, test.parameters)
            if strict.entry and self.convolutions.is_still_strict():
                outcome.resolution = strict
            outcome.strict_entry_skipped = bool(strict.entry and not outcome.resolution.entry)

    def _device_of(self, test: WatchedTest, comparison: Comparison) -> str:
        """Returns the device that a check counts for.

        Tests often copy a result to the CPU to compare it, so any use of the accelerator counts.
        """
        if comparison.metric_dtype_device and (device := comparison.metric_dtype_device[1]):
            return device
        with torch._C.DisableTorchFunction():
            for operand in (comparison.actual, comparison.expected):
                if isinstance(operand, torch.Tensor) and not operand.is_cpu:
                    return operand.device.type
        return self.device.name if self.device.allocations() > test.allocations else "cpu"

    def _chip_of(self, device: str) -> str | None:
        if device != self.device.name:
            return None
        self._chip = self._chip or self.device.describe().chip
        return self._chip
