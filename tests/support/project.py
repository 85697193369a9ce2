"""A throwaway project, and the real commands run inside it."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tolbot.model.results_file import load_results

REPOSITORY = Path(__file__).parents[2]
PATIENT = "-P", Path(__file__).with_name("patient.py")


class Project:
    def __init__(self, root, files=None):
        self.root = Path(root)
        for name, text in {"pytest.ini": "[pytest]\n", **(files or {})}.items():
            self.write(name, text)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def entries(self, *entries):
        entries = [{"reason": "measured", **entry} for entry in entries]
        return self.write("tolerances.json", json.dumps({"tolbot": 1, "entries": entries}, indent=2))

    def python(self, *args, env=None, **options):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GITHUB_", "TOLBOT_"))}
        environment = {**inherited, "OMP_NUM_THREADS": "1", "COLUMNS": "200", **(env or {})}
        command = [sys.executable, *map(str, args)]
        return subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True, **options)

    def tolbot(self, *args, program=("-m", "tolbot"), **options):
        done = self.python(*program, *args, **options)
        assert "Traceback (most recent call last)" not in done.stderr, done.stderr
        return done

    def pytest(self, *args, **options):
        return self.python("-m", "pytest", "-p", "no:cacheprovider", *args, **options)

    def run(self, *args, out="results.json", **options):
        """`tolbot run` on the CPU. Returns the process and the results that it wrote."""
        done = self.tolbot("run", "--device", "cpu", "--out", out, *args, program=PATIENT, **options)
        assert (self.root / out).exists(), done.stderr
        return done, load_results(self.root / out)

    def report(self, *args):
        """The JSON report of `tolbot check`."""
        done = self.tolbot("check", *(args or ["results.json"]), "--format", "json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)
