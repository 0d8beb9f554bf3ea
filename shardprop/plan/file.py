"""Plan files: JSON with one record a line. `docs/plans.md` describes the format."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardprop.economy.rewrites import Rewrites
from shardprop.errors import ShardingError
from shardprop.hardware.rates import Hardware
from shardprop.pieces.part import Loop
from shardprop.pipeline.timetable import Pipeline
from shardprop.plan.data import (
    Collective,
    Details,
    Held,
    Operation,
    PlanData,
    Repeat,
    Saving,
    Span,
    Stack,
    Tensor,
)
from shardprop.remat.curve import Recompute
from shardprop.sharding.layout import Cut, Layout, Sizes
from shardprop.sharding.mesh import sharding_for
from shardprop.sharding.storage import stored_spec

FORMAT = 8
_KEY = "shardprop_plan"
_REMEDY = "Restore it from version control, or plan again and save."

_Kind = TypeVar("_Kind", bound=PlanData)
_Relocate = Callable[[str], str]


def save(plan: PlanData, path: str | os.PathLike[str]) -> None:
    target = Path(path).resolve()
    document = _encode(
        plan, _relocator(lambda file: Path(os.path.relpath(file, target.parent)).as_posix())
    )
    document = _parse(as_json(document))
    document["checksum"] = _checksum(document)
    entries = (f"  {as_json(key)}: {_lines(value)}" for key, value in document.items())
    write_atomically(target, "{\n" + ",\n".join(entries) + "\n}\n")


def write_atomically(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with scratch.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as failure:
        raise type(failure)(failure.errno, failure.strerror, str(path)) from None
    finally:
        scratch.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], kind: type[_Kind]) -> _Kind:
    try:
        document = _parse(Path(path).read_bytes())
    except (ValueError, RecursionError) as failure:
        raise ShardingError(f"{path} is truncated, or is not JSON: {failure}. {_REMEDY}") from None
    version = document.get(_KEY) if isinstance(document, dict) else None
    if not isinstance(version, int | float):
        raise ShardingError(f"{path} is not a shardprop plan. Give a file that plan.save wrote.")
    if version > FORMAT:
        raise ShardingError(
            f"{path} has format version {version}, and this shardprop reads up to version "
            f"{FORMAT}. Upgrade shardprop."
        )
    if document.pop("checksum", None) != _checksum(document):
        raise ShardingError(
            f"{path} was edited after it was saved: its checksum does not match. {_REMEDY} To "
            "change a layout, pin it in the code."
        )
    folder = Path(path).resolve().parent
    try:
        if version == 1:
            _from_version_1(document)
        if version <= 3:
            _from_version_3(document)
        if version <= 4:
            document["fine_mesh"] = document["mesh"]  # no axis was split
        if version <= 5:
            _from_version_5(document)
        if version <= 6:
            document |= {"stages": 1, "pipeline": None, "stacks": []}
        if version <= 7:
            document |= {"algorithms": [], "repeats": None}
        return _decode(document, _relocator(lambda file: os.path.normpath(folder / file)), kind)
    except (KeyError, TypeError, ValueError) as failure:
        raise ShardingError(f"{path} is not a whole plan: {failure!r}. {_REMEDY}") from None


def _from_version_1(document: dict[str, Any]) -> None:
    """It numbered factors, and left unrolling to the lowering. No release that wrote it has today's
    version, so those decisions are shown, but never replayed."""
    for op in document["operations"]:
        op["claims"] = [[f"#{factor}", runs, axis] for factor, runs, axis in op.get("claims", ())]
    document["unroll"] = []


def _from_version_3(document: dict[str, Any]) -> None:
    """Nothing overlapped, so all communication was exposed."""
    for each in document["collectives"]:
        each["exposed"] = each["seconds"]
    document |= {"compiler_options": {}, "timeline": [], "prefetch": 0, "interior_first": False}


def _from_version_5(document: dict[str, Any]) -> None:
    """Nothing was recomputed, or run in pieces."""
    document |= {
        "recomputed_flops": 0,
        "microbatches": 1,
        "recompute": [],
        "loops": [],
        "savings": [],
    }


def _relocator(move: _Relocate) -> _Relocate:
    """Source files are stored relative to the plan, so that it is the same in every checkout."""
    files: dict[str, str] = {}

    def relocate(source: str) -> str:
        file, colon, line = source.rpartition(":")
        if file not in files:
            files[file] = move(file) if file and not file.startswith("<") else file
        return files[file] + colon + line

    return relocate


def _parse(text: str | bytes) -> Any:
    """Formatters write 2.0 as 2, and 2 as 2.0. Both are read as 2."""
    return json.loads(
        text, parse_float=lambda word: int(x) if (x := float(word)).is_integer() else x
    )


def as_json(value: Any, ensure_ascii: bool = False) -> str:
    """Sizes that came from a program's parameters can be NumPy scalars."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=np.generic.item)


def _lines(value: Any) -> str:
    if value and isinstance(value, list) and isinstance(value[0], dict):
        return "[\n" + ",\n".join(f"    {as_json(record)}" for record in value) + "\n  ]"
    return as_json(value)


def _checksum(document: dict[str, Any]) -> str:
    """Of the content alone, however it is indented and its keys are ordered."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def _encode(plan: PlanData, relocate: _Relocate) -> dict[str, Any]:
    def tensor(each: Tensor) -> dict[str, Any]:
        dims = [
            [axis if runs == 1 else [axis, runs] for axis, runs in cuts]
            for cuts in each.layout.dims
        ]
        found = {"name": each.name, "dtype": each.dtype, "shape": each.shape, "spec": dims}
        return _sparse(
            found | {"partial": each.layout.partial, "bytes": each.bytes}, "name", "partial"
        )

    def held(values: Sequence[Held]) -> list[dict[str, Any]]:
        return [tensor(each) | {"source": relocate(source)} for each, source in values]

    def operation(op: Operation) -> dict[str, Any]:
        changed = {
            "source": relocate(op.source),
            "results": [*map(tensor, op.results)],
            "seconds": float(f"{op.seconds:.3g}"),
        }
        return _sparse(op._asdict() | changed, "claims", "repeated", "chunked")

    details = plan.details
    return {
        _KEY: FORMAT,
        "function": plan.function,
        "versions": plan.versions,
        "graph": details.graph,
        "mesh": list(plan.mesh.items()),
        "fine_mesh": list(plan.fine_mesh.items()),
        "hardware": dataclasses.asdict(plan.hardware),
        "memory_limit": plan.memory_limit,
        "wire_bytes": plan.wire_bytes,
        "flops": plan.flops,
        "recomputed_flops": plan.recomputed_flops,
        "microbatches": plan.microbatches,
        "stages": plan.stages,
        "peak_bytes": plan.peak_bytes,
        "compute_seconds": plan.compute_seconds,
        "unruled": list(plan.unruled),
        "compiler_options": plan.compiler_options,
        "arguments": [*map(tensor, plan.arguments)],
        "results": [*map(tensor, plan.results)],
        "trees": {
            "arguments": _outline(plan.in_shardings, _numbers(plan.arguments)),
            "results": _outline(plan.out_shardings, _numbers(plan.results)),
        },
        "collectives": [
            each._asdict() | {"source": relocate(each.source)} for each in plan.collectives
        ],
        "replicated": held(details.replicated),
        "at_peak": held(details.at_peak),
        "memory": list(details.memory),
        "timeline": [
            each._asdict() | {"source": relocate(each.source)} for each in details.timeline
        ],
        "savings": [each._asdict() | {"source": relocate(each.source)} for each in details.savings],
        "repeats": details.repeats
        and [each._asdict() | {"source": relocate(each.source)} for each in details.repeats],
        "algorithms": list(details.rewrites.algorithms),
        "recompute": [each._asdict() for each in details.rewrites.recompute],
        "loops": [each._asdict() for each in (*details.rewrites.batch, *details.rewrites.parts)],
        "pipeline": details.rewrites.pipeline and details.rewrites.pipeline._asdict(),
        "stacks": [each._asdict() | {"source": relocate(each.source)} for each in details.stacks],
        "unroll": list(details.unroll),
        "prefetch": details.prefetch,
        "interior_first": details.interior_first,
        "operations": [*map(operation, details.operations)],
    }


def _numbers(tensors: Sequence[Tensor]) -> Iterator[int]:
    return (index for index, tensor in enumerate(tensors) if tensor.dtype != "ref")


def _outline(tree: Any, numbers: Iterator[int]) -> Any:
    """A pytree with numbered leaves. A file holds no classes, so custom nodes become dicts."""
    if tree is None or isinstance(tree, NamedSharding):
        return tree and next(numbers)
    children, _ = jax.tree.flatten_with_path(tree, lambda child: child is not tree)
    if type(tree) in (tuple, list):
        return {type(tree).__name__: [_outline(child, numbers) for _, child in children]}
    keys = [getattr(path[0], "key", None) for path, _ in children]
    names = [
        k if isinstance(k, str | int) else jax.tree_util.keystr(p, simple=True)
        for k, (p, _) in zip(keys, children)
    ]
    return {"dict": [[name, _outline(child, numbers)] for name, (_, child) in zip(names, children)]}


def _sparse(record: dict[str, Any], *optional: str) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value or key not in optional}


def _rewrites(document: dict[str, Any]) -> Rewrites:
    steps = [
        Recompute(**each | {key: tuple(each[key]) for key in ("ops", "last_ops")})
        for each in document["recompute"]
    ]
    loops = [Loop(**each) for each in document["loops"]]
    batch, parts = tuple(x for x in loops if not x.reach), tuple(x for x in loops if x.reach)
    saved = document["pipeline"]
    pipeline = saved and Pipeline(**saved | {"axes": tuple(saved["axes"])})
    return Rewrites(tuple(steps), batch, parts, pipeline, tuple(document["algorithms"]))


def _decode(document: dict[str, Any], relocate: _Relocate, kind: type[_Kind]) -> _Kind:
    def tensor(record: dict[str, Any]) -> Tensor:
        dims = tuple(
            tuple(Cut(c) if isinstance(c, str) else Cut(*c) for c in cuts)
            for cuts in record["spec"]
        )
        layout = Layout(dims, tuple(record.get("partial", ())))
        return Tensor(
            record.get("name", ""), tuple(record["shape"]), record["dtype"], layout, record["bytes"]
        )

    def held(key: str) -> list[Held]:
        return [Held(tensor(record), relocate(record["source"])) for record in document[key]]

    def operation(record: dict[str, Any]) -> Operation:
        results, claims = (
            tuple(map(tensor, record["results"])),
            tuple(map(tuple, record.get("claims", ()))),
        )
        source, repeated = relocate(record["source"]), tuple(record.get("repeated", ()))
        return Operation(
            record["name"],
            source,
            tuple(record["operands"]),
            results,
            record["seconds"],
            claims,
            repeated,
            tuple(record.get("chunked", ())),
        )

    sizes = Sizes(document["mesh"])
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
    arguments, results = ([*map(tensor, document[key])] for key in ("arguments", "results"))

    def shardings(outline: Any, tensors: Sequence[Tensor]) -> Any:
        if isinstance(outline, int):
            return sharding_for(stored_spec(tensors[outline].layout), mesh)
        if outline is None:
            return None
        ((node, entries),) = outline.items()
        if node == "dict":
            return {key: shardings(each, tensors) for key, each in entries}
        return {"tuple": tuple, "list": list}[node](shardings(each, tensors) for each in entries)

    operations = [*map(operation, document["operations"])]
    details = Details(
        document["graph"],
        operations,
        document["unroll"],
        held("replicated"),
        held("at_peak"),
        document["memory"],
        [Span(**each | {"source": relocate(each["source"])}) for each in document["timeline"]],
        document["prefetch"],
        document["interior_first"],
        _rewrites(document),
        [Saving(**each | {"source": relocate(each["source"])}) for each in document["savings"]],
        [Stack(**each | {"source": relocate(each["source"])}) for each in document["stacks"]],
        document["repeats"]
        and [Repeat(**each | {"source": relocate(each["source"])}) for each in document["repeats"]],
    )
    copied = (
        "function",
        "versions",
        "memory_limit",
        "flops",
        "recomputed_flops",
        "microbatches",
        "stages",
        "peak_bytes",
        "compute_seconds",
        "unruled",
        "compiler_options",
    )
    return kind(
        **{key: document[key] for key in copied},
        mesh=sizes,
        fine_mesh=Sizes(document["fine_mesh"]),
        hardware=Hardware(**document["hardware"]),
        arguments=arguments,
        results=results,
        in_shardings=shardings(document["trees"]["arguments"], arguments),
        out_shardings=shardings(document["trees"]["results"], results),
        collectives=[
            Collective(**each | {"axes": tuple(each["axes"]), "source": relocate(each["source"])})
            for each in document["collectives"]
        ],
        describe=lambda: details,
    )
