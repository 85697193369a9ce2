"""Ranks pass their records to each other through files, so that none waits for another and any may end first.

A rank writes before it enters a collective. So whoever has the result can read all that went into it.
"""

import copyreg
import io
import marshal
import os
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from tolbot.shadow.tape.kernels.collectives import Collective
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, each, in_order, refs_in
from tolbot.shadow.tape.storages import Storages


class _Step(NamedTuple):
    """An operator with numbers in place of versions. Then the number, the values and the start of each that it made."""

    op: Op
    made: list[tuple[int, torch.Tensor, int | None]]


class _Part(NamedTuple):
    """What one rank gave to one call, and the steps behind it that it had not yet published."""

    key: tuple[object, ...]
    given: list[Ref]
    steps: list[_Step]


class Exchange:
    def __init__(self, storages: Storages, folder: Path) -> None:
        self._storages, self._folder, self._own = storages, folder, folder / f"{os.getpid()}.tape"
        self._published: set[Op] = set()
        self._numbers: dict[Version, int] = {}
        self._given: dict[tuple[object, ...], list[Ref]] = {}
        # For each other rank's file: how much of it has been read, and its versions by number.
        self._read: dict[Path, tuple[int, dict[Any, Version]]] = {}
        self._foreign: list[Op] = []
        self._alike: dict[object, list[Op]] = {}
        self._indexed = 0

    def publish(self, call: Collective, given: list[Ref]) -> None:
        key = (*call.call, call.place)
        self._given[key] = given
        steps = [self._step(op) for op in in_order(self._unpublished(given))]
        data = io.BytesIO()
        pickler = pickle.Pickler(data)
        pickler.dispatch_table = copyreg.dispatch_table | _REDUCERS
        pickler.dump(_Part(key, [_renamed(ref, self._numbers) for ref in given], steps))
        with self._own.open("ab") as file:
            file.write(len(data.getbuffer()).to_bytes(8) + data.getbuffer())

    def join(self) -> None:
        """Gives each collective the operators of the other ranks to read."""
        ops = self._storages.ops
        if not any(isinstance(op.kernel, Collective) and op.kind is Kind.OPAQUE for op in ops):
            return
        for op in ops[self._indexed :]:
            self._alike.setdefault(_outline(op), []).append(op)
        self._indexed = len(ops)
        for path in sorted(set(self._folder.glob("*.tape")) - {self._own}):
            for part, versions in self._parts(path):
                for step in part.steps:
                    self._take(step, versions)
                self._given[part.key] = [_renamed(ref, versions) for ref in part.given]
        for op in (*ops, *self._foreign):
            if isinstance(call := op.kernel, Collective) and op.kind is Kind.OPAQUE:
                given = [self._given.get((*call.call, sender)) for sender in call.senders]
                if all(given):
                    call.tell_reduction(list(filter(None, given)), op.written)
                    op.kind, op.arguments = Kind.COMPUTED, {**op.arguments, "given": given}
                    op.reads = op.reads + [ref.version for ref in refs_in(given) if ref.version]
        _renumber(ops)

    def _unpublished(self, given: list[Ref]) -> set[Op]:
        """Other ranks publish what they gave to a collective themselves."""
        found, pending = set(), [ref.version.op for ref in given if ref.version]
        while pending:
            if (op := pending.pop()) not in self._published:
                self._published.add(op)
                found.add(op)
                pending += (version.op for version in _own_reads(op))
        return found

    def _step(self, op: Op) -> _Step:
        versions = op.made
        for version in versions:
            self._numbers[version] = len(self._numbers)
        if isinstance(op.kernel, Collective):
            op = replace(op, kind=Kind.OPAQUE, arguments={"results": op.written}, reads=_own_reads(op))
        elif op.kind is not Kind.COMPUTED or isinstance(op.kernel, TracedKernel):
            op = replace(
                op, kind=Kind.OPAQUE if op.kernel and op.kind is not Kind.DATA else op.kind, kernel=None, arguments={}
            )
        made = [(self._numbers[v], v.real.clone(), self._numbers.get(v.before) if v.before else None) for v in versions]
        return _Step(replace(_with_versions(op, self._numbers), modules=None), made)

    def _parts(self, path: Path) -> Iterator[tuple[_Part, dict[Any, Version]]]:
        start, versions = self._read.get(path, (0, {}))
        with path.open("rb") as file:
            file.seek(start)
            # A rank that has run ahead may be in the middle of a later part.
            while len(head := file.read(8)) == 8 and len(data := file.read(int.from_bytes(head))) == int.from_bytes(
                head
            ):
                self._read[path] = file.tell(), versions
                yield pickle.loads(data), versions

    def _take(self, step: _Step, versions: dict[Any, Version]) -> None:
        """What this rank made in the same way, such as inputs from the same seed, is not taken a second time."""
        for number, flat, before in step.made:
            versions[number] = Version.of(step.op, flat, versions.get(before))
        op, own = _with_versions(step.op, versions), [versions[number] for number, *_ in step.made]
        for version in own:
            version.op = op
        alike = self._alike.setdefault(_outline(op), [])
        for other in () if isinstance(op.kernel, Collective) else alike:
            theirs = other.made
            if all(
                torch.equal(a.real.view(torch.uint8), b.real.view(torch.uint8))
                for a, b in zip(own, theirs, strict=True)
            ):
                versions.update(zip((number for number, *_ in step.made), theirs, strict=True))
                return
        self._storages.budget.spend(sum(version.real.nbytes for version in own))
        alike.append(op)
        self._foreign.append(op)


def _own_reads(op: Op) -> list[Version]:
    starts = (ref.version.before for ref in op.written if ref.version and ref.version.before)
    return list(starts) if isinstance(op.kernel, Collective) else op.reads


def _renamed(value: Any, names: dict[Any, Any]) -> Any:
    return (
        replace(value, version=names[value.version]) if isinstance(value, Ref) and value.version is not None else value
    )


def _with_versions(op: Op, names: dict[Any, Any]) -> Op:
    return replace(
        op,
        arguments=each(lambda _, value: _renamed(value, names), op.arguments),
        reads=[names[version] for version in op.reads],
        written=[_renamed(ref, names) for ref in op.written],
        returned=[_renamed(ref, names) for ref in op.returned],
    )


def _outline(op: Op) -> object:
    """Equal for operators that do the same to the same values."""
    arguments = op.arguments if op.kind is Kind.COMPUTED else {}
    places = repr(each(lambda _, value: value.place if isinstance(value, Ref) else value, arguments))
    return op.kind, op.name, tuple(op.reads), places, tuple((version.dtype, version.length) for version in op.made)


def _renumber(ops: list[Op]) -> None:
    """Each operator comes after all that it reads."""
    done: set[Op] = set()
    pending = ops[::-1]
    while pending:
        if waiting := [version.op for version in pending[-1].reads if version.op not in done]:
            pending += reversed(waiting)
        elif (op := pending.pop()) not in done:
            op.index = len(done)
            done.add(op)


def _operator(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


_REDUCERS: dict[type, Any] = {
    CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),
    torch._ops.OpOverload: lambda op: (_operator, (op.namespace, op.overloadpacket.__name__, op._overloadname)),
}
