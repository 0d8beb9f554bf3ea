"""What XLA really made of a program, read from its optimised HLO.

The figures are counts for one device, so they repeat exactly. A loop's body counts once for each
trip, or once if their number is unknown; a conditional counts its dearest branch.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from shardprop.errors import ShardingError
from shardprop.graph.origin import is_library
from shardprop.hardware import Send
from shardprop.layout import Axes, Sizes
from shardprop.plan import Collective
from shardprop.units import show_bytes, show_flops

_HEADER = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*\) -> .*\{$")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%?([\w.\-]+) = (\(.*?\)|\S+) ([\w\-]+)\((.*)$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLEES = re.compile(r"(?:calls|to_apply|body|condition)=%?([\w.\-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}|(?:true|false)_computation=(%?[\w.\-]+)")
_LIBRARY_CALL = re.compile(r'custom_call_target="__(cublas\$(gemm|lt)|cudnn\$conv)')
_CALLS = "while", "fusion", "call", "async-start", "fusion-start", "call-start"
_KINDS = {
    "all-reduce": "all_reduce",
    "all-gather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "collective-permute": "permute",
    "collective-broadcast": "permute",
}


@dataclass
class Audit:
    """One device's totals for one call. A collective's `reason` is JAX's name for the operation,
    and its `axes` are empty unless the program's shardings name a mesh."""

    collectives: list[Collective] = field(default_factory=list)
    flops: float = 0
    peak_bytes: int = 0

    @property
    def wire_bytes(self) -> float:
        return math.fsum(each.wire_bytes * each.trips for each in self.collectives)

    @property
    def launches(self) -> int:
        return sum(each.trips for each in self.collectives)

    def __str__(self) -> str:
        sent = f"{show_bytes(self.wire_bytes)} sent in {self.launches} collectives"
        return f"{sent}, {show_flops(self.flops)}, peak {show_bytes(self.peak_bytes)}"


class _Instruction(NamedTuple):
    type: str
    opcode: str
    rest: str


def peak_bytes(compiled: Any) -> int:
    """Arguments, results and temporaries, less what donation lets them share."""
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return held - memory.alias_size_in_bytes


def audit(compiled: jax.stages.Compiled) -> Audit:
    """The collectives, traffic, flops and peak of any compiled JAX program, for CPU or GPU."""
    if not isinstance(compiled, jax.stages.Compiled):
        raise ShardingError(
            f"audit takes a compiled program, not a {type(compiled).__name__}. Pass "
            "f.lower(*args).compile()."
        )
    reader = _Reader(compiled)
    found = reader.read(reader.entry)
    return Audit(found.collectives, found.flops, peak_bytes(compiled))


class _Reader:
    def __init__(self, compiled: Any) -> None:
        self.text = text = compiled.as_text()
        partitions = re.search(r"num_partitions=(\d+)", text)
        self.devices = int(partitions[1]) if partitions else 1
        shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
        meshes = (each.mesh for each in shardings if hasattr(each, "mesh"))
        self.sizes = next(
            (Sizes(mesh.shape) for mesh in meshes if mesh.size == self.devices), Sizes()
        )
        self.computations: dict[str, dict[str, _Instruction]] = {}
        rows: dict[str, _Instruction] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                rows = self.computations[header[2]] = {}
                if header[1]:
                    self.entry = header[2]
            elif instruction := _INSTRUCTION.match(line):
                rows[instruction[1]] = _Instruction(*instruction.groups()[1:])
        self.read = cache(self._read)
        self._table = cache(self._read_table)

    def _read(self, name: str) -> Audit:
        total, rows = Audit(), self.computations[name]

        def add(part: Audit, trips: int = 1) -> None:
            total.collectives += [
                each._replace(trips=each.trips * trips) for each in part.collectives
            ]
            total.flops += part.flops * trips

        for result, opcode, rest in rows.values():
            if (kind := opcode.removesuffix("-done")) in _KINDS:
                start = rest if kind == opcode else rows[_operands(rest)[0]].rest
                total.collectives += self._collective(_KINDS[kind], result, start)
            elif opcode in ("dot", "convolution") or _LIBRARY_CALL.search(rest):
                total.flops += _flops(result, rest, rows)
            elif opcode == "conditional":
                names = ",".join(a or b for a, b in _BRANCHES.findall(rest)).split(",")
                branches = [self.read(branch.strip(" %")) for branch in names]
                add(max(branches, key=lambda branch: (branch.wire_bytes, branch.flops)))
            elif opcode in _CALLS:
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', rest)
                for callee in _CALLEES.findall(rest):
                    add(self.read(callee), int(trips[1]) if trips else 1)
        return total

    def _collective(self, kind: str, result: str, attributes: str) -> list[Collective]:
        groups = _groups(attributes, self.devices)
        count, size = max(map(len, groups), default=0), _bytes(result)
        if count < 2:
            return []
        if kind != "permute":
            operand = size * {"all_gather": 1 / count, "reduce_scatter": count}.get(kind, 1)
            size = Send.ring(kind, ("",), operand, Sizes({"": count})).wire_bytes
        name = re.search(r'op_name="([^"]*)"', attributes)
        return [
            Collective(
                kind, self._axes(groups), size, 1, self._source(attributes), name[1] if name else ""
            )
        ]

    def _axes(self, groups: Sequence[Sequence[int]]) -> Axes:
        """The mesh axes along which the members of any group differ."""
        if not self.sizes:
            return ()
        places = np.unravel_index(np.array(groups), tuple(self.sizes.values()))
        return tuple(axis for axis, at in zip(self.sizes, places) if np.ptp(at, axis=1).any())

    def _read_table(self, title: str) -> dict[str, str]:
        section = self.text.partition(f"\n{title}\n")[2].partition("\n\n")[0]
        return dict(line.split(" ", 1) for line in section.splitlines())

    def _source(self, attributes: str) -> str:
        """The innermost of the user's own lines, or else the innermost of any."""
        frames, places = self._table("StackFrames"), []
        frame = "".join(re.findall(r"stack_frame_id=(\d+)", attributes)[:1])
        while frame in frames:
            place, parent = _ints(frames[frame])
            file, _, line, *_ = _ints(self._table("FileLocations")[str(place)])
            places.append(f"{self._table('FileNames')[str(file)][1:-1]}:{line}")
            frame = str(parent - 1)  # the text numbers parents from 2
        return next(
            (place for place in places if not is_library(place)), places[0] if places else ""
        )


def _ints(text: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", text)]


def _dims(type_: str) -> list[int]:
    return _ints(_ARRAY.findall(type_)[0][2])


def _bytes(type_: str) -> float:
    return sum(
        int(bits or 8) / 8 * math.prod(_ints(dims)) for _, bits, dims in _ARRAY.findall(type_)
    )


def _operands(rest: str) -> list[str]:
    return re.findall(r"%([\w.\-]+)", rest)


def _groups(attributes: str, devices: int) -> list[list[int]]:
    """The devices of a collective's first group, or of each of a permute's pairs."""
    if pairs := re.search(r"source_target_pairs=\{(\S*)\}", attributes):
        return [_ints(pair) for pair in re.findall(r"\{([\d,]+)\}", pairs[1])]
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return [_ints(listed[1])]
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+)", attributes):
        return [_device_order(iota[2])[: int(iota[1])].tolist()]
    if named := re.search(r"replica_groups=mesh\[([^\]]*)\]([^{]*)\{([^}]*)\}", attributes):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        order = _device_order(named[2]) if "device_ids" in named[2] else np.arange(devices)
        index = {name: [0] for name in sizes}
        for name, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", named[3]):
            count = int(part or sizes[name])
            stride = sizes[name] // (int(before or 1) * count)
            index[name] = [i + k * stride for i in index[name] for k in range(count)]
        return [order.reshape(*sizes.values())[np.ix_(*index.values())].ravel().tolist()]
    if re.search(r"replica_groups=(?!\{\})", attributes):
        raise ShardingError(f"audit cannot read this XLA's replica groups: {attributes[:200]}")
    return [list(range(devices))]


def _device_order(text: str) -> np.ndarray:
    if iota := re.search(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        order = np.arange(math.prod(_ints(iota[1]))).reshape(_ints(iota[1]))
        return (order.transpose(_ints(iota[2])) if iota[2] else order).ravel()
    return np.array(_ints(text))


def _flops(result: str, rest: str, rows: dict[str, _Instruction]) -> float:
    lhs, rhs = (_dims(rows[name].type) for name in _operands(rest)[:2])
    out = _dims(result)
    if labels := re.search(r"dim_labels=\w+_(\w+)->", rest):
        if "BackwardFilter" in rest:
            out, rhs = rhs, out
        elif "BackwardInput" in rest:
            out = lhs
        return 2 * math.prod(out) * math.prod(rhs) // rhs[labels[1].index("o")]
    contracted = re.search(r'lhs_contracting_dim\w*"?[=:][{[]([\d,"]*)', rest)
    return (
        2
        * math.prod(out)
        * math.prod(lhs[dim] for dim in _ints(contracted[1] if contracted else ""))
    )
