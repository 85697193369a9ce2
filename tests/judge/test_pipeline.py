"""The judge on what `tolbot run` really measures."""

import pytest

from support.project import Project

SUITE = """
import pytest
import torch
from torch.testing import assert_close

def product(a, b):
    return {product}

@pytest.mark.parametrize("size", [64, 80, 96])
def test_product(size):
    a, b = torch.randn(2, size, size).bfloat16()
    assert_close(product(a, b).float(), a.float() @ b.float(), atol={atol}, rtol=0)

def test_loop():
    for step in range(3):
        x = torch.randn(100)
        assert_close(x + 1e-7, x, atol={last} if step == 2 else 1e-4, rtol=0)
"""
ACCUMULATES_IN_BFLOAT16 = "sum(a[:, k, None] * b[k] for k in range(len(b)))"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("suite"))
    project.write("test_it.py", SUITE.format(product="a @ b", atol=4, last=1e-4))
    project.run("--no-diagnose", out="base.json")
    project.write("test_it.py", SUITE.format(product=ACCUMULATES_IN_BFLOAT16, atol=4.0, last=0.5))
    project.run("--no-diagnose", out="head.json")
    return project


def test_a_run_against_itself_has_no_finding(project):
    assert project.report("base.json", "--base", "base.json")["findings"] == []


def test_a_change_that_still_passes_shows_its_drift_and_its_loosening(project):
    report = project.report("head.json", "--base", "base.json")
    assert (report["verdict"], report["counts"]["passed"]) == ("fail", 4)
    assert [(finding["cause"], finding["test"].partition("::")[2]) for finding in report["findings"]] == [
        ("drift", "test_product[64]"),
        ("drift", "test_product[80]"),
        ("drift", "test_product[96]"),
        ("loosened", "test_loop"),
    ]
