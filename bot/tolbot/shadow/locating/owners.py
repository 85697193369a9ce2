"""Tells whose code a step is in."""

from collections.abc import Collection
from enum import IntEnum
from types import CodeType

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.shadow.locating.steps import Step
from tolbot.shadow.tape.call_site import is_installed


class Owner(IntEnum):
    """Listed in the order in which they are suspected."""

    PROJECT = 0
    INSTALLED_PACKAGE = 1
    TEST_FILE = 2
    # The test function, or a helper between it and the comparator.
    TEST = 3


def owner_of(code_kinds: CodeKinds, test_code: Collection[CodeType], step: Step) -> Owner:
    call = step.op.forward or step.op
    # The test only calls a kernel or one of PyTorch's layers.
    if not step.place or (call.code in test_code and not (step.node or call.modules)):
        return Owner.TEST
    if code_kinds.is_test_file(step.place[0]):
        return Owner.TEST_FILE
    return Owner.INSTALLED_PACKAGE if is_installed(step.place[0]) else Owner.PROJECT
