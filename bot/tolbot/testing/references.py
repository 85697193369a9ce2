"""What a candidate is held against: the model in float64, and the error of its eager form."""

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
from tolbot.tensors.conversion import dense, dtype_name
from tolbot.tensors.internals.modes import unobserved
from tolbot.tensors.ratio import measure_ratio
from tolbot.testing.cannot_check import CannotCheckError
from tolbot.testing.model_runs import Convert, Model, ModelRun, Task
from tolbot.testing.precisions import InFloat64, RoundedProducts, round_through, widen
from tolbot.testing.trees import Path, spell

# One run shows the reference's error poorly where a value has few elements, or all of them err together.
# A miss up to this many times the multiplier may be that luck, and is judged on more runs.
_NEAR_MISS, _MORE_RUNS = 10.0, 8
# A reference that errs by this share of an output says nothing about a candidate.
_USELESS = 0.1


class References:
    def __init__(
        self, model: Model, task: Task, home: torch.device, autocast: torch.dtype | None, emulated: bool
    ) -> None:
        """`emulated`: autocast itself is the candidate, so the reference imitates it with float32 kernels."""
        __tracebackhide__ = True
        self._model, self._task, self._home, self._autocast, self._emulated = model, task, home, autocast, emulated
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
        self._require_useful()

    def like(self, candidate: ModelRun) -> dict[Path, Any]:
        """The eager values. Those of the imitation are rounded where the candidate's are 16-bit."""
        values = dict(self.eager.values)
        for path, value in values.items() if self._emulated and self._autocast else ():
            if isinstance(value, torch.Tensor) and getattr(candidate.values.get(path), "dtype", None) == self._autocast:
                values[path] = round_through(value, self._autocast).to(self._autocast)  # type: ignore[arg-type]
        return values

    def require_same_draws(self, candidate: ModelRun) -> None:
        """One seed gives other numbers on another kind of device."""
        __tracebackhide__ = True
        if self.eager.drew_on and candidate.drew_on and self.eager.drew_on != candidate.drew_on:
            theirs, ours = (" and ".join(sorted(run.drew_on)) for run in (self.eager, candidate))
            raise CannotCheckError(
                f"The model draws random numbers on {theirs} and the candidate on {ours}, so they get different ones. "
                "Turn its dropout or sampling off for this test."
            )

    def plain_output(self) -> Any:
        """Of the model as it is, with no autocast."""
        return (self._task.run(self._model) if self._autocast else self.eager).output

    def look_closer(self, comparisons: Sequence[Comparison]) -> None:
        """For near misses, takes the reference's largest error over runs with every value moved by about an ulp."""
        near = [c for c in comparisons if c.ratio and 1 < c.ratio.needed / (c.code.multiplier or 1) < _NEAR_MISS]
        for seed in range(_MORE_RUNS if near else 0):
            with _disable_current_modes():
                eager = self._task.run(self._model, self._nudging(seed), self._precision()).values
                golden = self._in_float64(self._nudging(seed)).values
            for comparison in near:
                theirs, truth, ratio = eager.get(comparison.item), golden.get(comparison.item), comparison.ratio
                if ratio and theirs is not None and truth is not None and dense(theirs).shape == dense(truth).shape:
                    with unobserved():
                        other = measure_ratio(dense(theirs), dense(theirs), dense(truth))
                    errors = max(ratio.ref_rmse, other.rmse), max(ratio.ref_max_abs, other.max_abs)
                    comparison.ratio = ratio.against(*errors)

    def _precision(self) -> AbstractContextManager[Any] | None:
        if self._autocast is None:
            return None
        return RoundedProducts(self._autocast) if self._emulated else torch.autocast(self._home.type, self._autocast)

    def _in_float64(self, first: Convert) -> ModelRun:
        with _disable_current_modes(), torch.autocast(self._home.type, enabled=False):
            run = self._task.run(self._model, lambda tensor: widen(first(tensor)), InFloat64())
        for path, value in run.values.items():
            if bits_of(dtype_name(value), 64) < FLOAT64.bits:
                raise TypeError(f"{spell(path)} comes out as {dtype_name(value)}")
        return run

    def _nudging(self, seed: int) -> Convert:
        generator = torch.Generator().manual_seed(seed)

        def nudge(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point():
                return tensor
            step = max(torch.finfo(dtype).eps for dtype in (tensor.dtype, self._autocast or tensor.dtype))
            signs = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
            # Whole numbers are masks and positions.
            return torch.where(tensor == tensor.round(), tensor, tensor + tensor * step * signs)

        return nudge

    def _require_repeatable(self, again: ModelRun) -> None:
        __tracebackhide__ = True
        with unobserved():
            first, second = ({p: digest(dense(v)) for p, v in run.values.items()} for run in (self.eager, again))
        if differing := [path for path in first | second if first.get(path) != second.get(path)]:
            problem = f"two eager runs of the model give different bits in {spell(differing[0])}"
            self._report_unrepeatable(problem, differing[0], again)
            raise CannotCheckError(
                f"The model is not repeatable: {problem}, so no candidate can be judged. Look for a nondeterministic "
                "kernel, shared state, or a generator other than PyTorch's."
            )

    def _report_unrepeatable(self, problem: str, path: Path, again: ModelRun) -> None:
        watcher = current.watcher
        if watcher and watcher.test and watcher.active:
            values = (run.values.get(path, 0) for run in (again, self.eager))
            comparison = Comparison("check_model", next(values), next(values), Tolerance(), item=path, governed=False)
            before = watcher.checks_seen
            watcher.observe(comparison, lambda _: False)
            # It is no check where the test expects the error.
            watcher.test.unrepeatable = problem if watcher.checks_seen > before else watcher.test.unrepeatable

    def _require_useful(self) -> None:
        """Dropout draws other masks on another device. The reference would then look so poor that anything passed."""
        __tracebackhide__ = True
        for path, value in self.eager.values.items() if self.eager.drew_on else ():
            theirs, truth = dense(value), dense(self.golden.values.get(path, value))
            if path[0] == "output" and theirs.is_floating_point() and theirs.shape == truth.shape and truth.numel():
                with unobserved():
                    error, size = measure_ratio(theirs, theirs, truth).rmse, float(truth.square().mean().sqrt())
                if error > size * min(_USELESS, torch.finfo(self._autocast or theirs.dtype).eps ** 0.5):
                    raise CannotCheckError(
                        f"The model draws other random numbers in float64: {spell(path)} differs by {error:.2g} (RMS). "
                        "Turn its dropout or sampling off for this test."
                    )
