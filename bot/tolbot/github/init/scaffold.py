"""Writes the files that set a repository up."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from tolbot.github.api.names import HOSTED, SELF_HOSTED, ProjectNames
from tolbot.model import files, settings
from tolbot.model.errors import InputError
from tolbot.model.setting_values import MODE_SUFFIXES, implied_device_and_mode
from tolbot.model.settings import Target, TargetName
from tolbot.model.tolerances import FILE_NAME, Tolerances
from tolbot.model.tolerances_file import dump_tolerances

CODEOWNERS_HINT = """\
# Anyone with write access can change what tolbot trusts. To have these files reviewed, put a team in place of
# OWNER, remove the # signs, and require review from code owners on the default branch.
# /{tolerances} OWNER
# /{settings} OWNER
# /.github/ OWNER
"""


def target_from(name: str, shards: int) -> Target:
    """Returns a new target, with the device, mode and runner labels that its name implies."""
    try:
        msgspec.convert(name, TargetName)
    except msgspec.ValidationError:
        raise InputError(f"--target: {name!r} is not a name. Use up to 64 letters, digits, `-`, `_` and `.`.") from None
    suffix = next((suffix for suffix in MODE_SUFFIXES if name.endswith(suffix)), "")
    device, mode = implied_device_and_mode(name)
    if mode and device != "auto" and (device == "cpu") != (mode == "emulated-tf32"):
        corrected = name.removesuffix(suffix) + ("-emulated-tf32" if device == "cpu" else "-tf32")
        raise InputError(f"--target {name}: TF32 is emulated on a CPU, and nowhere else. Use {corrected}.")
    labels = [HOSTED] if device == "cpu" else [SELF_HOSTED, name.removesuffix(suffix)]
    fields = {"device": device, "mode": mode or "strict", "shards": shards, "runs-on": labels}
    return msgspec.convert(fields, Target)


def set_up(
    root: Path, project: ProjectNames, targets: Mapping[str, Target], generated: Mapping[str, str]
) -> Iterator[str]:
    """Writes the files that are absent, and yields a line on each. `pyproject.toml` is only ever appended to."""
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
    # These files have other valid locations, and a new file would take precedence over one that is there.
    other_locations = {
        ".github/CODEOWNERS": ("CODEOWNERS", "docs/CODEOWNERS"),
        ".github/actionlint.yaml": (".github/actionlint.yml",),
    }
    for name, text in wanted.items():
        present = [n for n in (name, *other_locations.get(name, ())) if (root / n).exists() or (root / n).is_symlink()]
        if not present:
            files.write_atomically(root / name, text.encode())
            yield f"Wrote {name}."
        elif name in generated and not has_content(root / name, text):
            yield f"Kept {name}, which differs from what tolbot would write. `tolbot init --update` shows how."
        elif name in other_locations and not has_content(root / name, text):
            yield f"Kept {present[0]}. Consider adding:\n{text.rstrip()}"
        else:
            yield f"Kept {name}."


def has_content(path: Path, text: str) -> bool:
    return path.is_file() and read_unix(path) == text


def _add_targets(root: Path, file: str, targets: Mapping[str, Target]) -> str:
    """Appends the targets to pyproject.toml if it then still parses, and returns a line that says what was done."""
    path = root / file
    tables = "\n".join(_target_table(name, target) for name, target in targets.items())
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


def _target_table(name: str, target: Target) -> str:
    # Only the settings that every release knows, since the workflows may pin an older one, which refuses others.
    fields = msgspec.to_builtins(target)
    lines = (f"{key} = {json.dumps(fields[key])}\n" for key in ("device", "mode", "shards", "runs-on"))
    return f"[tool.tolbot.targets.{json.dumps(name) if '.' in name else name}]\n{''.join(lines)}"


def read(path: Path) -> str:
    return files.decode(files.read_bytes(path, settings.MAX_BYTES), str(path))


def read_unix(path: Path) -> str:
    """Reads a file with Unix line ends, since git may have given it others."""
    return read(path).replace("\r\n", "\n")
