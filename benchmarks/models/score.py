"""Runs the installed `tolbot` on three pretrained models, which it downloads. Needs `transformers`.

    python benchmarks/models/score.py [-k EXPRESSION]

Prints each finding, then the CPU time beside plain pytest's. Exits 0 if each model as it is gets a suggestion, and each
changed one gets none and names its layer.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pretrained_cases import LAYERS


def cpu_seconds(command, work):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=work, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(args):
    with tempfile.TemporaryDirectory() as work:
        shutil.copytree(Path(__file__).parent, work, dirs_exist_ok=True)
        Path(work, "pytest.ini").write_text("[pytest]\npython_files = *_cases.py\n")
        # A CPU without bfloat16 instructions needs more than the default for GPT-2.
        Path(work, "pyproject.toml").write_text("[tool.tolbot]\ndiagnose-seconds = 3600\ndiagnose-test-seconds = 900\n")
        plain = cpu_seconds(["pytest", *args], work)
        watched = cpu_seconds(["tolbot", "run", "--device", "cpu", "--out", "r.json", "--", *args], work)
        report = subprocess.run(["tolbot", "check", "r.json", "--format", "json"], cwd=work, capture_output=True)
    report = json.loads(report.stdout)
    wrong = report["counts"]["tests"] - len(report["findings"])
    for finding in report["findings"]:
        name, change = finding["test"].rstrip("]").partition("[")[2].split("-")
        module, offer = (finding["parts_at"] or {}).get("module"), finding["suggestion"]
        wrong += not offer if change == "none" else bool(offer) or module != LAYERS[name]
        print(name, change, finding["cause"], f"atol {offer['atol']}" if offer else module or finding["message"])
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{watched:.0f} s against {plain:.1f} s: {watched / plain:.1f} times. Largest process: {peak:.1f} GiB")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
