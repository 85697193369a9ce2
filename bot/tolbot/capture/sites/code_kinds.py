"""Distinguishes test code from library code."""

import re
import sysconfig
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

from tolbot.model.test_code import is_named_in_helpers, is_named_like_test_code
from tolbot.tensors.internals.import_hooks import HOOK_FILE

_COMPARATOR_MODULE = re.compile(
    r"tolbot(\..*)?|torch\.(testing\._comparison|_tensor|_ops|overrides|_compile|utils\._device)"
    r"|numpy\.(_?core\.numeric|testing\..*)"
)
_WRAPPER_MODULE = re.compile(
    r"contextlib|functools|unittest\.mock|torch\.(utils\._contextlib|amp\.autocast_mode|utils\._pytree)"
)
INSTALLED = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_CHILD = "multiprocessing.process"
_OVERRIDES = ("__torch_function__", "__torch_dispatch__", "__array_function__")


class CodeKind(Enum):
    TEST = auto()
    LIBRARY = auto()
    COMPARATOR = auto()
    WRAPPER = auto()  # Passes a call through unchanged, as `torch.no_grad()` does.
    RUNNER = auto()


class CodeKinds:
    """Classifies frames and files by their `CodeKind`, using their names and the `helpers` setting."""

    def __init__(self, root: Path, helpers: Sequence[str]) -> None:
        self.root = root
        self._helpers = helpers
        self._test_files: set[str] = set()
        self._known: dict[str, CodeKind] = {HOOK_FILE: CodeKind.COMPARATOR}
        self._declared: dict[tuple[str, int], CodeKind] = {}
        self.relative = cache(self._relative)

    def declare(self, code: CodeType, kind: CodeKind) -> None:
        """Sets the kind of one function and those nested in it, whatever the rest of its file is."""
        self._declared[code.co_filename, code.co_firstlineno] = kind
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.declare(constant, kind)

    def is_declared(self, code: CodeType) -> bool:
        return (code.co_filename, code.co_firstlineno) in self._declared

    def is_test_file(self, filename: str) -> bool:
        return self._known.get(filename) is CodeKind.TEST or filename in self._test_files

    def add_test_file(self, filename: str) -> None:
        if filename not in self._test_files:
            self._test_files.add(filename)
            self._known.pop(filename, None)

    def of(self, frame: FrameType) -> CodeKind:
        code = frame.f_code
        if code.co_name in _OVERRIDES:
            return CodeKind.COMPARATOR
        kind = self._declared.get((code.co_filename, code.co_firstlineno))
        kind = kind or self._of_file(code.co_filename, frame.f_globals.get("__name__"))
        if kind is CodeKind.TEST and code.co_name == "assertEqual" and _in_torch(frame):
            return CodeKind.COMPARATOR
        return kind

    def is_helper(self, filename: str, module: str) -> bool:
        """Returns whether a module is the project's test code. It sees every import, so most are rejected by name."""
        path = filename.rpartition("-packages")[2]
        plausible = self._helpers or "test" in path or "helper" in path or "assert" in path
        return bool(plausible) and not module.startswith("torch.") and self._of_file(filename, module) is CodeKind.TEST

    def _of_file(self, filename: str, module: object) -> CodeKind:
        if filename not in self._known:
            self._known[filename] = self._classify(filename, module)
        return self._known[filename]

    def _relative(self, filename: str) -> str:
        """Returns the path for reports: relative to the project's root, or starting at the installed package's name."""
        installed = INSTALLED.split(filename)
        path = Path(installed[-1])
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def _classify(self, filename: str, module: object) -> CodeKind:
        name = module if isinstance(module, str) else ""
        if name.startswith(("_pytest.", "pluggy.")):
            return CodeKind.RUNNER
        if _COMPARATOR_MODULE.fullmatch(name):
            return CodeKind.COMPARATOR
        if _WRAPPER_MODULE.fullmatch(name):
            return CodeKind.WRAPPER
        return CodeKind.TEST if filename in self._test_files or self._is_test_code(filename, name) else CodeKind.LIBRARY

    def _is_test_code(self, filename: str, module: str) -> bool:
        path = Path(self.relative(filename))
        if is_named_in_helpers(path, module, self._helpers):
            return True
        if path.is_absolute() and path.is_relative_to(sysconfig.get_path("stdlib")):
            return False
        folders = module.split(".")[:-1] if path.is_absolute() else path.parts[:-1] or (self.root.name,)
        return is_named_like_test_code(path.stem, folders, module)


def is_stdlib_or_pytest(filename: str) -> bool:
    """Returns whether the file belongs to the standard library or pytest, which cannot be a project's helpers."""
    *installed, path = INSTALLED.split(filename)
    if installed:
        return Path(path).parts[0] in ("_pytest", "pluggy")
    return filename.startswith("<frozen ") or Path(filename).is_relative_to(sysconfig.get_path("stdlib"))


def starts_test_body(frame: FrameType) -> bool:
    """Returns whether the frame is hypothesis or the start of a child process, where a stack walk must stop.

    Some of hypothesis's wrappers pose as the test's own file.
    """
    return str(frame.f_globals.get("__name__")).startswith(("hypothesis.", "hypothesis_temporary_module", _CHILD))


def _in_torch(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("torch.testing.")
