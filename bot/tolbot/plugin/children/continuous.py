"""Knows the workers of torch's `MultiProcContinuousTest`, which live on from one test of a class to the next."""

import pickle
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tolbot.model import files
from tolbot.plugin.children.plans import ChildPlan

# The class method with which a worker runs each test.
RUN_TEST = "_run_test_given_id"


@dataclass
class Worker:
    """One worker, and the file in which it finds the plan for the test that it is asked to run."""

    process: BaseProcess
    owner: Any
    plan_file: Path

    def post(self, plan: ChildPlan) -> None:
        files.write_atomically(self.plan_file, pickle.dumps(plan))


def owner_of(process: Any) -> Any:
    """Returns the test class whose worker this process is, or None."""
    target = process._target
    for function in (target.func, *target.args) if isinstance(target, partial) else (target,):
        if isinstance(owner := getattr(function, "__self__", None), type) and hasattr(owner, RUN_TEST):
            return owner
    return None


def is_poisoned(owner: object) -> bool:
    """Returns whether a test of this class has raised, after which torch skips the others."""
    return hasattr(owner, RUN_TEST) and getattr(owner, "poison_pill", False)


def reset(owner: Any) -> None:
    """Lets a class that has been torn down start new workers, which torch doesn't expect of it."""
    owner.poison_pill = owner._processes_spawned = False
