"""Scores the installed `tolbot` on other people's Triton kernels: as they are, then with a faint fault in each.

pip install --no-deps liger-kernel==0.8.7 fla-core==0.6.2 einops
python benchmarks/kernels/score.py [PYTEST_ARGS]
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
LIGER, FLA = "liger_kernel/ops/", "fla/"
# The part that the fault is in, the file, and a pattern with its replacement.
FAULTS = {
    "rms_norm": ("forward", LIGER + "rms_norm.py", r"(mean_square \+ )eps", r"\g<1>10 * eps"),
    "fused_add_rms_norm": ("forward", LIGER + "fused_add_rms_norm.py", r"(mean_square = .*)n_cols", r"\1(n_cols - 1)"),
    "layer_norm": ("backward", LIGER + "layer_norm.py", r"(c1 = .*)n_cols", r"\1BLOCK_SIZE"),
    "group_norm": ("forward", LIGER + "group_norm.py", r"(variance \+ )tl", r"\g<1>2 * tl"),
    "poly_norm": ("forward", LIGER + "poly_norm.py", r"(mean_square_1 = .*)n_cols", r"\1(n_cols + 2)"),
    "softmax": ("forward", LIGER + "softmax.py", r'other=-float\("inf"\)', "other=0.0"),
    "swiglu": ("backward", LIGER + "swiglu.py", r"\(1 - sig_a\)", "(1.001 - sig_a)"),
    "geglu": ("forward", LIGER + "geglu.py", r"0\.044715", "0.044"),
    "relu_squared": ("backward", LIGER + "relu_squared.py", r"\* 2 \* relu_x", "* 2 * (relu_x + 1e-3 * (relu_x > 0))"),
    "rope": ("forward", LIGER + "rope.py", r"- q_tile_2 \* sin_row", "- q_tile_2 * sin_row * 1.002"),
    "cross_entropy": ("backward", LIGER + "cross_entropy.py", r"(eps = label_smoothing / )n_cols", r"\1BLOCK_SIZE"),
    "kl_div": ("forward", LIGER + "kl_div.py", r"tl\.maximum\(y_true, eps\)", "y_true + 1e-6"),
    "jsd": ("forward", LIGER + "jsd.py", r"tl\.log\(M_shifted\)", "tl.log(M_shifted + 1e-5)"),
    "l2norm": ("forward", FLA + "modules/norm/l2norm.py", r"\+ eps\)", "+ 10 * eps)"),
    "fla_layer_norm": ("forward", FLA + "modules/norm/layernorm.py", r"(b_var = .*)/ D", r"\1/ (D - 1)"),
    "hgrn": ("forward", FLA + "ops/hgrn/fused_recurrent.py", r"b_h = exp\(b_g\)", "b_h = tl.exp2(b_g * 1.44)"),
    "simple_gla": ("forward", FLA + "ops/common/fused_recurrent.py", r"b_h \* exp\(b_g\)", "b_h * tl.exp2(b_g * 1.44)"),
    "delta_rule": ("forward", FLA + "ops/delta_rule/fused_recurrent.py", r"b_v \*= b_beta", "b_v *= b_beta + 5e-4"),
    "chunk_linear_attn": ("forward", FLA + "ops/common/chunk_o.py", r"b_o = b_o \* scale", "b_o = b_o * 0.177"),
}


def findings(work, *args):
    command = ["tolbot", "run", "--device", "cpu", "--format", "json", "--", *args, *sys.argv[1:]]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True)
    if done.returncode != 1:
        sys.exit(f"{done.stderr[-2000:]}\ntolbot run: exit {done.returncode}, expected 1")
    return json.loads(done.stdout)["findings"]


def tally(title, found, is_right):
    for finding in found:
        if not is_right(finding):
            print(f"{finding['test']} -> {finding['cause']}: {finding['message'][:200]}")
    offers = sum(bool(finding["suggestion"]) for finding in found)
    print(f"{title}: {len(found)} failures, {offers} with a suggestion; {dict(Counter(f['cause'] for f in found))}")
    return offers


def main():
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        for package in ("liger_kernel", "fla"):
            shutil.copytree(find_spec(package).submodule_search_locations[0], work / package)
        shutil.copyfile(HERE / "operators.py", work / "test_operators.py")
        shutil.copyfile(HERE / "interpreted.py", work / "conftest.py")
        (work / "pytest.ini").touch()
        tally("As they are", findings(work, "test_operators.py"), lambda finding: finding["suggestion"])
        faulty = []
        for name, (part, file, pattern, replacement) in FAULTS.items():
            text, count = re.subn(pattern, replacement, (work / file).read_text())
            if not count:
                sys.exit(f"{file} has changed: `{pattern}` is not in it")
            (work / file).write_text(text)
            faulty += [f"test_operators.py::test_operator[{name}-{dtype}-{part}]" for dtype in ("float16", "float32")]
        return int(tally("With a fault", findings(work, *faulty), lambda finding: finding["cause"] == "logic") > 0)


if __name__ == "__main__":
    sys.exit(main())
