"""One bare git repository for an upstream and its forks, which on GitHub share their objects too."""

import os
import subprocess
from functools import cache

_ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "Test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


def git(folder, *args, stdin=None, check=True):
    """The output as bytes, or None if git fails and `check` is off."""
    done = subprocess.run(["git", *args], cwd=folder, input=stdin, env=_ENVIRONMENT, capture_output=True)
    assert not (check and done.returncode), done.stderr.decode()
    return None if done.returncode else done.stdout


class Store:
    def __init__(self, path):
        self.path = path
        self.tips = {}
        path.mkdir()
        self._text("init", "--bare", "--template=", "--initial-branch=main")
        self.describe, self.read = cache(self._describe), cache(self._read)
        self.history, self.merges, self.changes = cache(self._history), cache(self._merges), cache(self._changes)
        self.merge_base = cache(lambda one, other: self._text("merge-base", one, other, check=False))

    def move(self, repo, branch, sha):
        self._text("update-ref", f"refs/heads/{repo}/{branch}", sha)
        self.tips[repo, branch] = sha

    def tree(self, base, files, modes=None):
        """`base` with `files` written over it. None deletes a file."""
        self._text("read-tree", base or "--empty")
        lines = []
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            blob = None if data is None else self._text("hash-object", "-w", "--stdin", stdin=data)
            mode = (modes or {}).get(name, "100644")
            lines.append(f"{mode} {blob}\t{name}\n" if blob else f"0 {'0' * 40}\t{name}\n")
        self._text("update-index", "--index-info", stdin="".join(lines).encode())
        return self._text("write-tree")

    def commit(self, tree, parents, message):
        return self._text("commit-tree", tree, *(f"-p{parent}" for parent in parents), stdin=message.encode())

    def merge(self, base, head):
        """The two sides must have changed different files."""
        self._text("read-tree", "--empty")
        self._text("read-tree", "-i", "-m", "--aggressive", self.merge_base(base, head), base, head)
        return self.commit(self._text("write-tree"), [base, head], "Merge")

    def _changes(self, old, new):
        """For each file: git's letter, and its name, or both its names."""
        return [line.split("\t") for line in self._text("diff", "--name-status", "-M", old, new).splitlines()]

    def listing(self, sha):
        return [line.split(maxsplit=4) for line in self._text("ls-tree", "-r", "-l", sha).splitlines()]

    def blob(self, sha):
        return git(self.path, "cat-file", "blob", sha)

    def blob_id(self, sha, path):
        return self._text("rev-parse", f"{sha}:{path}")

    def checkout(self, sha, folder):
        git(self.path, "clone", "--quiet", "--shared", "--no-checkout", ".", str(folder))
        git(folder, "checkout", "--quiet", "--detach", sha)
        return folder

    def _history(self, sha, count):
        """By date: each commit, followed by its parents."""
        return [line.split() for line in self._text("rev-list", "--parents", f"--max-count={count}", sha).splitlines()]

    def _merges(self, base, head):
        if self.merge_base(base, head) == base:
            return True
        return self._text("merge-tree", "--write-tree", base, head, check=False) is not None

    def _describe(self, sha):
        """The tree, the parents and the message."""
        text = self._text("show", "--no-patch", "--format=%T%n%P%n%B", sha, "--", check=False)
        if not text:
            return None
        tree, parents, message = text.split("\n", 2)
        return tree, parents.split(), message

    def _read(self, sha, path):
        return git(self.path, "cat-file", "blob", f"{sha}:{path}", check=False)

    def _text(self, *args, **options):
        output = git(self.path, *args, **options)
        return None if output is None else output.decode().strip()
