"""Finds every use of a number in test code. Results show only the checks that ran, so this reads the source.

The number is followed through variables, tables, parameter lists and helpers' arguments. Whatever else takes it, other
than a comparison or a message, raises `StrayUseError`.
"""

import ast
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tolbot.judge.edits.source_index import Function, Module, Place, SourceIndex, callee

_MAX_DEPTH = 8
_MAX_STEPS = 100_000
_COMPARES = re.compile(
    r"assert_(close|allclose|accurate)|assert(Almost|Rtol)?Equal|allclose|isclose|approx|same|check_model"
    r"|assert(Less|Greater)(Equal)?|[lg][te]|(less|greater)(_equal)?"
)
# The first argument of each call that can be a message.
_FIRST_MESSAGE = {"print": 0, "fail": 0, "assertTrue": 1, "assertFalse": 1}
_ASSERTS_TWO = re.compile(r"assert(Not)?(Almost)?(Equal|Less|Greater|In)(Equal)?")
_PASSES_ARGUMENTS_ON = re.compile(r"staticmethod|classmethod|torch\.(no_grad|inference_mode)(\(\))?")
_MARK = re.compile(r"(\w+\.)?mark\.\w+|parametrize")
_LOOP = ast.For | ast.AsyncFor | ast.While | ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp
# An index or a key that cannot be read from the source.
_ANY = ...


class StrayUseError(Exception):
    """The number is used at `place` in a way that cannot be followed, or for something other than a comparison."""

    def __init__(self, place: Place) -> None:
        self.place = place


class Use(NamedTuple):
    """One path to a comparison that takes the number: the calls from a test inwards, and last the number's place."""

    path: tuple[Place, ...]

    @property
    def loop(self) -> Place | None:
        """A loop that may repeat the use, if there is one."""
        around = (Place(module, outer) for module, node in self.path for outer in module.ancestors(node))
        return next((place for place in around if isinstance(place.node, _LOOP)), None)


class _ParamIndex(int):
    """An index in `pytest.param(...)`."""


class _NamedParamIndex(_ParamIndex):
    """An index in `pytest.param(..., id="...")`."""


class _Value(NamedTuple):
    """An expression that holds the number."""

    module: Module
    node: ast.AST
    # The number's key in each container that it is in, outermost first.
    keys: tuple[object, ...] = ()
    # The calls that have handed it to this function, outermost first.
    calls: tuple[Place, ...] = ()

    @property
    def place(self) -> Place:
        return Place(self.module, self.node)

    def at(self, node: ast.AST, *key: object) -> "_Value":
        """Returns the value as held by another node. With `key`, that node is a container that holds it there."""
        return self._replace(node=node, keys=(*key, *self.keys))

    def item(self, node: ast.AST, key: object = _ANY) -> list["_Value"]:
        """Returns the value after indexing its container with `key`, or nothing if the number has another key."""
        if not self.keys:
            raise StrayUseError(self.place)
        fits = key is _ANY or self.keys[0] in (_ANY, key)
        return [self._replace(node=node, keys=self.keys[1:])] if fits else []


class NumberUses:
    """A data-flow analysis that follows a numeric literal to the comparisons that take it."""

    def __init__(self, sources: SourceIndex, tests: Collection[str], comparators: Collection[str]) -> None:
        """Takes the names of the test functions and of the comparators that the results hold."""
        self._sources, self._tests, self._comparators = sources, tests, comparators
        # For each number that `of` has followed: the `parametrize` marks that it reaches, each with whether the ids of
        # its rows there are typed in.
        self.marks: dict[ast.AST, list[tuple[Place, bool]]] = {}

    def of(self, number: Place) -> list[Use]:
        """Returns every use of the number, or raises `StrayUseError`."""
        pending: list[_Value | Use] = [_Value(*number)]
        seen, uses = set(pending), []
        while pending:
            if isinstance(step := pending.pop(), Use):
                is_entry_point, callers = self._callers(step.path[0])
                uses += [step] * is_entry_point
                following: list[_Value | Use] = [Use((call, *step.path)) for call in callers]
                depth = len(step.path)
            else:
                following, depth = list(self._next_steps(step)), len(step.keys) + len(step.calls)
            if depth > _MAX_DEPTH or len(seen) > _MAX_STEPS:
                raise StrayUseError(step.path[0] if isinstance(step, Use) else step.place)
            pending += [item for item in following if item not in seen]
            seen.update(following)
        outers = ((item, item.module.parents[item.node]) for item in seen if isinstance(item, _Value))
        marks = {(Place(rows.module, n), _has_typed_id(rows, n)) for rows, n in outers if callee(n) == "parametrize"}
        self.marks[number.node] = sorted(marks, key=lambda mark: (str(mark[0]), mark[1]))
        return sorted(set(uses), key=lambda use: (use.path[0].module.path, use.path[0].line))

    def is_test(self, function: Function) -> bool:
        return function.name.startswith("test") or function.name in self._tests

    def _next_steps(self, value: _Value) -> Iterator[_Value | Use]:
        """Yields where the value goes next, or a `Use` if it has arrived at a comparison."""
        node, parents = value.node, value.module.parents
        if _is_in_a_message(value.place):
            return
        match outer := parents[node]:
            case ast.Tuple(items) | ast.List(items):
                yield value.at(outer, _index(node, items))
            case ast.Dict(keys, values) if node in values and (key := keys[values.index(node)]):
                yield value.at(outer, _key(key))
            case ast.Subscript(table, key, ast.Load()) if table is node and not isinstance(key, ast.Slice):
                yield from value.item(outer, _key(key))
            case ast.Attribute(_, "get") if callee(parents[outer]) == "get":
                yield from value.item(parents[outer])
            case ast.IfExp(test) if test is not node:
                yield value.at(outer)
            case ast.BoolOp(ast.Or()):
                yield value.at(outer)
            case ast.Assign(targets, source) if source is node:
                yield from (read for target in targets for read in self._assigned(value.at(target)))
            case ast.AnnAssign(target, _, source) if source is node:
                yield from self._assigned(value.at(target))
            case ast.For(target):
                yield from self._assigned(*value.item(target))
            case ast.arguments():
                yield from self._as_default(value, outer)
            case ast.Call(function) if function is not node:
                yield from self._as_argument(value, outer, _index(node, outer.args))
            case ast.keyword(name) if isinstance(call := parents[outer], ast.Call):
                yield from self._as_argument(value, call, name or _ANY)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(None)]):
                pass
            case ast.Compare() | ast.BinOp() if not value.keys:
                yield Use((*value.calls, value.place))
            case _:
                raise StrayUseError(value.place)

    def _assigned(self, target: _Value) -> Iterator[_Value]:
        """Yields each read of the variable that the value is assigned to."""
        module, node = target.module, target.node
        if isinstance(node, ast.Tuple | ast.List):
            for part in node.elts:
                yield from (
                    read for item in target.item(part, _index(part, node.elts)) for read in self._assigned(item)
                )
            return
        holder = next(n for n in module.ancestors(node) if isinstance(n, Function | ast.ClassDef | ast.Module))
        if not isinstance(node, ast.Name) or holder is not (module.scope(node) or module.source.tree):
            raise StrayUseError(target.place)
        if isinstance(holder, Function):
            yield from _reads(target, holder, node.id)
        elif other := next(self._unfollowed_reads(module, node.id), None):
            raise StrayUseError(other)
        else:
            mentions = (*module.indirect.get(node.id, ()), *module.strings.get(node.id, ()))
            yield from map(target.at, (*module.reads(None, node.id), *mentions))

    def _unfollowed_reads(self, module: Module, name: str) -> Iterator[Place]:
        """Yields where another file may read a module's variable, or any file may read it without naming it."""
        yield from self._sources.elsewhere(module.path, name)
        for other in (module, *self._sources.importers(module.path, name)):
            yield from (Place(other, call) for call in other.reflections)
        for other in self._sources.imported(module):  # pytest hands the module to its fixtures and hooks.
            yield from (Place(other, node) for node in other.indirect.get(name, ()) if "module" in other.indirect)

    def _as_argument(self, value: _Value, call: ast.Call, key: object) -> Iterator[_Value | Use]:
        """Yields where the value goes as the argument of a call, at the position or keyword `key`."""
        name, inside = callee(call), (*value.calls, Place(value.module, call))
        if helpers := self._helpers(value.module, call):
            module, helper = helpers[0]
            assert isinstance(helper, Function)
            parameter = _parameters(helpers[0], call).get(key)
            is_plain = all(_PASSES_ARGUMENTS_ON.fullmatch(ast.unparse(mark)) for mark in helper.decorator_list)
            is_on_another_object = module.is_method(helper) and not _is_on_self(call)
            if len(helpers) > 1 or not parameter or not is_plain or is_on_another_object:
                raise StrayUseError(value.place)
            yield from _reads(value._replace(module=module, calls=inside), helper, parameter)
        elif name in self._comparators or _COMPARES.fullmatch(name):
            yield Use((*value.calls, value.place))
        elif name == "float" or (name == "get" and key == 1):
            yield value.at(call)
        elif name == "dict" and isinstance(key, str):
            yield value.at(call, key)
        elif name == "param" and isinstance(key, int):
            is_named = _is_text(_keyword(call, "id"))
            yield value.at(call, _NamedParamIndex(key) if is_named else _ParamIndex(key))
        elif name == "parametrize" and key == 1:
            yield from self._as_parameter(value, call)
        else:
            raise StrayUseError(value.place)

    def _as_parameter(self, rows: _Value, mark: ast.Call) -> Iterator[_Value]:
        """Yields the test's reads of the parameter that gets the value from a `parametrize` mark."""
        module, test = rows.module, rows.module.parents[mark]
        texts = [node.value for node in ast.walk(mark.args[0]) if isinstance(node, ast.Constant)]
        names = re.findall(r"\w+", " ".join(map(str, texts)))
        if not isinstance(test, Function) or not names or _keyword(mark, "indirect"):
            raise StrayUseError(rows.place)
        for decorator in test.decorator_list:  # Any but a mark may wrap the test, and read its arguments.
            text = ast.unparse(getattr(decorator, "func", decorator))
            if not (_MARK.fullmatch(text) or _PASSES_ARGUMENTS_ON.fullmatch(text)):
                raise StrayUseError(Place(module, decorator))
        (row,) = rows.item(mark)
        is_a_row = len(names) > 1 or (row.keys and isinstance(row.keys[0], _ParamIndex))
        for index, name in enumerate(names):
            for cell in row.item(mark, index) if is_a_row else [row]:
                if any(name in other.parameters_taken for other in (module, *self._sources.imported(module))):
                    raise StrayUseError(rows.place)
                yield from _reads(cell, test, name)

    def _as_default(self, value: _Value, signature: ast.arguments) -> Iterator[_Value]:
        """Yields the reads of a parameter whose default is the value, for each call that leaves it out."""
        function = value.module.parents[signature]
        if not isinstance(function, Function):
            raise StrayUseError(value.place)
        defaults = [
            *zip((*signature.posonlyargs, *signature.args)[::-1], signature.defaults[::-1], strict=False),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        name = next(parameter.arg for parameter, default in defaults if default is value.node)
        is_entry_point, calls = self._callers(Place(value.module, function.body[0]))
        if is_entry_point:
            yield from _reads(value, function, name)
        for call in calls:
            assert isinstance(call.node, ast.Call)
            given = (*(_index(a, call.node.args) for a in call.node.args), *(k.arg for k in call.node.keywords))
            if name not in map(_parameters(Place(value.module, function), call.node).get, given):
                yield from _reads(value._replace(calls=(call,)), function, name)

    def _helpers(self, module: Module, call: ast.Call) -> list[Place]:
        """Returns the functions of the test code that the call may refer to."""
        name, is_method = callee(call), _is_on_self(call)
        root = ast.unparse(call.func).partition(".")[0]
        if isinstance(call.func, ast.Name) and name in module.functions:
            modules = [module]
        elif root in module.bound:
            modules = [*self._sources.modules_named_by(frozenset(module.bound[root]))]
            name = module.aliases.get(name, name) if name == root else name
        else:
            modules = [module, *self._sources.imported(module)]
        if is_method and any(name in other.functions for other in modules):
            modules += self._sources.importers(module.path, name)
        named = (
            Place(other, f)
            for other in modules
            for f in other.functions.get(name, ())
            if other.is_method(f) == is_method or (other.is_method(f) and isinstance(call.func, ast.Attribute))
        )
        return list(dict.fromkeys(named))

    def _callers(self, place: Place) -> tuple[bool, list[Place]]:
        """Returns whether anything but test code may call the function around `place`, and its calls in test code."""
        module, function = place.module, place.module.enclosing_function(place.node)
        # A context manager held in a variable may expect a failure for some parameters and not for others.
        managers = (item for n in module.ancestors(place.node) if isinstance(n, ast.With) for item in n.items)
        if not isinstance(function, Function) or any(isinstance(item.context_expr, ast.Name) for item in managers):
            raise StrayUseError(place)
        nodes: list[ast.AST] = [*module.reads(None, function.name)]
        nodes += module.indirect.get(function.name, ()) if module.is_method(function) else ()
        places = [Place(module, node) for node in nodes]
        if not self.is_test(function) and not module.enclosing_function(function):
            places += self._sources.elsewhere(module.path, function.name)
        outers = (Place(other, other.parents[node]) for other, node in places)
        calls = [call for call, at in zip(outers, places, strict=True) if getattr(call.node, "func", None) is at.node]
        return self.is_test(function) or not calls or len(calls) < len(places), calls


def _reads(value: _Value, function: Function, name: str) -> Iterator[_Value]:
    """Yields each read of a function's variable. One in a nested function is stray, unless it is in a message."""
    for call in value.module.reflections:
        if value.module.enclosing_function(call) is function:
            raise StrayUseError(Place(value.module, call))
    for node in value.module.reads(function, name):
        if value.module.enclosing_function(node) is not function and not _is_in_a_message(Place(value.module, node)):
            raise StrayUseError(Place(value.module, node))
        yield value.at(node)


def _parameters(helper: Place, call: ast.Call) -> dict[object, str]:
    """Maps each position and keyword that the call may use to the name of the helper's parameter."""
    function = helper.node
    assert isinstance(function, Function)
    is_static = any(ast.unparse(mark) == "staticmethod" for mark in function.decorator_list)
    names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    by_position: dict[object, str] = dict(enumerate(names[_is_on_self(call) and not is_static :]))
    return by_position | {name: name for name in (*names, *(keyword.arg for keyword in function.args.kwonlyargs))}


def _has_typed_id(rows: _Value, mark: ast.AST) -> bool:
    """Returns whether the id of the number's row in a `parametrize` mark is a literal, and so can't hold the number."""
    ids = _keyword(mark, "ids")
    is_listed = isinstance(ids, ast.List | ast.Tuple) and all(map(_is_text, ids.elts))
    return is_listed or any(isinstance(key, _NamedParamIndex) for key in rows.keys)


def _keyword(call: ast.AST, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in getattr(call, "keywords", ()) if keyword.arg == name), None)


def _is_text(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_on_self(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and getattr(call.func.value, "id", "") in ("self", "cls")


def _is_in_a_message(place: Place) -> bool:
    """Returns whether the node only goes into text, such as an assertion's message, an exception or a `print`."""
    node, is_computed_with = place.node, False
    for outer in place.module.ancestors(node):
        if isinstance(outer, ast.Raise) or getattr(outer, "msg", None) is node:
            return True
        if isinstance(outer, ast.Call) and (isinstance(node, ast.JoinedStr) or callee(outer) == "print"):
            first = _FIRST_MESSAGE.get(callee(outer), 2 if _ASSERTS_TWO.fullmatch(callee(outer)) else len(outer.args))
            is_kept = is_computed_with or any(keyword.arg == "file" for keyword in outer.keywords)
            if node in outer.args[first:] and isinstance(node, ast.JoinedStr | ast.Name) and not is_kept:
                return True
        is_computed_with |= isinstance(outer, ast.Call)
        if isinstance(node := outer, ast.keyword) and node.arg in ("msg", "err_msg"):
            return True
    return False


def _index(node: ast.AST, items: list[ast.expr]) -> object:
    """Returns the node's position among the items, or `_ANY` if a starred item comes before it."""
    for index, item in enumerate(items):
        if isinstance(item, ast.Starred):
            break
        if item is node:
            return index
    return _ANY


def _key(node: ast.expr) -> object:
    return node.value if isinstance(node, ast.Constant) else _ANY
