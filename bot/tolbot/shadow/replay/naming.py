"""Names operators and their source lines for a reader."""

from collections.abc import Callable

from msgspec.structs import replace

from tolbot.protocol.verdict import Verdict
from tolbot.shadow.tape.ops import Op
from tolbot.tensors.chunks import unravel


class Naming:
    def __init__(self, relative: Callable[[str], str]) -> None:
        self._relative = relative

    def place(self, op: Op) -> str:
        name = f"`{_operator(op)}`" if op.kernel else op.name
        location = self._location(op)
        return f"{name} ({location})" if location else name

    def blame(self, verdict: Verdict, op: Op | None) -> Verdict:
        return replace(verdict, operator=_operator(op), location=self._location(op)) if op else verdict

    def _location(self, op: Op) -> str | None:
        # An unseen write has no line of its own, but its buffer has.
        known = op.reads[0].op if op.code is None and op.reads else op
        return f"{self._relative(known.code.co_filename)}:{known.line}" if known.code else None


def amount(value: float) -> str:
    return f"{value:,.0f}" if 10 <= value < 1e6 else f"{value:.2g}"


def element(index: int, shape: tuple[int, ...]) -> str:
    return f"[{', '.join(map(str, unravel(index, shape)))}]"


def _operator(op: Op) -> str:
    return op.kernel.name if op.kernel else op.name
