"""Passes tapes between ranks through files, so that no rank waits for another and any may exit first.

A rank writes its file before it enters a collective, so any rank that has the result can read all that went into it.
"""

import copyreg
import io
import marshal
import os
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from tolbot.shadow.tape.kernels.collectives import Collective
from tolbot.shadow.tape.kernels.traced import TracedKernel
from tolbot.shadow.tape.ops import Kind, Op, Ref, Version, in_order, map_arguments, refs_in
from tolbot.shadow.tape.storages import Storages


class _SerializedOp(NamedTuple):
    """An op as it is pickled, with integer IDs in place of versions."""

    op: Op
    # For each version that it made: its ID, its values, and the ID of the version that it modified.
    made: list[tuple[int, torch.Tensor, int | None]]
    # The ID of a version that its forward operator made. If that was not published, `op.forward` is only its place.
    made_forward: int | None


class _Message(NamedTuple):
    """One rank's inputs to one collective, and those of the ops behind them that it had not yet published."""

    key: tuple[object, ...]
    given: list[Ref]
    factors: Sequence[float]
    steps: list[_SerializedOp]


class TapeExchange:
    """Writes this rank's tape to a shared folder, and merges the other ranks' tapes into it."""

    def __init__(self, storages: Storages, folder: Path) -> None:
        self._storages, self._folder, self._own_file = storages, folder, folder / f"{os.getpid()}.tape"
        self._published: set[Op] = set()
        self._version_ids: dict[Version, int] = {}
        self._inputs: dict[tuple[object, ...], list[Ref]] = {}
        self._factors: dict[tuple[object, ...], Sequence[float]] = {}
        # For each other rank's file: how many bytes have been read, and its versions by ID.
        self._read: dict[Path, tuple[int, dict[Any, Version]]] = {}
        self._foreign: list[Op] = []
        self._ops_by_key: dict[object, list[Op]] = {}
        self._indexed = 0

    def publish(self, call: Collective, given: list[Ref]) -> None:
        """Appends this rank's inputs to a collective, and the ops that made them, to its file."""
        key = (*call.call_id, call.group_rank)
        self._inputs[key], self._factors[key] = given, call.factors
        steps = [self._serialize(op) for op in in_order(self._unpublished(given))]
        data = io.BytesIO()
        pickler = pickle.Pickler(data)
        pickler.dispatch_table = copyreg.dispatch_table | _REDUCERS
        pickler.dump(_Message(key, [_map_version(ref, self._version_ids) for ref in given], call.factors, steps))
        with self._own_file.open("ab") as file:
            file.write(len(data.getbuffer()).to_bytes(8) + data.getbuffer())

    def join(self) -> None:
        """Reads the other ranks' ops, and marks each collective as computed once all its inputs are known."""
        ops = self._storages.ops
        if not any(isinstance(op.kernel, Collective) and op.kind is Kind.OPAQUE for op in ops):
            return
        for op in ops[self._indexed :]:
            self._ops_by_key.setdefault(_op_key(op), []).append(op)
        self._indexed = len(ops)
        for path in sorted(set(self._folder.glob("*.tape")) - {self._own_file}):
            for message, versions in self._read_messages(path):
                for step in message.steps:
                    self._import_op(step, versions)
                self._inputs[message.key] = [_map_version(ref, versions) for ref in message.given]
                self._factors[message.key] = message.factors
        for op in (*ops, *self._foreign):
            if isinstance(call := op.kernel, Collective) and op.kind is Kind.OPAQUE:
                keys = [(*call.call_id, sender) for sender in call.senders]
                given = [self._inputs.get(key, []) for key in keys]
                if all(given) and call.infer_reduction(given, op.written):
                    call.factors = [factor for key in keys for factor in self._factors[key]]
                    op.kind, op.arguments = Kind.COMPUTED, {**op.arguments, "given": given}
                    op.reads = op.reads + [ref.version for ref in refs_in(given) if ref.version]
        _renumber(ops)

    def _unpublished(self, given: list[Ref]) -> set[Op]:
        """Returns the unpublished ops behind these tensors, and marks them as published.

        It stops at earlier collectives, since each rank publishes its own inputs to those.
        """
        found, pending = set(), [ref.version.op for ref in given if ref.version]
        while pending:
            if (op := pending.pop()) not in self._published:
                self._published.add(op)
                found.add(op)
                pending += (version.op for version in _own_reads(op))
        return found

    def _serialize(self, op: Op) -> _SerializedOp:
        """Prepares an op for pickling. Traced kernels can't be sent, so they become opaque."""
        versions = op.output_versions
        for version in versions:
            self._version_ids[version] = len(self._version_ids)
        if isinstance(op.kernel, Collective):
            op = replace(op, kind=Kind.OPAQUE, arguments={"results": op.written}, reads=_own_reads(op))
        elif op.kind is not Kind.COMPUTED or isinstance(op.kernel, TracedKernel):
            op = replace(
                op, kind=Kind.OPAQUE if op.kernel and op.kind is not Kind.DATA else op.kind, kernel=None, arguments={}
            )
        made = [
            (self._version_ids[v], v.real.clone(), self._version_ids.get(v.before) if v.before else None)
            for v in versions
        ]
        forward, made_forward = op.forward, None
        if forward:
            made_forward = next((self._version_ids[v] for v in forward.output_versions if v in self._version_ids), None)
            forward = replace(forward, kernel=None, arguments={}, reads=[], written=[], returned=[], modules=None)
        return _SerializedOp(
            replace(_with_versions(op, self._version_ids), modules=None, forward=forward), made, made_forward
        )

    def _read_messages(self, path: Path) -> Iterator[tuple[_Message, dict[Any, Version]]]:
        """Yields each complete, unread message in another rank's file, with that rank's versions by ID."""
        start, versions = self._read.get(path, (0, {}))
        with path.open("rb") as file:
            file.seek(start)
            # A rank that has run ahead may be in the middle of writing a later message.
            while len(head := file.read(8)) == 8 and len(data := file.read(int.from_bytes(head))) == int.from_bytes(
                head
            ):
                self._read[path] = file.tell(), versions
                yield pickle.loads(data), versions

    def _import_op(self, step: _SerializedOp, versions: dict[Any, Version]) -> None:
        """Imports another rank's op, unless an identical one is known already, as with inputs from the same seed."""
        for version_id, flat, before in step.made:
            versions[version_id] = Version.of(step.op, flat, versions.get(before))
        op, own = _with_versions(step.op, versions), [versions[version_id] for version_id, *_ in step.made]
        if step.made_forward is not None:
            op.forward = versions[step.made_forward].op
        for version in own:
            version.op = op
        same_key = self._ops_by_key.setdefault(_op_key(op), [])
        for other in () if isinstance(op.kernel, Collective) else same_key:
            theirs = other.output_versions
            if all(
                torch.equal(a.real.view(torch.uint8), b.real.view(torch.uint8))
                for a, b in zip(own, theirs, strict=True)
            ):
                versions.update(zip((version_id for version_id, *_ in step.made), theirs, strict=True))
                return
        self._storages.budget.spend(sum(version.real.nbytes for version in own))
        same_key.append(op)
        self._foreign.append(op)


def _own_reads(op: Op) -> list[Version]:
    """Returns the versions that an op reads. For a collective, these are only the versions that it modifies."""
    starts = (ref.version.before for ref in op.written if ref.version and ref.version.before)
    return list(starts) if isinstance(op.kernel, Collective) else op.reads


def _map_version(value: Any, mapping: dict[Any, Any]) -> Any:
    """Maps a `Ref`'s version to its ID, or back. Any other value is returned unchanged."""
    return (
        replace(value, version=mapping[value.version])
        if isinstance(value, Ref) and value.version is not None
        else value
    )


def _with_versions(op: Op, mapping: dict[Any, Any]) -> Op:
    return replace(
        op,
        arguments=map_arguments(lambda _, value: _map_version(value, mapping), op.arguments),
        reads=[mapping[version] for version in op.reads],
        written=[_map_version(ref, mapping) for ref in op.written],
        returned=[_map_version(ref, mapping) for ref in op.returned],
    )


def _op_key(op: Op) -> object:
    """Returns a key that is equal for operators that do the same thing to the same values."""
    arguments = op.arguments if op.kind is Kind.COMPUTED else {}
    places = repr(map_arguments(lambda _, value: value.geometry if isinstance(value, Ref) else value, arguments))
    return (
        op.kind,
        op.name,
        tuple(op.reads),
        places,
        tuple((version.dtype, version.length) for version in op.output_versions),
    )


def _renumber(ops: list[Op]) -> None:
    """Renumbers the ops, and those of other ranks that they depend on, so that each comes after all that it reads."""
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
