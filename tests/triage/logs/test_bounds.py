"""Bounds written by hand, and the kernel libraries' wordings of them."""

import pytest

from support.logs import failed, report_of

pytestmark = pytest.mark.quick
HALF = "device='cuda:0', dtype=torch.float16, grad_fn=<MaxBackward1>"
MEAN = "mean relative difference"


@pytest.mark.parametrize(
    ("message", "cause", "error", "limit"),
    [
        ("assert 0.5 < 0.001", "unverified", 0.5, 0.001),
        ("assert 2e-05 <= 1e-05", "unverified", 2e-5, 1e-5),
        (f"assert tensor(0.0312, {HALF}) < 0.01", "unverified", 0.0312, 0.01),
        ("assert np.float32(0.25) < np.float64(0.125)", "unverified", 0.25, 0.125),
        ("assert (0.5 / 2) < 0.1", "unverified", 0.25, 0.1),
        ("assert (0.5 < 0.1 or 0.25 < 0.01)", "unverified", 0.5, 0.1),
        ("too far\nassert 0.5 < 0.1\n +  where 0.5 = abs(-0.5)", "unverified", 0.5, 0.1),
        ("outputs are not close!\nassert 0.5 < 0.1", "unverified", 0.5, 0.1),
        ("assert nan < 0.1", "nonfinite", "nan", 0.1),
        ("assert 7 < 3", "exact", 7, 3),
        ("0.02 not less than 0.01", "unverified", 0.02, 0.01),
        ("np.float32(0.02) not less than or equal to 1e-05 : outputs.logits", "unverified", 0.02, 1e-5),
        (f"tensor(0.5, {HALF}) not less than 0.25", "unverified", 0.5, 0.25),
        # flash-attention
        ("assert 0.75 <= ((2 * 0.125) + 0.25)", "unverified", 0.75, 0.5),
        ("assert 1.5 <= (2 * 0.00390625)", "excess", 1.5, 0.0078125),
        ("assert 0.0078125 <= ((2 * 0.0) + 3e-05)", "unverified", 0.0078125, 3e-5),
        # flash-linear-attention
        ("      dq diff: 0.250000 ratio: 0.020000\nassert 0.02 < 0.005", "unverified", 0.25, None),
        ("dh0 diff: 0.250000 ratio: 0.020000", "unverified", 0.25, None),
        ("o diff: nan ratio: nan\nassert nan < 0.005", "nonfinite", "nan", None),
        # transformers
        (f"False is not true : left: {MEAN}: 1.0e-02, torch atol = 0.01, torch rtol = 0.03", "unverified", None, 0.01),
        (f"{MEAN} for logits: nan, torch atol = 0.01, torch rtol = 0.03", "nonfinite", None, 0.01),
        (f"{MEAN}: 4.0e-05,...", "unverified", None, None),
        ("Batched and Single row outputs are not equal in M for key=a. Difference=0.25.", "unverified", 0.25, None),
    ],
)
def test_an_upper_bound_yields_its_numbers(message, cause, error, limit):
    (finding,) = report_of(failed(message)).findings
    assert (finding.cause, finding.max_abs, finding.atol, finding.candidate) == (cause, error, limit, None)


@pytest.mark.parametrize(
    ("message", "cause", "said"),
    [
        ("SQNR 16.25 is too low\nassert tensor(16.2500) >= 16.5", "unverified", "is 16.25, and must be above 16.5"),
        ("got sqnr: 46.0, expected: 35\nassert tensor(-3.5) > 35", "excess", "SQNR is -3.5"),
        ("sqnr 26.5 is too low, must be >= 27.0", "unverified", "SQNR is 26.5"),
        ("SQNR is too low: 19.5 dB", "unverified", "SQNR is 19.5"),
        ("Quantization error is too high got a SQNR of 12.5", "unverified", "SQNR is 12.5"),
        ("17.5 is too low", "unverified", "is 17.5"),
        ("SQNR nan is too low", "nonfinite", "NaN"),
        ("tensor(2.5, dtype=torch.float16) not greater than 40 : failed", "unverified", "must be above 40"),
        ("tensor(41.) not greater than or equal to inf", "unverified", "must be above inf"),
        ("Cosine similarity 0.9985 is below 0.999", "unverified", "cosine is 0.9985"),
        ("assert 0.9985 > 0.999", "unverified", "must be above 0.999"),
    ],
)
def test_a_lower_bound_is_no_error_and_gets_no_candidate(message, cause, said):
    (finding,) = report_of(failed(message)).findings
    assert (finding.cause, finding.max_abs, finding.atol, finding.candidate) == (cause, None, None, None)
    assert said in finding.message


def test_source_code_and_passing_checks_are_no_failures():
    log = "  assert error < 1e-3\n  assert 0 < 1 < x\n  assert max(0.5, 2) < 1\nINFO  o diff: 0.0003 ratio: 0.0002\n"
    assert report_of(log).findings == []
