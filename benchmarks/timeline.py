"""Simulates one H100 running a compiled program, in the order in which XLA scheduled it.

Kernels run one after another, each bound by its flops or its bytes. Collectives queue on a stream
of their own from their start, and stall the kernels at their done. Nothing here is measured.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from shardprop.report import hlo
from shardprop.report.hlo import Computation, Instruction

PRODUCTS = 620e12  # flops a second that large bf16 kernels sustain
MEMORY, NVLINK, NETWORK = 2600e9, 350e9, 45e9  # bytes a second; a network card for each GPU
KERNEL, LAUNCH, HOP = 3e-6, 10e-6, 4e-6  # seconds
NODE = 8  # GPUs joined by NVLink
CONTENTION = 0.15  # how much longer kernels take beside a collective

_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "after-all",
    "opt-barrier",
}
_READS_PART = {"slice", "dynamic-slice", "gather"}
_UPDATE = {"dynamic-update-slice": 1, "scatter": 2}  # which operand is written into the first


@dataclass(frozen=True)
class Timeline:
    parts: Counter[str]  # seconds of: products, memory, contention, waiting
    links: float  # seconds for which a collective is running

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def simulate(compiled: Any) -> Timeline:
    module = hlo.Module(compiled)

    @cache
    def run(name: str) -> Timeline:
        rows, parts, links = module.computations[name], Counter[str](), 0.0
        results = {
            row.operands[0]: row.type for row in rows.values() if row.opcode.endswith("-done")
        }
        free_at: dict[str, float] = defaultdict(float)  # by stream
        ends: dict[str, float] = {}

        def wait(until: float) -> None:
            parts["waiting"] += max(0, until - sum(parts.values()))

        for row in rows.values():
            now, kind = sum(parts.values()), row.opcode.removesuffix("-start")
            inner = row
            if kind == "async":
                inner = hlo.root(module.computations[row.callees[0]])
                kind = inner.opcode
            if row.opcode.endswith("-done"):
                wait(ends[row.operands[0]])
            elif kind in hlo.KINDS:
                groups = hlo.groups(inner.rest, module.devices)
                seconds = _collective(hlo.KINDS[kind], results.get(row.name, row.type), groups)
                links += seconds
                ends[row.name] = free_at["links"] = max(now, free_at["links"]) + seconds
                if row.name not in results or '"is_sync":true' in row.rest:
                    wait(ends[row.name])
            elif kind in ("while", "call", "conditional"):
                bodies = [run(each) for each in (row.callees or row.branches)]
                if kind == "conditional":
                    bodies = [max(bodies, key=lambda body: body.seconds)]
                if (trips := row.trips) is None:
                    raise NotImplementedError(f"the trips of {row.name} cannot be counted")
                for body in bodies:
                    if body.links:
                        wait(free_at["links"])
                    parts.update({part: each * trips for part, each in body.parts.items()})
                    links += body.links * trips
                ends[row.name] = 0
            elif kind in ("send", "recv"):
                raise NotImplementedError(f"{kind} is not simulated")
            elif kind not in _FREE:
                part, seconds = _kernel(
                    row._replace(type=results.get(row.name, row.type)), rows, module
                )
                if row.name in results and part == "memory":
                    ends[row.name] = free_at["copies"] = max(now, free_at["copies"]) + seconds
                else:
                    parts[part] += seconds
                    parts["contention"] += CONTENTION * min(seconds, max(0, free_at["links"] - now))
                    ends[row.name] = 0
        return Timeline(+parts, links)

    return run(module.entry)


def _collective(kind: str, result: str, groups: list[list[int]]) -> float:
    group = max(groups, key=lambda each: abs(each[0] // NODE - each[-1] // NODE), default=[])
    if (count := len(group)) < 2:
        return 0
    near = sum(device // NODE == group[0] // NODE for device in group)
    if near == count:
        rate = NVLINK
    elif kind == "all_to_all":
        rate = NETWORK * (count - 1) / (count - near)
    else:
        rate = min(NVLINK, NETWORK * near)  # a ring crosses nodes on each member's card
    ring, tree = count - 1, 2 * math.ceil(math.log2(count))
    hops = {"all_gather": ring, "reduce_scatter": ring, "all_reduce": tree}.get(kind, 1)
    return LAUNCH + HOP * hops + hlo.wire_bytes(kind, result, count) / rate


def _kernel(row: Instruction, rows: Computation, module: hlo.Module) -> tuple[str, float]:
    fused = row.opcode.startswith("fusion")
    body = module.computations[row.callees[0]] if fused else {**rows, row.name: row}
    moved = (
        _fusion_bytes(body)
        if fused
        else sum(hlo.size(body[n].type) for n in (row.name, *row.operands))
    )
    if row.opcode == "custom-call" and "AllocateBuffer" in row.rest:
        return "memory", 0
    if row.is_product:  # a library call's second result is only its workspace
        moved -= hlo.size(row.type.partition("}, ")[2])
    work = (
        _product_seconds(body, module) if fused else _product_seconds({row.name: row}, module, rows)
    )
    return "products" if work > moved / MEMORY else "memory", KERNEL + max(work, moved / MEMORY)


def _product_seconds(
    rows: Computation, module: hlo.Module, around: Computation | None = None
) -> float:
    total, known = 0.0, around or rows
    for row in rows.values():
        if row.is_product:
            operand = known[row.operands[0]].type
            width = hlo.size(operand) / max(1, math.prod(hlo.dims(operand)))
            total += hlo.flops(row, known) / PRODUCTS * width / 2
        elif row.opcode == "fusion":
            total += _product_seconds(module.computations[row.callees[0]], module)
    return total


def _fusion_bytes(rows: Computation) -> float:
    """Only the part of an operand that is sliced is read, and an update is written in place."""
    readers = defaultdict(list)
    for row in rows.values():
        for index, name in enumerate(row.operands):
            readers[name].append((row, index))

    def read(name: str) -> float:
        total = 0.0
        for reader, index in readers[name]:
            if reader.opcode == "bitcast":
                total += read(reader.name)
            elif index == 0 and reader.opcode in _READS_PART:
                total += hlo.size(reader.type)
            elif index or reader.opcode not in _UPDATE:
                total = math.inf
        return min(total, hlo.size(rows[name].type))

    def written(row: Instruction) -> float:
        if row.opcode in ("tuple", "bitcast"):
            return sum(written(rows[name]) for name in row.operands)
        return hlo.size(
            (rows[row.operands[_UPDATE[row.opcode]]] if row.opcode in _UPDATE else row).type
        )

    operands = (name for name, row in rows.items() if row.opcode == "parameter")
    return written(hlo.root(rows)) + sum(map(read, operands))
