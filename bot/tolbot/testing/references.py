"""The references for a candidate: the model's float64 result, and the error of its eager form."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tolbot.capture import current
from tolbot.capture.comparison import Comparison
from tolbot.model.entries import Tolerance
from tolbot.numerics.formats import FLOAT64, bits_of
from tolbot.tensors.chunks import digest
from tolbot.tensors.conversion import as_dense, dtype_name
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.ratio import measure_ratio
from tolbot.testing.cannot_check import CannotCheckError
from tolbot.testing.model_runs import Convert, Model, ModelRun, Task
from tolbot.testing.precisions import EmulatedAutocast, InFloat64, round_through, widen
from tolbot.testing.trees import Path, format_path

# One run estimates the reference's error poorly if a value has few elements, or their errors are correlated.
# A miss up to this many times the multiplier may be due to that, and is judged on more runs.
_NEAR_MISS, _MORE_RUNS = 10.0, 8
# A reference whose error is this fraction of an output says nothing about a candidate.
_MAX_RELATIVE_ERROR = 0.1


class References:
    """The float64 and eager runs of a model. Raises `CannotCheckError` if they cannot serve as references."""

    def __init__(
        self, model: Model, task: Task, device: torch.device, autocast: torch.dtype | None, emulated: bool
    ) -> None:
        """Runs the model. If `emulated`, autocast is the candidate, so the eager run emulates it in float32."""
        __tracebackhide__ = True
        self._model, self._task, self._device, self._autocast, self._emulated = model, task, device, autocast, emulated
        try:
            self.golden = self._in_float64(lambda tensor: tensor)
        except Exception as error:
            task.run(model, forward=self._precision())  # A model that cannot run at all fails with its own error.
            raise CannotCheckError(
                f"The model cannot run in float64 ({type(error).__name__}: {str(error)[:200]}), and no weaker rule is "
                "used. Give a plain PyTorch form as `model`, and this one as `candidate`."
            ) from error
        self.eager = task.run(model, forward=self._precision())
        self._require_repeatable(task.run(model, forward=self._precision()))
        self._require_same_float64_draws()

    def eager_values_for(self, candidate: ModelRun) -> dict[Path, Any]:
        """Returns the eager values. With emulated autocast, they are rounded where the candidate's are 16-bit."""
        values = dict(self.eager.values)
        for path, value in values.items() if self._emulated and self._autocast else ():
            if isinstance(value, torch.Tensor) and getattr(candidate.values.get(path), "dtype", None) == self._autocast:
                values[path] = round_through(value, self._autocast).to(self._autocast)  # type: ignore[arg-type]
        return values

    def require_same_draws(self, candidate: ModelRun) -> None:
        """Raises if the candidate draws random numbers on another device type, where one seed gives other numbers."""
        __tracebackhide__ = True
        if self.eager.rng_devices and candidate.rng_devices and self.eager.rng_devices != candidate.rng_devices:
            eager, other = (" and ".join(sorted(run.rng_devices)) for run in (self.eager, candidate))
            raise CannotCheckError(
                f"The model draws random numbers on {eager} and the candidate on {other}, so they get different ones. "
                "Turn its dropout or sampling off for this test."
            )

    def plain_output(self) -> Any:
        """Returns the output of the unmodified model, with no autocast."""
        return (self._task.run(self._model) if self._autocast else self.eager).output

    def remeasure_near_misses(self, comparisons: Sequence[Comparison]) -> None:
        """Re-measures near misses against the reference's largest error over more runs.

        Each of those runs perturbs every input and parameter by about an ulp.
        """
        near_misses = [c for c in comparisons if c.ratio and 1 < c.ratio.needed / (c.code.multiplier or 1) < _NEAR_MISS]
        for seed in range(_MORE_RUNS if near_misses else 0):
            with _disable_current_modes():
                eager = self._task.run(self._model, self._perturbation(seed), self._precision()).values
                golden = self._in_float64(self._perturbation(seed)).values
            for comparison in near_misses:
                expected, exact, ratio = eager.get(comparison.item), golden.get(comparison.item), comparison.ratio
                if (
                    ratio
                    and expected is not None
                    and exact is not None
                    and as_dense(expected).shape == as_dense(exact).shape
                ):
                    with unobserved():
                        other = measure_ratio(as_dense(expected), as_dense(expected), as_dense(exact))
                    errors = max(ratio.ref_rmse, other.rmse), max(ratio.ref_max_abs, other.max_abs)
                    comparison.ratio = ratio.against(*errors)

    def _precision(self) -> AbstractContextManager[Any] | None:
        """Returns the autocast context, real or emulated, for an eager run. None if there is no autocast."""
        if self._autocast is None:
            return None
        return EmulatedAutocast(self._autocast) if self._emulated else torch.autocast(self._device.type, self._autocast)

    def _in_float64(self, perturb: Convert) -> ModelRun:
        """Runs the model in float64, after applying `perturb` to its parameters and inputs."""
        with _disable_current_modes(), torch.autocast(self._device.type, enabled=False):
            run = self._task.run(self._model, lambda tensor: widen(perturb(tensor)), InFloat64())
        for path, value in run.values.items():
            if bits_of(dtype_name(value), 64) < FLOAT64.bits:
                raise TypeError(f"{format_path(path)} comes out as {dtype_name(value)}")
        return run

    def _perturbation(self, seed: int) -> Convert:
        """Returns a function that moves each element of a tensor up or down by about an ulp, or leaves it."""
        generator = torch.Generator().manual_seed(seed)

        def perturb(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            step = max(torch.finfo(dtype).eps for dtype in (tensor.dtype, self._autocast or tensor.dtype))
            signs = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
            # Whole numbers are left alone, since they are masks and positions.
            return torch.where(tensor == tensor.round(), tensor, tensor + tensor * step * signs)

        return perturb

    def _require_repeatable(self, again: ModelRun) -> None:
        """Raises unless a second eager run gives the same bits as the first."""
        __tracebackhide__ = True
        with unobserved():
            first, second = ({p: digest(as_dense(v)) for p, v in run.values.items()} for run in (self.eager, again))
        if differing := [path for path in first | second if first.get(path) != second.get(path)]:
            problem = f"two eager runs of the model give different bits in {format_path(differing[0])}"
            self._report_unrepeatable(problem, differing[0], again)
            raise CannotCheckError(
                f"The model is not repeatable: {problem}, so no candidate can be judged. Look for a nondeterministic "
                "kernel, shared state, or a generator other than PyTorch's."
            )

    def _report_unrepeatable(self, problem: str, path: Path, again: ModelRun) -> None:
        """Records the difference between two eager runs as a failing check, and marks the test as unrepeatable."""
        watcher = current.watcher
        if watcher and watcher.test and watcher.active:
            values = (run.values.get(path, 0) for run in (again, self.eager))
            comparison = Comparison("check_model", next(values), next(values), Tolerance(), item=path, governed=False)
            before = watcher.checks_seen
            watcher.observe(comparison, lambda _: False)
            # If the test expects the error, the comparison doesn't count as a check.
            watcher.test.unrepeatable = problem if watcher.checks_seen > before else watcher.test.unrepeatable

    def _require_same_float64_draws(self) -> None:
        """Raises if the float64 run seems to have drawn other random numbers than the eager run.

        Dropout draws other masks on another device. The reference's error would then be so large that anything passed.
        """
        __tracebackhide__ = True
        for path, value in self.eager.values.items() if self.eager.rng_devices else ():
            expected, exact = as_dense(value), as_dense(self.golden.values.get(path, value))
            if path[0] == "output" and expected.is_floating_point() and expected.shape == exact.shape and exact.numel():
                with unobserved():
                    error, size = measure_ratio(expected, expected, exact).rmse, float(exact.square().mean().sqrt())
                if error > size * min(_MAX_RELATIVE_ERROR, torch.finfo(self._autocast or expected.dtype).eps ** 0.5):
                    raise CannotCheckError(
                        f"The model draws other random numbers in float64: {format_path(path)} differs by "
                        f"{error:.2g} (RMS). Turn its dropout or sampling off for this test."
                    )
