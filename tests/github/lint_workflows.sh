#!/usr/bin/env bash
# Runs actionlint and zizmor on our own workflows, and on what `tolbot init` writes for each kind of source.
set -euo pipefail
cd "$(dirname "$0")/../.."

actionlint
zizmor --offline --quiet --strict-collection .github/workflows action.yml

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
python - "$scratch" <<'PYTHON'
import sys
from pathlib import Path

from tolbot.github.api.names import ProjectNames
from tolbot.github.init import scaffold
from tolbot.github.init.install import guess_install
from tolbot.github.init.source import Source
from tolbot.github.init.workflows import Choices, render

targets = {name: scaffold.target_from(name, 2) for name in ("a100", "ascend-910b")}
sources = Source("acme/tolbot", "1" * 40), Source("https://git.example/tolbot", "1" * 40), Source()
for index, source in enumerate(sources):
    root = Path(sys.argv[1], str(index))
    (root / ".git").mkdir(parents=True)
    for project in (ProjectNames(), ProjectNames("packages/vision")):
        written = render(Choices(source, "main", guess_install(root).command, project=project, triton=bool(index)))
        list(scaffold.set_up(root, project, targets, written))
PYTHON
for project in "$scratch"/*; do
    (cd "$project" && actionlint && zizmor --offline --quiet --strict-collection .github/workflows) || exit
done
