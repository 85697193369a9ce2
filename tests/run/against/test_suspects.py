"""`tolbot run --against` on one change with many edits: which alter the mathematics, and at which line."""

import pytest

from support.versions import TwoVersions, first_suspect

OPS = """
    import math

    import torch
    import torch.nn.functional as F

    from . import config
    -from .old_name import renamed
    +from .new_name import renamed

    -GAIN = 1.01
    +GAIN = 1.011  # <- module_constant


    def after_harmless_edits(x):
    -    mean = x.mean(-1, keepdim=True)
    -    var = (x - mean).pow(2).mean(-1, keepdim=True)
    -    y = (x - mean) / torch.sqrt(var + 1e-5)
    -    y = y * 0.5
    -    y = y + 0.1 * y.sin()
    -    return y.tanh() * 2
    +    mu = x.sum(-1, keepdim=True) / x.size(-1)
    +    centred = x - mu
    +    inverse = torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)
    +    h = centred * inverse / 2
    +    h = h + 0.11 * h.sin()  # <- after_harmless_edits
    +    return torch.tanh(h) + torch.tanh(h)


    def module_constant(x):
    -    y = x * GAIN
    +    y = torch.mul(x, GAIN)
        return y.cos()


    def constant_of_another_module(x):
    -    y = x.square()
    +    y = x * x
        return x / (y + config.EPS).sqrt()


    def python_arithmetic(x):
    -    rows = x.shape[0]
    +    rows = len(x)
    -    n = x.shape[1]
    +    n = x.shape[1] - 1  # <- python_arithmetic
        y = x.exp()[:rows]
    -    scale = 1 / math.sqrt(n)
    +    scale = n**-0.5
        return y * scale


    def view(x):
    -    left = x.t().t()[:, :-1]
    +    left = x[:, :-1]
    -    right = x[:, 1:]
    +    right = x[:, :-1]  # <- view
        y = x.sum()
        return left.exp() * right + y


    def removed_step(x):
    -    y = x.sigmoid()
    +    y = torch.sigmoid(x)
        z = y + 1  # <- removed_step
    -    z = z / z.sum()
        z = z * 3
    -    return z.log()
    +    return torch.log(z)


    def branch(x, causal=True):
    -    if x.ndim == 2:
    +    if x.dim() > 1:
            x = x * 2
    -    if causal:
    +    if causal and len(x) > 100:  # <- branch
            x = x.tril()
        return x.softmax(-1)


    def _resize(x, corners):
        return F.interpolate(x[None, None], scale_factor=2, mode="bilinear", align_corners=corners)


    def argument(x):
    -    y = x + x
    +    y = 2 * x
        return _resize(
            y,
    -        corners=True,
    +        corners=False,  # <- argument
        )


    -def default(x, eps=1e-2):
    +def default(x, eps=1e-3):  # <- default
    -    y = x.abs()
    +    y = torch.abs(x)
        return (y + eps).log()


    def permutation(x):
        y = x.cos()
    -    return y.roll(1, -1)
    +    return y.roll(-1, -1)  # <- permutation


    def gradient(x):
        x = x.clone().requires_grad_()
    -    y = x.sin() * 1.5
    +    y = x.sin() * 1.6  # <- gradient
    -    loss = y.sum()
    +    loss = torch.sum(y)
        loss.backward()
        return x.grad


    def only_the_gradient(x):
        x = x.clone().requires_grad_()
    -    a = x.exp()
    +    a = torch.exp(x)
    -    b = a * x
    +    b = a.detach() * x  # <- only_the_gradient
    -    loss = b.square().sum()
    +    loss = (b * b).sum()
        return torch.autograd.grad(loss, x)[0]


    def removed_return(x):
    -    y = x.clamp(min=9)
    +    y = x.clamp_min(9)
        z = y.log()  # <- removed_return
    -    if y.unique().numel() == 1:
    -        return torch.tensor(1.0)
        return (z - z.mean()).sum()


    def removed_inverse(x):
        scale = x.norm()
        y = x.sin() * scale  # <- removed_inverse
    -    y = y / scale
        z = y.cos()
    -    return z.clone()
    +    return z.contiguous() * 1


    def other_variable(x):
    -    a = x.exp() / 2
    +    a = 0.5 * x.exp()
        b = x.tanh()
    -    return b * x
    +    return a * x  # <- other_variable


    def _first_of_each(x):
    -    return torch.where(x[1:] - x[:-1])[0]
    +    return torch.where(x.diff())[0]


    def decides_only_indices(x):
        x = x.flatten().sort().values + 20
    -    if x.min() > 18:
    +    if x.max() > 18:  # <- decides_only_indices
            x = x.clamp(max=20)
        return _first_of_each(x).sum() / 7


    def removed_call(x):
        torch.manual_seed(0)
        norm = torch.nn.BatchNorm1d(16, affine=False)  # <- removed_call
    -    norm.eval()
        x = x + 1
    -    return norm(x) * 2
    +    return 2 * norm(x)


    def other_optimizer(x):
        w = torch.ones(16, requires_grad=True)
    -    optimizer = torch.optim.AdamW([w], lr=0.01, weight_decay=0.5)
    +    optimizer = torch.optim.Adam([w], lr=0.01, weight_decay=0.5)  # <- other_optimizer
        for _ in range(3):
            optimizer.zero_grad()
    -        loss = (x * w).pow(2).mean()
    +        loss = (x * w).square().sum() / 128
            loss.backward()
            optimizer.step()
        return w.detach()


    def _divergence(p, q):
    -    return (p * (p.log() - q.log())).sum(-1)
    +    return (p * (p / q).log()).sum(-1)


    def swapped_arguments(x):
        p, q = x.softmax(-1), (2 * x).softmax(-1)
    -    return _divergence(p, q)
    +    return _divergence(q, p)  # <- swapped_arguments


    def moved_statement(x):
    -    skip = x
        x = F.layer_norm(x, (16,))
    +    skip = x  # <- moved_statement
        h = F.silu(x)
    -    return skip + h
    +    return h + skip


    def _halved(total):
    -    total = total / 2
    +    total /= 2  # <- in_place
        return total


    def in_place(x):
        total = x.exp()
        half = _halved(total)
        total = total.sin()
    -    return total + half
    +    return half + total


    def through_python(x):
    -    return x / x.norm().item()
    +    return x * (1 / x.square().sum().item() ** 0.5)


    def late_in_a_loop(x):
        for step in range(12):
    -        x = x * 0.5
    +        x = x / 2
    -        x = x + min(step, 10)
    +        x = x + min(step, 9)  # <- late_in_a_loop
        return x


    def parallel_branch(x):
    -    q = x.sin()
    +    q = x.sin() * 0.25
    -    k = x.cos() + 1.0
    +    k = x.cos() + 1.1  # <- parallel_branch
    -    return q @ k.t() * 0.25
    +    return q @ k.t()


    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
    -        self.width = 16
    +        self.width = 2 * 8
    -        self.slope = 0.01
    +        self.slope = 0.02  # <- attribute

        def forward(self, x):
            return F.leaky_relu(x, self.slope) / self.width


    class Activation(torch.nn.Module):
        def __init__(self):
            super().__init__()
    -        self.act = torch.nn.GELU()
    -        self.drop = torch.nn.Dropout(0.0)
    +        self.act = torch.nn.GELU(approximate="tanh")  # <- layer
    +        self.drop = torch.nn.Dropout(p=0.0)

        def forward(self, x):
            return self.drop(self.act(x))


    def layer(x):
        return Activation()(x)


    def attribute(x):
        return torch.nn.Sequential(torch.nn.Tanh(), Block())(x)


    def below_rounding(x):
        x = x.bfloat16()
    -    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    +    y = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()  # <- below_rounding
        return y.float()


    def refactor(x):
    -    y = torch.softmax(x, -1)
    -    return (y * x).sum(-1) / 3
    +    e = torch.exp2((x - x.amax(-1, keepdim=True)) * 1.44269504)
    +    return (e * x).sum(-1) / (3 * e.sum(-1))


    def ill_conditioned(x):
        a = 1 / (torch.arange(8.0, dtype=torch.float64) + torch.arange(8)[:, None] + 1)
    -    return torch.linalg.solve(a, x.double())
    +    return torch.linalg.solve(a * 3, x.double()) * 3


    def added_downcast(x):
    -    y = x.sin() * 2
    +    y = x.sin() + x.sin()
    -    z = y.cumsum(-1)
    +    z = y.half().cumsum(-1).float()  # <- added_downcast
    -    return z.cos()
    +    return torch.cos(z)


    def removed_upcast(x):
        h = x.abs()  # <- removed_upcast
    -    h = h.float()
        h = h.exp()
    -    return (h * 2).sum(0).float()
    +    return (h + h).sum(0).float()
"""
KERNELS = """
    import torch
    import triton
    import triton.language as tl


    @triton.jit
    def _norm(X, Y, n, BLOCK: tl.constexpr):
        row = tl.program_id(0)
        columns = tl.arange(0, BLOCK)
        x = tl.load(X + row * n + columns, mask=columns < n, other=0.0)
    -    var = tl.sum(x * x) / n
    +    var = tl.sum(x * x / n)
    -    y = x / tl.sqrt(var + 1e-2)
    +    y = x / tl.sqrt(var + 2e-2)  # <- kernel
        tl.store(Y + row * n + columns, y, mask=columns < n)


    def kernel(x):
        y = torch.empty_like(x)
    -    _norm[(len(x),)](x, y, x.shape[1], BLOCK=16)
    +    _norm[(len(x),)](x, y, x.shape[1], BLOCK=32)
        return y


    @triton.jit
    def _shifted(X, Y, n, BLOCK: tl.constexpr):
    -    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    +    offsets = tl.arange(0, BLOCK) + BLOCK * tl.program_id(0)
        x = tl.exp(tl.load(X + offsets))
    -    other = (offsets + 1) % n
    +    other = (offsets + 2) % n  # <- kernel_index
        y = tl.load(X + other)
        tl.store(Y + offsets, x * y)


    def kernel_index(x):
        y = torch.empty_like(x)
        _shifted[(x.numel() // 32,)](x, y, x.numel(), BLOCK=32)
        return y


    @triton.jit
    def _sum(X, Y, rows, BLOCK: tl.constexpr):
    -    total = tl.zeros((BLOCK,), tl.float32)
    +    total = tl.zeros((BLOCK,), tl.float16)
        for row in range(rows):
    -        total += tl.load(X + row * BLOCK + tl.arange(0, BLOCK))
    +        total += tl.load(X + row * BLOCK + tl.arange(0, BLOCK)).to(tl.float16)  # <- kernel_precision
        tl.store(Y + tl.arange(0, BLOCK), total)


    def kernel_precision(x):
        y = torch.empty(x.shape[1])
        _sum[(1,)](x, y, len(x), BLOCK=x.shape[1])
        return y
"""
TESTS = """
    import pytest
    import torch

    from pkg import kernels, ops

    FUNCTIONS = {name: f for module in (ops, kernels) for name, f in vars(module).items()}


    def result(name):
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
        return FUNCTIONS[name](x.half() if name == "removed_upcast" else x)


    @pytest.mark.parametrize("name", NAMES)
    def test(name):
        torch.testing.assert_close(result(name), torch.load(f"tests/{name}.pt"), atol=1e-9, rtol=0)
"""
CHANGED = [
    *("after_harmless_edits", "module_constant", "constant_of_another_module", "python_arithmetic", "view"),
    *("removed_step", "branch", "argument", "default", "permutation", "gradient", "late_in_a_loop"),
    *("parallel_branch", "attribute", "below_rounding", "kernel", "kernel_index"),
    *("only_the_gradient", "removed_return", "removed_inverse", "other_variable", "decides_only_indices"),
    *("removed_call", "other_optimizer", "swapped_arguments", "moved_statement", "renamed", "layer", "in_place"),
]
LESS_PRECISE = ["added_downcast", "removed_upcast", "kernel_precision"]
NAMES = [*CHANGED, *LESS_PRECISE, "refactor", "ill_conditioned", "through_python"]
FILES = {
    "pkg/__init__.py": "",
    "pkg/config.py": "-EPS = 1e-2\n+EPS = 1e-3  # <- constant_of_another_module\n-NAME = 'a'\n+NAME = 'b'",
    "pkg/ops.py": OPS,
    "pkg/old_name.py": "-def renamed(x):\n-    y = x.exp()\n-    z = y.sum(0)\n-    return z * 2",
    "pkg/new_name.py": "+def renamed(x):\n+    y = x.exp()\n+    z = y.sum(0)\n+    return z * 3  # <- renamed",
    "pkg/kernels.py": KERNELS,
    "tests/test_ops.py": TESTS.replace("NAMES", repr(NAMES)),
}
SAVE = f"from tests.test_ops import *\nfor name in {NAMES}: torch.save(result(name), f'tests/{{name}}.pt')"
INTERPRETED = {"TRITON_INTERPRET": "1"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = TwoVersions(tmp_path_factory.mktemp("suspects"), FILES)
    assert project.python("-c", SAVE, env=INTERPRETED).returncode == 0
    project.change().run("--against", "HEAD", env=INTERPRETED)
    return project


@pytest.fixture(scope="module")
def findings(project):
    return {finding["test"].partition("[")[2][:-1]: finding for finding in project.report()["findings"]}


@pytest.mark.parametrize("name", CHANGED)
def test_the_first_suspect_is_the_line_that_changed_the_mathematics(project, findings, name):
    finding = findings[name]
    assert finding["against"] == {"commit": project.base, "same_math": False}, finding["message"]
    assert first_suspect(finding) == project.place(name), finding["suspects"]


@pytest.mark.parametrize("name", CHANGED)
def test_other_mathematics_gets_no_offer_against_stored_values(findings, name):
    assert not any(findings[name][offer] for offer in ("suggestion", "candidate", "edit"))


def test_a_change_below_rounding_is_withheld_for_that_reason(findings):
    assert (findings["below_rounding"]["cause"], findings["below_rounding"]["reasons"]) == (
        "unverified",
        ["changed-math"],
    )


@pytest.mark.parametrize("name", LESS_PRECISE)
def test_the_first_suspect_is_the_line_that_lost_precision(project, findings, name):
    finding = findings[name]
    assert finding["against"]["same_math"] is True, finding["message"]
    assert first_suspect(finding) == project.place(name), finding["suspects"]
    assert finding["suspects"][0]["evidence"] == "lost-precision"


def test_a_refactor_has_the_same_mathematics_and_no_suspect(findings):
    finding = findings["refactor"]
    assert (finding["against"]["same_math"], finding["suspects"]) == (True, None), finding["message"]
    assert finding["cause"] == "rounding" and finding["suggestion"]


@pytest.mark.parametrize("name", ["ill_conditioned", "through_python"])
def test_rounding_in_float64_or_in_a_python_number_is_no_change(findings, name):
    assert findings[name]["against"]["same_math"] is True


def test_a_suspect_names_its_module(findings):
    assert findings["attribute"]["suspects"][0]["module"] == "1"
