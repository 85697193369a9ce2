"""The suspects of `nonfinite`, `nondeterministic` and `excess` findings, from real runs.

In the project, a comment `# <name>` marks the line that a test's suspect must have.
"""

import pytest

from support.project import Project

LIBRARY = """
    import ctypes, functools, itertools, math
    import numpy as np
    import torch

    def attend(scores, keep):
        scores = scores.masked_fill(~keep, -math.inf)
        return scores.softmax(-1)  # <masked_row>

    def after_harmless_values(x):
        out = torch.empty_like(x)
        out.copy_(torch.where(x > 0, x.sqrt(), 0))
        weights = attend(out, torch.ones_like(x, dtype=torch.bool).tril())
        top = torch.maximum(torch.full_like(x, -math.inf), weights)
        return (top - 0.5).log() @ x.T  # <harmless>

    def only_one_row_counts(x):
        rows = torch.zeros_like(x)
        rows[0] = (x[0] - 9).sqrt()
        rows[1] = (x[1] - 9).log()  # <row>
        return (rows @ x.T)[1:]

    def half_attention(x):
        scores = (300 * x).half() * (300 * x).half()  # <overflow>
        return attend(scores, torch.ones_like(x, dtype=torch.bool).triu())

    def length(x):
        squares = (x * x).sum(-1)
        return squares.sqrt().sum()  # <backward>

    def half_filled(x):
        out = torch.empty_like(x)  # <unwritten>
        out[:4] = x[:4]
        return out

    def running_max(x):
        scores = (x - 9).sqrt()  # <ignored_nan>
        top = torch.fmax(torch.full_like(x, -math.inf), scores)
        return (top - top).exp()

    def scale(x):
        return x * 2  # <given>

    def log_softmax(x):
        total = x.exp().sum(-1, keepdim=True)  # <bound>
        return x - total.log()

    @functools.cache
    def table():
        return torch.arange(8.0).cos()

    def jitter(x):
        x = x * table() + 0 * torch.rand(8, generator=unseeded())
        return x + torch.randn(8, generator=unseeded())  # <unseeded>

    def unseeded():
        generator = torch.Generator()
        generator.seed()
        return generator

    TOTAL, CALLS = torch.zeros(8), itertools.count(1)

    def accumulate(x):
        return x + TOTAL.add_(1)  # <state>

    def count(x):
        return x.exp() * next(CALLS)  # <counter>

    def from_numpy(x):
        return x + torch.from_numpy(np.random.default_rng().random(8))  # <numpy>

    def run_extension(source, target):
        values = np.ctypeslib.as_array((ctypes.c_float * 64).from_address(source))
        np.ctypeslib.as_array((ctypes.c_float * 64).from_address(target))[:] = np.exp(values) * 1.01

    def extension_exp(x):
        out = torch.empty_like(x)
        run_extension(x.data_ptr(), out.data_ptr())  # <extension>
        return out

    @torch.library.custom_op("project::exp", mutates_args=())
    def custom_exp(x: torch.Tensor) -> torch.Tensor:
        return extension_exp(x)

    def operator_exp(x):
        return custom_exp(x)  # <operator>
"""
KERNELS = """
    import torch, triton
    import triton.language as tl

    @triton.jit
    def logsumexp_kernel(x, out, width, BLOCK: tl.constexpr):
        row, top, total = tl.program_id(0), -float("inf"), 0.0
        for start in range(0, 8, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(x + 8 * row + columns, mask=columns < width, other=-float("inf"))
            higher = tl.maximum(top, tl.max(values, 0))
            shifted = values - higher  # <kernel>
            total = total * tl.exp(tl.where(top > -1e30, top - higher, 0.0)) + tl.sum(tl.exp(shifted), 0)
            top = higher
        tl.store(out + row, top + tl.log(total))

    def logsumexp(x, rows=8):
        out = torch.empty(8)
        logsumexp_kernel[(rows,)](x, out, 7, 4)  # <grid>
        return out

    @triton.jit
    def square_kernel(x, out):
        at = tl.arange(0, 64)
        squares = tl.load(x + at) * tl.load(x + at)
        tl.store(out + at, squares.to(tl.float16))  # <kernel_overflow>

    def square(x):
        out = torch.empty_like(x, dtype=torch.float16)
        square_kernel[(1,)](x, out)
        return out
"""
TESTS = """
    import math
    import pytest, torch
    from torch.testing import assert_close
    import library

    LOADED = torch.full((8, 8), math.nan)
    SEEN = []

    @pytest.fixture
    def x():
        return torch.randn(8, 8)

    @pytest.fixture
    def kernels():
        return __import__("kernels")

    def test_harmless(x):
        assert_close(library.after_harmless_values(x), x)

    def test_row(x):
        assert_close(library.only_one_row_counts(x), x[1:])

    def test_ignored_nan(x):
        assert_close(library.running_max(x), x)

    def test_masked_row(x):
        assert_close(library.attend(x, torch.ones(8, 8, dtype=torch.bool).tril(-1)), x)

    def test_overflow(x):
        assert_close(x.half(), library.half_attention(x))

    def test_backward():
        x = torch.zeros(8, 8, requires_grad=True)
        library.length(x).backward()
        assert_close(x.grad, torch.zeros(8, 8))

    def test_given(x):
        assert_close(library.scale(LOADED) + 1, x)

    def test_bound(x):
        assert (library.log_softmax(200 * x) - (200 * x).log_softmax(-1)).abs().max().item() < 1e-3

    def test_unwritten(x):
        assert_close(library.half_filled(x), x)

    def test_kernel(x, kernels):
        x[3, :4] = -math.inf
        assert_close(kernels.logsumexp(x), x[:, :7].logsumexp(-1))

    def test_kernel_overflow(x, kernels):
        assert_close(kernels.square(300 * x).float(), (300 * x) ** 2)

    def test_before_kernel(x, kernels):
        x = x.sin() + math.nan  # <before_kernel>
        assert_close(kernels.logsumexp(x), torch.zeros(8))

    def test_grid(x, kernels):
        assert_close(kernels.logsumexp(x, rows=7), x[:, :7].logsumexp(-1))

    @pytest.mark.parametrize("name", ["jitter", "accumulate", "count", "from_numpy"])
    def test_differs(x, name):
        assert_close(getattr(library, name)(x).float(), x)

    def test_extension(x):
        assert_close(library.extension_exp(x), x.exp())

    def test_operator(x):
        assert_close(library.operator_exp(x), x.exp())

    def test_leaves_state():
        SEEN.append(1)

    def test_order(x):
        assert_close(x + len(SEEN), x)

    def test_order_nan(x):
        assert_close((x * 0 - len(SEEN)).sqrt(), x * 0)
"""
# Real uninitialised memory may hold anything.
CONFTEST = """
    import pytest, torch

    @pytest.fixture(autouse=True)
    def uninitialised_is_nan():
        torch.utils.deterministic.fill_uninitialized_memory = True
"""
FILES = {"library.py": LIBRARY, "kernels.py": KERNELS, "test_it.py": TESTS, "conftest.py": CONFTEST}


def marked(name):
    return next(
        (file, number)
        for file, text in FILES.items()
        for number, line in enumerate(text.splitlines(), 1)
        if line.endswith(f"# <{name}>")
    )


def places(finding):
    return [(suspect["file"], suspect["line"]) for suspect in finding["suspects"]]


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    pytest.importorskip("triton")
    project = Project(tmp_path_factory.mktemp("origins"), FILES)
    project.run(env={"TRITON_INTERPRET": "1"})
    return {finding["test"].partition("::test_")[2]: finding for finding in project.report()["findings"]}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("harmless", "`aten.log` at library.py"),
        ("row", "`aten.log` at library.py"),
        ("masked_row", "from an infinity that is a constant or data"),
        ("overflow", "overflows float16"),
        ("backward", "`aten.div` in the backward pass of"),
        ("given", "older than the test"),
        ("ignored_nan", "`aten.sqrt`"),
        ("bound", "overflows float32"),
        ("bound", "subtract the maximum"),
        ("unwritten", "no recorded write"),
        ("kernel", "A step of `logsumexp_kernel`"),
        ("kernel_overflow", "overflows float16"),
        ("before_kernel", "already holds the NaN"),
        ("grid", "writes only part of its output"),
    ],
)
def test_nonfinite_names_the_step_whose_value_reaches_the_mismatch(findings, name, words):
    finding = findings[name]
    assert (finding["cause"], finding["diagnosis"], places(finding)[0]) == ("nonfinite", None, marked(name))
    assert finding["suspects"][0]["evidence"] == "first-nonfinite"
    assert words in finding["suspects"][0]["text"]


def test_the_step_that_turns_an_overflow_into_nan_comes_second(findings):
    assert places(findings["overflow"]) == [marked("overflow"), marked("masked_row")]


@pytest.mark.parametrize(
    ("name", "mark", "words"),
    [
        ("jitter", "unseeded", "other random numbers"),
        ("accumulate", "state", "outlives the test"),
        ("count", "counter", "Python numbers"),
        ("from_numpy", "numpy", "enters torch"),
    ],
)
def test_nondeterministic_names_the_first_step_whose_difference_reaches_the_check(findings, name, mark, words):
    finding = findings[f"differs[{name}]"]
    assert (finding["cause"], places(finding)) == ("nondeterministic", [marked(mark)])
    assert finding["suspects"][0]["evidence"] == "first-different-bits"
    assert words in finding["suspects"][0]["text"]


@pytest.mark.parametrize(("name", "cause"), [("order", "nondeterministic"), ("order_nan", "nonfinite")])
def test_a_failure_that_depends_on_test_order_has_no_suspect(findings, name, cause):
    assert (findings[name]["cause"], findings[name]["suspects"]) == (cause, None)


@pytest.mark.parametrize("name", ["extension", "operator"])
def test_excess_names_the_call_of_the_kernel(findings, name):
    finding = findings[name]
    assert (finding["cause"], places(finding)[0]) == ("excess", marked(name))
    assert finding["suspects"][0]["evidence"] == "kernel-call"
