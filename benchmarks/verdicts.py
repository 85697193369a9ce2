"""Compares each benchmark case's cause, reasons and tolerance with those saved in `verdicts.tsv`.

    python benchmarks/verdicts.py [--save] [SET...]

Run it around a change that should alter no verdict. It prints the lines that differ, and exits 1 if there are any.
Another CPU or torch release rounds differently, so there, save the verdicts before you make the change.
"""

import argparse
import difflib
import json
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent
SAVED = HERE / "verdicts.tsv"
SYNTHETIC = ("cases", "cases/more", "cases/third")
FIELD = sorted(f"field/{folder.name}" for folder in (HERE / "field").iterdir() if any(folder.glob("test_*.py")))
NO_TIME_LIMIT = "[tool.tolbot]\ndiagnose-seconds = 86400\ndiagnose-test-seconds = 86400\n"


def field_findings(name):
    names, findings = runpy.run_path(str(HERE / "field/score.py"))["ask_tolbot"]([HERE / name], settings=NO_TIME_LIMIT)
    return [(real, one) for neutral, (_, _, real) in names.items() for one in findings if neutral in one["test"]]


def synthetic_findings(name):
    sys.path.insert(0, str(HERE / "cases"))
    scorer = runpy.run_path(str(HERE / "cases/score.py"))
    labels = json.loads((HERE / name / "labels.json").read_text())
    cases = [case for case in scorer["all_cases"](scorer["load_families"](HERE / name)) if case.id in labels]
    return scorer["ask_tolbot"](HERE / name, sorted(cases, key=lambda case: case.id)).items()


def offer(finding):
    if finding["edit"]:
        return f"edit {finding['edit']['new']}"
    for kind in ("suggestion", "candidate"):
        if entry := finding[kind]:
            return " ".join([kind, *(f"{key}={entry[key]}" for key in ("atol", "rtol", "multiplier") if key in entry)])
    return "none"


def verdicts(name):
    findings = synthetic_findings(name) if name in SYNTHETIC else field_findings(name)
    rows = ((name, case, one["cause"], ",".join(one["reasons"]) or "-", offer(one)) for case, one in findings)
    return sorted("\t".join(row) for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*SYNTHETIC, *FIELD], metavar="SET", help="such as field/blind")
    parser.add_argument("--save", action="store_true", help="write the verdicts into verdicts.tsv")
    args = parser.parse_args()
    if unknown := sorted(set(args.sets) - {*SYNTHETIC, *FIELD}):
        parser.error(f"there is no set {unknown[0]}. Choose from {', '.join([*SYNTHETIC, *FIELD])}.")
    measured = [line for name in args.sets for line in verdicts(name)]
    saved = SAVED.read_text().splitlines() if SAVED.exists() else []
    now = sorted([*measured, *(line for line in saved if line.partition("\t")[0] not in args.sets)])
    if args.save:
        SAVED.write_text("".join(f"{line}\n" for line in now))
        return 0
    changes = list(difflib.unified_diff(saved, now, "saved", "now", n=0, lineterm=""))
    print("\n".join(changes) or f"All {len(measured):,} verdicts are as saved.")
    return int(bool(changes))


if __name__ == "__main__":
    sys.exit(main())
