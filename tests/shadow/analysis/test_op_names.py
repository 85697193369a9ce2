"""The naming of operators in verdicts."""

from tolbot.model.reasons import Reason
from tolbot.protocol.verdict import because
from tolbot.shadow.analysis import op_names
from tolbot.shadow.tape.ops import Kind, Op


def test_a_failed_search_for_a_kernels_call_keeps_the_verdict(monkeypatch):
    def unreadable(op):
        raise RecursionError

    monkeypatch.setattr(op_names, "place_of", unreadable)
    verdict = op_names.OpNames(str).blame(because(Reason.KERNEL_AT_FAULT, "x"), Op(0, Kind.OPAQUE, "an unseen kernel"))
    assert (verdict.cause, verdict.operator, verdict.suspects) == ("excess", "an unseen kernel", [])
