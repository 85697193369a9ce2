"""Each rule's cases, through real torch and the real hooks, in this process."""

import ctypes
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from support.samples import NEEDS_A_RUN
from tolbot.shadow.direct import diagnose
from tolbot.shadow.rules import order
from tolbot.shadow.tape.storages import note_existing_tensors

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:Warning only once for all operators")]
SAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "samples" / "causes.py"), run_name="causes")
CASES = [
    name
    for name, case in SAMPLE.items()
    if name.startswith("test_")
    and "__" in name
    and not NEEDS_A_RUN.search(name)
    and not inspect.signature(case).parameters
]


@pytest.fixture(scope="module", autouse=True)
def inputs_made_at_import():
    note_existing_tensors()


def verdict_on(name):
    torch.manual_seed(0)
    (verdict,) = diagnose(SAMPLE[name])
    return verdict


@pytest.mark.parametrize("name", CASES)
def test_cause(name):
    verdict = verdict_on(name)
    assert verdict.cause == name.removeprefix("test_").partition("__")[0], verdict.explanation
    assert (verdict.reason is None) == verdict.cause.is_rounding


def test_a_mask_does_not_count_as_the_size_of_the_values():
    verdict = verdict_on("test_rounding__beside_a_mask_of_finfo_min")
    assert 1 < verdict.reference_rms < 10 and verdict.ulps > 0.1


@pytest.mark.parametrize(
    ("name", "reason", "words"),
    [
        ("unverified__both_sides_opaque", "no-twin", "neither can be run in float64"),
        ("excess__broken_backend", "broken-operator", "in `out`, `aten.mm` (causes.py:"),
        ("logic__small_row_never_written", "twins-differ", "at [15, "),
        ("logic__write_through_the_wrong_view", "twins-differ", "differ by up to"),
        ("unverified__faint_bug", "faint-difference", "a subtle bug"),
        ("unverified__literal_too_coarse", "few-digits", "too few digits"),
        ("unverified__sum_of_items", "carried-rounding", "rounding error of earlier float16 results"),
        ("excess__custom_operator", "kernel-at-fault", "a kernel that tolbot cannot see into"),
        ("unverified__kernel_never_writes_a_small_row", "kernel-in-doubt", "element [15, "),
        ("unverified__float32_kernel_with_a_faint_fault", "kernel-in-doubt", "PyTorch's own float32 kernels"),
        ("unverified__broken_backend_of_a_coarse_kernel", "coarse-kernel", "in low precision"),
        ("unverified__opaque_kernel_with_a_half_buffer", "stray-cast", "passes through float16"),
        ("unverified__input_through_half_on_one_side_of_a_line", "stray-cast", "passes through float16"),
        ("unverified__stray_half", "stray-cast", "passes through float16"),
        ("unverified__stray_cast_where_autocast_is_off", "stray-cast", "passes through bfloat16"),
        (
            "unverified__constant_made_in_bfloat16",
            "narrow-constant",
            "in bfloat16, a lower precision than both its inputs and its result",
        ),
        ("unstable__positions_in_bfloat16", "narrow-positions", "positions, angles or constants are kept in bfloat16"),
        ("unverified__counts_in_bfloat16", "lost-integers", "whole numbers"),
        ("unverified__flipped_mask", "flipped-mask", "`aten.gt`"),
        ("unverified__flipped_floor", "flipped-mask", "`aten.floor`"),
        ("unstable__reference", "narrow-sum", "The fix belongs in the reference"),
        ("unverified__each_side_draws_its_own_input", "own-inputs", "different random numbers"),
        ("unverified__two_results_with_the_same_bits", "two-origins", "differ in float64"),
        ("unverified__python_arithmetic_fed_back", "carried-rounding", "uses a number from Python"),
        ("rounding__custom_operator", None, "cannot see into. A bug in it may go undetected below"),
        ("reference__passed_first", None, "Most of the error is in the reference"),
        ("rounding__float64", None, "The operands differ by"),
        ("rounding__complex", None, "float32 rounding explains it"),
    ],
)
def test_reason_and_message(name, reason, words):
    verdict = verdict_on(f"test_{name}")
    assert verdict.reason == reason
    assert words in verdict.explanation


def test_a_new_rule_does_not_change_the_noise_that_the_others_see(monkeypatch):
    from tolbot.shadow.analysis.interpreter import RoundingConfig

    def curious(case):
        case.evidence.draws(RoundingConfig("curious", "stochastic"))

    before = verdict_on("test_excess__custom_operator")
    monkeypatch.setattr(order, "RULES", (curious, *order.RULES))
    assert verdict_on("test_excess__custom_operator") == before


@pytest.mark.parametrize("gaps", [(1, 5, 2), (5, 1)])
def test_a_loop_is_explained_by_its_worst_call(gaps):
    def test():
        x = torch.randn(8)
        for gap in gaps:
            torch.testing.assert_close(x + gap, x * 1)

    (verdict,) = diagnose(test)
    assert "differ by up to 5 in float64" in verdict.explanation


def test_an_unseen_write_from_a_lambda_is_excess_at_its_buffer():
    def kernel(x):
        out = torch.empty_like(x)
        wrong = np.exp(x.numpy()) * np.float32(1.01)
        (lambda: ctypes.memmove(out.data_ptr(), wrong.ctypes.data, wrong.nbytes))()
        return out

    def case():
        x = torch.randn(256)
        torch.testing.assert_close(kernel(x), x.exp())

    torch.manual_seed(0)
    (verdict,) = diagnose(case)
    assert (verdict.cause, verdict.suspects[0].source) == ("excess", "out = torch.empty_like(x)")
