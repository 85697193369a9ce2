"""The files that set a repository up."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from tolbot.github.api.names import HOSTED, SELF_HOSTED, ProjectNames
from tolbot.github.init.source import ask_git
from tolbot.github.init.workflows import OLDEST_PYTHON
from tolbot.model import files, settings
from tolbot.model.errors import InputError
from tolbot.model.setting_values import MODE_SUFFIXES, implied_by
from tolbot.model.settings import Target, TargetName
from tolbot.model.tolerances import FILE_NAME, Tolerances
from tolbot.model.tolerances_file import dump_tolerances

PYTHONS = (OLDEST_PYTHON, "3.12", "3.13", "3.14", "3.15")
CODEOWNERS_HINT = """\
# Anyone with write access can change what tolbot trusts. To have these files reviewed, put a team in place of
# OWNER, remove the # signs, and require review from code owners on the default branch.
# /{tolerances} OWNER
# /{settings} OWNER
# /.github/ OWNER
"""


def target_from(name: str, shards: int) -> Target:
    try:
        msgspec.convert(name, TargetName)
    except msgspec.ValidationError:
        raise InputError(f"--target: {name!r} is not a name. Use up to 64 letters, digits, `-`, `_` and `.`.") from None
    suffix = next((suffix for suffix in MODE_SUFFIXES if name.endswith(suffix)), "")
    device, mode = implied_by(name)
    if mode and device != "auto" and (device == "cpu") != (mode == "emulated-tf32"):
        right = name.removesuffix(suffix) + ("-emulated-tf32" if device == "cpu" else "-tf32")
        raise InputError(f"--target {name}: TF32 is emulated on a CPU, and nowhere else. Use {right}.")
    labels = [HOSTED] if device == "cpu" else [SELF_HOSTED, name.removesuffix(suffix)]
    fields = {"device": device, "mode": mode or "strict", "shards": shards, "runs-on": labels}
    return msgspec.convert(fields, Target)


def default_branch(root: Path) -> str:
    if remote := ask_git(str(root), "symbolic-ref", "--short", "refs/remotes/origin/HEAD"):
        return remote.removeprefix("origin/")
    usual = (name for name in ("main", "master") if ask_git(str(root), "rev-parse", "--verify", f"refs/heads/{name}"))
    return next(usual, None) or ask_git(str(root), "symbolic-ref", "--short", "HEAD") or "main"


def install_command(root: Path) -> str:
    """A guess from the project's files. `--install` replaces it."""
    arguments = ["--requirement requirements.txt"] if (root / "requirements.txt").is_file() else []
    if _tables(root).keys() & {"project", "build-system"} or (root / "setup.py").is_file():
        arguments.append("--editable .")
    return f"python -m pip install --quiet {' '.join(arguments)}" if arguments else 'echo "Nothing to install"'


def python_for(root: Path) -> str:
    """The oldest that both tolbot and the project's `requires-python` allow, since torch comes late to the newest."""
    table = _tables(root).get("project")
    wanted = str(table.get("requires-python", "")) if isinstance(table, dict) else ""
    place = f"{root / 'pyproject.toml'} ([project] requires-python)"
    try:
        allowed = SpecifierSet(wanted)
    except InvalidSpecifier:
        raise InputError(f"{place}: {wanted[:80]!r} is not a range of versions. Correct it.") from None
    for minor in PYTHONS:
        if f"{minor}.99" in allowed:  # setup-python takes the newest patch.
            return minor
        if exact := next((f"{minor}.{patch}" for patch in range(99) if f"{minor}.{patch}" in allowed), None):
            return exact
    raise InputError(f"{place}: allows none of {', '.join(PYTHONS)}, and tolbot runs in the tests' Python. Widen it.")


def set_up(
    root: Path, project: ProjectNames, targets: Mapping[str, Target], generated: Mapping[str, str]
) -> Iterator[str]:
    """Writes what is absent, and says what it did. `pyproject.toml` is only ever added to."""
    known = settings.load_settings(root / project.folder).targets
    new = {name: target for name, target in targets.items() if name not in known}
    pyproject = project.path("pyproject.toml")
    yield _add_targets(root, pyproject, new) if new else f"Kept {pyproject}: it has these targets."
    labels = sorted(
        {label for target in {**targets, **known}.values() for label in target.runs_on} - {HOSTED, SELF_HOSTED}
    )
    wanted = {
        **generated,
        project.path(FILE_NAME): dump_tolerances(Tolerances()).decode(),
        ".github/actionlint.yaml": f"self-hosted-runner:\n  labels: {json.dumps(labels)}\n",
        ".github/CODEOWNERS": CODEOWNERS_HINT.format(tolerances=project.path(FILE_NAME), settings=pyproject),
    }
    # A new file in the first place would hide an existing one in the others.
    elsewhere = {
        ".github/CODEOWNERS": ("CODEOWNERS", "docs/CODEOWNERS"),
        ".github/actionlint.yaml": (".github/actionlint.yml",),
    }
    for name, text in wanted.items():
        present = [n for n in (name, *elsewhere.get(name, ())) if (root / n).exists() or (root / n).is_symlink()]
        if not present:
            files.write_atomically(root / name, text.encode())
            yield f"Wrote {name}."
        elif name in generated and not holds(root / name, text):
            yield f"Kept {name}, which differs from what tolbot would write. `tolbot init --update` shows how."
        elif name in elsewhere and not holds(root / name, text):
            yield f"Kept {present[0]}. Consider adding:\n{text.rstrip()}"
        else:
            yield f"Kept {name}."


def holds(path: Path, text: str) -> bool:
    return path.is_file() and read(path) == text


def _add_targets(root: Path, file: str, targets: Mapping[str, Target]) -> str:
    path = root / file
    tables = "\n".join(_table(name, target) for name, target in targets.items())
    before = files.read_bytes(path, settings.MAX_BYTES) if path.exists() else b""
    addition = "" if not before else "\n" if before.endswith(b"\n") else "\n\n"
    after = before + (addition + tables).replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
    try:
        added = targets.keys() <= settings.parse_settings(after).targets.keys()
    except InputError:
        added = False
    if not added:
        return f"Kept {file}, to which a table can't be appended. Add these targets yourself:\n{tables}"
    files.write_atomically(path, after)
    return f"Added {', '.join(targets)} to {file}."


def _table(name: str, target: Target) -> str:
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in msgspec.to_builtins(target).items() if value)
    return f"[tool.tolbot.targets.{json.dumps(name) if '.' in name else name}]\n{''.join(lines)}"


def _tables(root: Path) -> dict[str, object]:
    path = root / "pyproject.toml"
    return tomllib.loads(read(path)) if path.is_file() else {}


def read(path: Path) -> str:
    return files.decode(files.read_bytes(path, settings.MAX_BYTES), str(path))
