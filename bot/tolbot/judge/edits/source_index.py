"""Finds where a project's test code mentions a name. It may find too many mentions, which only prevents an edit."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from tolbot.judge.edits.python_source import PythonSource, UnreadableError, is_project_python

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Reads a path relative to pytest's root folder. Returns None unless it is a regular file of the project, not a link.
ReadFile = Callable[[str], bytes | None]
# What these modules define can be used in a file that doesn't name them.
_SEEN_BY_ALL = ("conftest", "__init__")
# The attributes through which pytest hands out a test's parameters by name.
_LOOKS_PARAMETERS_UP = ("callspec", "funcargs", "getfixturevalue")


class UnreadableFileError(Exception):
    """A file that is needed cannot be read. The text is a sentence without its full stop."""


class Module:
    """An index of one Python file's functions, imports and variables."""

    def __init__(self, path: str, source: PythonSource) -> None:
        self.path, self.source, self.parents = path, source, source.parents
        self.functions: dict[str, list[Function]] = defaultdict(list)
        # Every word in its import statements and `pytest_plugins`, including `*`.
        self.imports: set[str] = set()
        # For each imported name, the words of the import that binds it.
        self.bound: dict[str, set[str]] = defaultdict(set)
        # The original name behind each `import ... as`.
        self.aliases: dict[str, str] = {}
        # The names of its classes, by each word of their bases. `B = A` counts as a subclass of `A`.
        self.subclasses: dict[str, set[str]] = defaultdict(set)
        # The mentions of each name other than as a variable: attributes, `getattr` strings and `import ... as`.
        self.indirect: dict[str, list[ast.AST]] = defaultdict(list)
        # The strings that hold each word, other than docstrings. pytest evaluates a mark's condition, for example.
        self.strings: dict[str, list[ast.Constant]] = defaultdict(list)
        # The calls that can read a variable without naming it, such as `eval` and `locals`.
        self.reflections: list[ast.Call] = []
        # For each line, the first line of its statement.
        self.statement: dict[int, int] = {}
        self._owners: dict[ast.AST, Function | ast.Lambda | None] = {}
        self._locals: set[tuple[ast.AST | None, str]] = set()
        self._reads: dict[tuple[ast.AST | None, str], list[ast.Name]] = defaultdict(list)
        for node, parent in self.parents.items():  # Outer nodes come first.
            is_outside_body = isinstance(node, ast.arguments) or node in getattr(parent, "decorator_list", ())
            inside = parent if isinstance(parent, Function | ast.Lambda) and not is_outside_body else None
            self._owners[node] = inside or self._owners.get(parent)
            self._index(node, parent)
        declared = (node for node in self.parents if isinstance(node, ast.Global | ast.Nonlocal))
        self._locals -= {(self.enclosing_function(node), name) for node in declared for name in node.names}
        for node, parent in self.parents.items():
            if isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Load) or isinstance(parent, ast.AugAssign)):
                self._reads[self.scope(node), node.id].append(node)

    def _index(self, node: ast.AST, parent: ast.AST) -> None:
        if isinstance(node, ast.stmt):
            self.statement |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), node.lineno)
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.functions[node.name].append(node)
            case ast.ClassDef(name, bases):
                for word in re.findall(r"\w+", " ".join(map(ast.unparse, bases))):
                    self.subclasses[word].add(name)
            case ast.arg(name):
                self._locals.add((self.parents[parent], name))
            case ast.Name(name, ast.Store()) if not any(type(n) is ast.comprehension for n in self.ancestors(node)):
                self._locals.add((self.enclosing_function(node), name))
            case ast.alias(name, other):
                words = {*name.split("."), *(getattr(parent, "module", None) or "").split(".")}
                self.imports |= words
                self.bound[other or name.partition(".")[0]] |= words
                self.indirect[name] += [node] if other else []
                self.aliases |= {other: name} if other else {}
            case ast.Assign([ast.Name("pytest_plugins")]) | ast.AnnAssign(ast.Name("pytest_plugins")):
                self.imports.update(re.findall(r"\w+", ast.unparse(node)))
            case ast.Assign([ast.Name(alias)], ast.Name(name) | ast.Attribute(_, name)):
                self.subclasses[name].add(alias)
            case ast.Attribute(_, name):
                self.indirect[name].append(node)
            case ast.Constant(str(text)) if not isinstance(parent, ast.Expr):
                if callee(parent).endswith("attr") or callee(getattr(parent, "value", node)):
                    self.indirect[text].append(node)
                for word in set(re.findall(r"\w+", text)):
                    self.strings[word].append(node)
            case ast.Call(ast.Name("eval" | "exec")) | ast.Call(ast.Name("locals" | "globals" | "vars"), []):
                self.reflections.append(node)

    def enclosing_function(self, node: ast.AST) -> Function | ast.Lambda | None:
        """Returns the function whose body contains the node, or None."""
        return self._owners[node]

    def scope(self, name: ast.Name) -> Function | ast.Lambda | None:
        """Returns the function to which the variable is local, or None for a global."""
        function = self.enclosing_function(name)
        while function and (function, name.id) not in self._locals:
            function = self.enclosing_function(function)
        return function

    def reads(self, scope: ast.AST | None, name: str) -> list[ast.Name]:
        """Returns the reads of a variable. A `scope` of None means a global."""
        return self._reads.get((scope, name), [])

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the nodes that contain this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def classes(self, function: Function) -> list[str]:
        """Returns the names of the classes that contain the function, outermost first."""
        return [node.name for node in self.ancestors(function) if isinstance(node, ast.ClassDef)][::-1]

    def is_method(self, function: Function) -> bool:
        scopes = (node for node in self.ancestors(function) if isinstance(node, ast.ClassDef | Function))
        return isinstance(next(scopes, None), ast.ClassDef)

    @cached_property
    def parameters_taken(self) -> set[str]:
        """The names of the tests' parameters that the file's fixtures take, or that its functions may look up."""
        functions = (function for named in self.functions.values() for function in named)
        fixtures = [f for f in functions if any("fixture" in ast.unparse(mark) for mark in f.decorator_list)]
        lookups = (node for name in _LOOKS_PARAMETERS_UP for node in self.indirect.get(name, ()))
        readers = {*fixtures, *filter(None, map(self.enclosing_function, lookups))}
        constants = (node.value for reader in readers for node in ast.walk(reader) if isinstance(node, ast.Constant))
        arguments = {node.arg for fixture in fixtures for node in ast.walk(fixture) if isinstance(node, ast.arg)}
        return arguments | {value for value in constants if isinstance(value, str)}


class Place(NamedTuple):
    """A node in a file's syntax tree."""

    module: Module
    node: ast.AST

    @property
    def line(self) -> int:
        return getattr(self.node, "lineno", 0)

    def __str__(self) -> str:
        return f"{self.module.path}:{self.line}"


class SourceIndex:
    """An index of the project's test code, which reads a file only once it is needed.

    `files` lists all of the project's files, and `known` are those that the results name. `support` are those
    that served the run from outside the suite, as in `SuiteCollection`.
    """

    def __init__(
        self, read: ReadFile, files: Callable[[], Iterable[str]], known: Iterable[str], support: Iterable[str]
    ) -> None:
        self._files, self._known = cache(lambda: list(filter(is_project_python, files()))), set(known)
        self._support_endings = tuple(f"/{file}" for file in support)
        self._read = cache(lambda file: read(file) if is_project_python(file) else None)
        self._parsed, self._words, self._importers = (
            cache(self._parse),
            cache(self._words_in),
            cache(self._transitive_importers),
        )
        self.imported, self.elsewhere = cache(self._imported), cache(self._elsewhere)
        self.modules_named_by = cache(self._modules_named_by)

    def module(self, file: str) -> Module:
        """Returns the parsed file, or raises `UnreadableFileError`."""
        if isinstance(parsed := self._parsed(file), str):
            raise UnreadableFileError(f"{file[:200]} {parsed}")
        return parsed

    def may_import(self, importer: str, file: str) -> bool:
        """Returns whether `importer` mentions the module name of `file`, or cannot be read."""
        return self._read(importer) is None or stem(file) in self._words(importer)

    def _elsewhere(self, file: str, name: str) -> list[Place]:
        """Returns the mentions of a name in the other files that may import this one, directly or not."""
        places = []
        for module in self.importers(file, name):
            names = module.reads(None, name) if not module.imports.isdisjoint((name, "*")) else []
            places += [Place(module, node) for node in (*names, *module.indirect.get(name, ()))]
        return places

    def importers(self, file: str, name: str) -> list[Module]:
        """Returns the other files that may import this one and that have the name in their text."""
        return [
            self.module(other)
            for other in sorted(self._importers(file) & self._files_by_word.get(name, set()) - {file})
        ]

    def _imported(self, module: Module) -> list[Module]:
        """Returns the conftest files above it, the support files, and the test code that any of these imports."""
        above = (
            f for f in self._test_code if stem(f) == "conftest" and module.path.startswith(f[: -len("conftest.py")])
        )
        return [other for other in self._with_imports({module.path, *above, *self._support}) if other is not module]

    def _modules_named_by(self, words: frozenset[str]) -> list[Module]:
        """Returns the test code that an import statement with these words may load."""
        return self._with_imports(self._files_named(words))

    def modules_collecting(self, file: str, name: str) -> Iterator[tuple[Module, str]]:
        """Yields each file and name under which pytest may collect this test or class again, or a subclass of it."""
        names, pending, starred = {name}, [name], [file]
        for source in starred:  # It grows, since a file passes on what it imports with `*`.
            for other in self.importers(source, stem(source)):
                if stem(source) in other.bound.get("*", ()) and other.path not in starred:
                    starred.append(other.path)
                    yield other, name
        while pending:
            name = pending.pop()
            for module in (self.module(file), *self.importers(file, name)):
                derived = module.subclasses[name] | {alias for alias, words in module.bound.items() if name in words}
                pending += derived - names
                names |= derived
                yield from ((module, other) for other in sorted(derived))
                if module.path != file and module.indirect.get(name):
                    yield module, ""

    def dependents(self, file: str) -> list[str]:
        """Returns the files that may use what this one defines."""
        folder = file.removesuffix("conftest.py") if stem(file) == "conftest" else ""
        return sorted(other for other in self._importers(file) if other.startswith(folder))

    def _files_named(self, words: Container[str]) -> set[str]:
        return {file for file in self._test_code if stem(file.removesuffix("/__init__.py")) in words}

    def _with_imports(self, files: set[str]) -> list[Module]:
        pending = list(files)
        while pending:
            pending += self._files_named(self.module(pending.pop()).imports) - files
            files.update(pending)
        return [self.module(file) for file in sorted(files)]

    def _transitive_importers(self, file: str) -> set[str]:
        """Returns the file and all test code that may import it, directly or not."""
        found, pending = {file}, [file]
        while pending:
            if (name := stem(next_file := pending.pop())) in _SEEN_BY_ALL or next_file in self._support:
                return set(self._test_code)
            pending += self._files_by_word.get(name, set()) - found
            found.update(pending)
        return found

    @cached_property
    def _test_code(self) -> list[str]:
        """The files that may be test code, including those that the run never collected."""
        folders = {file.rpartition("/")[0] for file in self._known}
        files = (file for file in self._files() if "test" in file.lower() or file.rpartition("/")[0] in folders)
        return sorted({*files, *self._support})

    @cached_property
    def _support(self) -> set[str]:
        """The support files. Where the run used an installed copy of one, the project may hold it in any folder."""
        return {file for file in self._files() if f"/{file}".endswith(self._support_endings)}

    @cached_property
    def _files_by_word(self) -> dict[str, set[str]]:
        having = defaultdict(set)
        for file in self._test_code:
            for word in self._words(file):
                having[word].add(file)
        return having

    def _words_in(self, file: str) -> set[str]:
        if (data := self._read(file)) is None:
            raise UnreadableFileError(f"{file[:200]} may use the number too, and cannot be read")
        return set(re.findall(r"\w+", data.decode(errors="replace")))

    def _parse(self, file: str) -> Module | str:
        """Returns the parsed file, or why it cannot be parsed."""
        data = self._read(file)
        try:
            return "is not a Python file of the project" if data is None else Module(file, PythonSource(data))
        except UnreadableError as error:
            return str(error)


def callee(node: ast.AST) -> str:
    """Returns the last name of the function that a node calls, or an empty string."""
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name
    return ""


def stem(file: str) -> str:
    return file.rpartition("/")[2].removesuffix(".py")
