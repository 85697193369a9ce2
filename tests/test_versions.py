"""The supported ranges are the releases that `make test-versions` runs."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from support.project import REPOSITORY
from tolbot.protocol.requirements import SUPPORTED_TORCH, SUPPORTED_TRITON

pytestmark = pytest.mark.quick
TESTED = re.findall(r"([\d.]+)_([\d.]+)_[\d.]+", (REPOSITORY / ".ci/extras.mk").read_text())


@pytest.mark.parametrize(
    ("name", "column", "supported"), [("torch", 0, SUPPORTED_TORCH), ("triton", 1, SUPPORTED_TRITON)]
)
def test_a_release_is_supported_if_and_only_if_it_is_tested(name, column, supported):
    extra = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"][name]
    releases = (f"{major}.{minor}" for major in range(10) for minor in range(100))

    assert set(SpecifierSet(supported).filter(releases)) == {one[column].rpartition(".")[0] for one in TESTED}
    assert Requirement(extra[0]).specifier == supported


def test_development_uses_the_triton_that_its_torch_pins():
    pins = dict(re.findall(r"(?m)^(\w+)==(.+)", (REPOSITORY / "requirements-dev.txt").read_text()))

    assert (pins["torch"], pins["triton"]) in TESTED
