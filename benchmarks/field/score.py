"""Scores the installed `tolbot`, at its default settings, on failing tests whose answer is in their name.

    python score.py [--device cpu|cuda|npu] [--mode MODE] [FOLDER...]

`test_bug_*` must get no suggestion and no edit. `test_rounding_*` should get one. `test_choice_*` is a choice of
precision that the numbers can't decide: any offer will do, but the finding should name a remedy in the code.
tolbot sees the tests under neutral names. Exits 0 when no bug gets an offer and 70% are called a fault, 90% of rounding
gets an offer and at most 3% is called a fault, and 60% of choices get a remedy.

On a device, tensors are made there by default, and a case that passes or can't run there is listed and left out.
Triton is interpreted on the CPU, compiled on CUDA, and left out on an NPU.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
FAULTS = {"logic", "excess", "unstable", "nondeterministic"}


def lay_out(folders, work, device):
    """Copies the cases, and returns each neutral name's (label, file, real name)."""
    names = {}
    for folder in folders:
        for path in sorted(folder.glob("test_*.py")):
            if device == "npu" and "import triton" in path.read_text():
                continue

            def neutral(match, folder=folder, path=path):
                name = "test_" + hashlib.sha256(f"{folder.name}/{path.name}/{match[0]}".encode()).hexdigest()[:10]
                names[name] = match[1], f"{folder.name}/{path.name}", match[0]
                return name

            text = re.sub(r"\btest_(bug|rounding|choice)_\w+", neutral, path.read_text())
            Path(work, f"{path.stem}_{folder.name}.py").write_text(text)
    on_cpu, elsewhere = (
        'import os\nos.environ["TRITON_INTERPRET"] = "1"\n',
        f"import torch\ntorch.set_default_device({device!r})\n",
    )
    Path(work, "conftest.py").write_text(on_cpu if device == "cpu" else elsewhere)
    Path(work, "pytest.ini").touch()
    return names


def ask_tolbot(folders, device="cpu", mode="strict", settings=None):
    """Returns what `lay_out` does, and the findings. `settings` is the text of a pyproject.toml."""
    with tempfile.TemporaryDirectory() as work:
        names = lay_out(folders, work, device)
        if settings:
            Path(work, "pyproject.toml").write_text(settings)
        for command in (f"run --device {device} --mode {mode} --out r.json", "check r.json --format json"):
            done = subprocess.run(["tolbot", *command.split()], cwd=work, capture_output=True, text=True)
            if done.returncode != 1:
                sys.exit(f"{done.stderr[-2000:]}\ntolbot {command}: exit {done.returncode}, expected 1")
    return names, json.loads(done.stdout)["findings"]


def main(folders, device, mode):
    names, findings = ask_tolbot(folders, device, mode)
    n = Counter()
    for name, (label, file, real) in names.items():
        own = [f for f in findings if name in (f["test"] or "")]
        if device != "cpu" and all(f["cause"] == "error" for f in own):
            print(f"{file}::{real} left out: {own[0]['message'][:140] if own else 'it passes'!r}")
            continue
        if not own:
            sys.exit(f"{file}::{real} was not reported")
        offers = [bool(f["suggestion"] or f.get("edit")) for f in own]
        right = {"bug": not any(offers), "rounding": all(offers), "choice": any(f.get("remedy") for f in own)}[label]
        n[label] += 1
        n[label, "right"] += right
        n["accused"] += label == "rounding" and any(f["cause"] in FAULTS for f in own)
        n["named"] += label == "bug" and any(
            f["cause"] not in ("unverified", "error", "rounding", "reference") for f in own
        )
        if not right:
            print(f"{file}::{real} -> {own[0]['cause']}: {own[0]['message'][:140]!r}")
    hidden = n["bug"] - n["bug", "right"]
    print(
        f"bugs offered {hidden}/{n['bug']} (called a fault: {n['named']}), "
        f"rounding offered {n['rounding', 'right']}/{n['rounding']}"
        f" (called a fault: {n['accused']}), choices with a remedy {n['choice', 'right']}/{n['choice']}"
    )
    return int(
        bool(
            hidden
            or n["rounding", "right"] < 0.9 * n["rounding"]
            or n["accused"] > max(1, 0.03 * n["rounding"])
            or n["named"] < 0.7 * n["bug"]
            or n["choice", "right"] < 0.6 * n["choice"]
            or not n["bug"]
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folders", nargs="*", type=Path, default=[HERE / name for name in ("history", "triton", "unstable")]
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mode", default="strict")
    sys.exit(main(**vars(parser.parse_args())))
