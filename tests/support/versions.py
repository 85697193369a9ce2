"""A throwaway repository whose files are written once for two versions: the base and a change."""

import re
import subprocess
import textwrap

from support.project import Project


class TwoVersions(Project):
    """A line that starts with `-` is the base's alone, and one with `+` the change's. `# <- name` marks a line."""

    def __init__(self, root, files):
        self.texts = {name: textwrap.dedent(text).lstrip("\n") for name, text in files.items()}
        super().__init__(root, {".gitignore": "__pycache__\n.pytest_cache\n*.json\n*.log\n"})
        self._write_version("-")
        self.git("init", "-q", "-b", "main")
        self.base = self.commit()

    def change(self):
        """Writes the change into the checkout, and leaves it uncommitted."""
        self._write_version("+")
        return self

    def commit(self):
        self.git("add", "-A")
        self.git("-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-q", "--allow-empty", "-m", "Edit")
        return self.git("rev-parse", "HEAD")

    def git(self, *args):
        return subprocess.run(["git", *args], cwd=self.root, check=True, capture_output=True, text=True).stdout.strip()

    def place(self, mark):
        """The file and the line of the change that has this mark."""
        places = [
            (name, number)
            for name in self.texts
            for number, line in enumerate(self._lines(name, "+"), 1)
            if re.search(rf"# <- {re.escape(mark)}$", line)
        ]
        assert len(places) == 1, (mark, places)
        return places[0]

    def _lines(self, name, sign):
        lines = self.texts[name].splitlines()
        return [line[1:] if line[:1] == sign else line for line in lines if line[:1] != "+-"[sign == "+"]]

    def _write_version(self, sign):
        for name, text in self.texts.items():
            path, lines = self.root / name, self._lines(name, sign)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines))
            if text and not lines:
                path.unlink()


def first_suspect(finding):
    return next(((suspect["file"], suspect["line"]) for suspect in finding["suspects"] or ()), None)
