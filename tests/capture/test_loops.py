"""A loop that is measured in bulk gives the check that one iteration at a time would give."""

from pathlib import Path

import numpy
import pytest
import torch
from msgspec.structs import replace

from tolbot.capture import hooks
from tolbot.capture.recorder import Recorder
from tolbot.capture.sites.locate import Locator
from tolbot.capture.sites.origins import Origins
from tolbot.capture.watcher import WatchedTest, Watcher
from tolbot.devices.select import select_device
from tolbot.model.entries import Tolerance
from tolbot.model.tolerances import Tolerances

FORMS = {
    "float32": lambda x: x.float(),
    "bfloat16": lambda x: x.bfloat16(),
    "transposed": lambda x: x.T,
    "infinite": lambda x: x.masked_fill(torch.eye(3, 4, dtype=torch.bool), torch.inf),
    "numpy": lambda x: x.numpy()[:, ::2],
    "number": lambda x: x[0, 0].item(),
}


def recorded(form, fault, *, one_at_a_time):
    def loop():
        generator = torch.Generator().manual_seed(0)
        out = torch.empty(3, 4, dtype=torch.float64)
        for step in range(150):
            expected = torch.randn(3, 4, dtype=torch.float64, generator=generator)
            # The buffer is used again, so a loop must keep its values and not the tensor.
            out.copy_(expected + 0.01 * torch.randn(3, 4, generator=generator) + fault * (step == 100))
            torch.testing.assert_close(FORMS[form](out), FORMS[form](expected), atol=0.1, rtol=0.01)

    told = []
    recorder = Recorder(hash_all=one_at_a_time, also=[Tolerance(0, 0.002)])
    watcher = Watcher(Tolerances(), Locator(Origins(Path(__file__).parent, ())), select_device("cpu"))
    with hooks.install(watcher):
        watcher.begin(WatchedTest("loop", loop.__code__, listeners=[recorder, told.append], go_on=True))
        loop()
    (check,) = recorder.checks.values()
    return replace(check, digests=None), len(told)


@pytest.mark.parametrize("fault", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_the_figures_are_the_same(form, fault):
    (bulk, told), (single, _) = (recorded(form, fault, one_at_a_time=flag) for flag in (False, True))
    assert told < 10
    assert (bulk.calls, bulk.passed) == (150, not fault)
    assert numpy.allclose(bulk.stats.needs, single.stats.needs, rtol=1e-12)
    assert replace(bulk, stats=replace(bulk.stats, needs=single.stats.needs)) == single
