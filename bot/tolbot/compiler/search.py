"""Finds the decomposition or lowering that makes a compiled model fail, and proves that falling back fixes it.

It runs in a replay process of its own, since it leaves the compiler changed.
"""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch

from tolbot.compiler.ascend_kernels import AscendKernels
from tolbot.compiler.inductor import inductor_setting, set_fallbacks
from tolbot.model.checks import CheckKey
from tolbot.protocol.replays import Fallback, Replay
from tolbot.tensors.internals.import_hooks import when_imported
from tolbot.tensors.internals.monkeypatch import Function, replace

MAX_FALLBACKS = 4
# The stages that have a fallback, by the backend under which CompilerBisector searches each.
_STAGES = {"aot_eager_decomp_partition": "decomposition", "inductor": "lowerings"}


class InductorRuns:
    """Counts calls of Inductor's code in a replay process, so that only tests that ran some are searched."""

    def __init__(self) -> None:
        self.count = 0
        hooks = ExitStack()
        when_imported(
            hooks,
            "torch._inductor.output_code",
            lambda module: replace(hooks, module.CompiledFxGraph, "__call__", self._wrap),
        )

    def _wrap(self, original: Function) -> Function:
        def run(graph: Any, *args: Any) -> Any:
            self.count += 1
            return original(graph, *args)

        return run


class FallbackSearch:
    """Searches for the operators or fused kernels whose fallback makes the `failing` checks pass."""

    def __init__(self, replay: Callable[[], Replay], failing: Collection[CheckKey]) -> None:
        self._replay, self._keys = replay, set(failing)
        self._culprits: dict[Any, str] = {}
        self._eagerly = False
        self._graphs = 0
        self._last: Replay

    def run(self) -> Replay:
        """Runs the search. Returns the last replay, with the fallback if one was confirmed."""
        from torch._dynamo.output_graph import OutputGraph

        with ExitStack() as stack:
            stack.enter_context(patch.object(OutputGraph, "call_user_compiler", self._wrap(OutputGraph)))
            kernels = AscendKernels(stack)
            self._keys -= self._passing()
            kernels.save_names()
            if self._keys and self._graphs:
                self._eagerly = True
                # The compiler can be at fault only for checks that pass without it.
                self._keys &= self._passing()
                self._eagerly = False
                fallback = self._keys and (self._on_ascend(kernels) or self._in_inductor())
                self._last.fallback = fallback or None
        return self._last

    def _wrap(self, owner: Any) -> Callable[..., Any]:
        """Wraps Dynamo's `call_user_compiler` to count graphs, and to apply the backend and fallbacks being tried."""
        from torch._dynamo import lookup_backend
        from torch._inductor.compiler_bisector import CompilerBisector

        original = owner.call_user_compiler

        def compile_graph(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            self._graphs += 1
            if self._eagerly:
                return graph.forward
            # `torch.compile` takes the bisector's backend by itself, but a function compiled at import has its own.
            if (backend := CompilerBisector.get_backend()) and backend != "inductor":
                output.compiler_fn = lookup_backend(backend)
            # Set here, since the test's own setup may register its decompositions again.
            set_fallbacks(self._culprits)
            return original(output, graph, *args, **kwargs)

        return compile_graph

    def _passing(self) -> set[CheckKey]:
        """Recompiles and replays the test, and returns the checks that passed."""
        torch.compiler.reset()
        self._last = self._replay()
        return {check.key for check in self._last.result.checks if check.passed}

    def _passes(self) -> bool:
        return self._keys <= self._passing()

    def _on_ascend(self, kernels: AscendKernels) -> Fallback | None:
        names = kernels.search(self._passes)
        if not names:
            return None
        return Fallback(
            sorted(self._keys, key=str), names, f"the fused kernel {_join_names(names)}", kernels.setting(names)
        )

    def _in_inductor(self) -> Fallback | None:
        """Bisects for one faulty operator after another, until their fallbacks make the checks pass."""
        for _ in range(MAX_FALLBACKS):
            culprit = self._bisect(list(_STAGES)) or self._bisect(["inductor"])
            if culprit is None or culprit[0] in self._culprits:
                return None
            self._culprits[culprit[0]] = culprit[1]
            if self._passes():
                names = [str(operator) for operator in self._culprits]
                fault = " and ".join(f"Inductor's {stage} of `{op}`" for op, stage in self._culprits.items())
                call = f"tolbot.fall_back({', '.join(map(repr, names))})"
                setting = f"`{call}`, or without tolbot `{inductor_setting(names)}`"
                return Fallback(sorted(self._keys, key=str), names, fault, setting)
        return None

    def _bisect(self, backends: list[str]) -> tuple[Any, str] | None:
        """Returns the operator that `CompilerBisector` blames, with "decomposition" or "lowering", or None."""
        from torch._inductor import compiler_bisector as module

        bisector, stages = module.CompilerBisector, {b: [module.BisectSubsystem(_STAGES[b])] for b in backends}
        disable = bisector.disable_subsystem
        # The bisector counts a stage's operators, and only sometimes keeps their names.
        seen: list[Any] = []
        failed_with: list[Any] = []

        def note_operator(backend: str, subsystem: str, describe: Any = None) -> bool:
            if _STAGES.get(backend) == subsystem == bisector.get_subsystem():
                caller = sys._getframe(1).f_locals
                seen.append(
                    caller.get("op") if subsystem == "decomposition" else getattr(caller.get("n"), "target", None)
                )
            return bool(disable(backend, subsystem, describe))

        def trial() -> bool:
            seen.clear()
            if passed := self._passes():
                return passed
            failed_with[:] = seen
            return False

        with patch.object(module, "BACKENDS", stages), patch.object(bisector, "disable_subsystem", note_operator):
            try:
                result = bisector.do_bisect(trial)
            except RuntimeError:
                return None  # The failure is intermittent.
        index = result.bisect_number if result else None
        if result is None or index is None or index >= len(failed_with):
            return None
        operator = failed_with[index]
        return (operator, _STAGES[result.backend].removesuffix("s")) if hasattr(operator, "overloadpacket") else None


def _join_names(names: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)
