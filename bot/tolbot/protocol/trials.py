"""The request with which `--seeds` tries a test on one input."""

from tolbot.protocol.replays import ReplayRequest


class TrialRequest(ReplayRequest, kw_only=True):
    """A replay that can be as cheap as a run of the test, or end where a run would."""

    # Hash the operands, and compute the tolerance that they require. Only diagnosis needs either.
    measures: bool = False
    # A failing check raises, which shows whether the test catches that.
    raises: bool = False


def measures(request: ReplayRequest) -> bool:
    return not isinstance(request, TrialRequest) or request.measures


def continues_on_failure(request: ReplayRequest | None) -> bool:
    return request is not None and not (isinstance(request, TrialRequest) and request.raises)
