"""Reads jaxpr equations into a block, merging those that compute the same thing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from shardprop import compat
from shardprop.frontend.trace import trace, without_mesh_types
from shardprop.hardware.backend import Backend
from shardprop.ir.graph import Block, Op, Value, needs_x64
from shardprop.ir.origin import Origin
from shardprop.rules.registry import RULES
from shardprop.sharding.layout import Axes, Sizes
from shardprop.sharding.mesh import with_auto_axes

# Given an equation's operands, a rewrite returns its results, or None to keep it as it is.
Rewrite = Callable[["Builder", Any, list[Value]], Sequence[Value] | None]

_OUTSIDE = {
    "pure_callback",
    "custom_partitioning",
    "shard_map",
    "sharding_constraint",
    "device_put",
    "random_poisson",
    "rng_uniform",
}
# Their primitives only steer JAX's transformations. Lineax, Diffrax and Optimistix use Equinox's.
_LIBRARIES = "equinox.", "jax.experimental.sparse."


@dataclass
class Context:
    """What all the blocks of one graph share."""

    rewrites: Mapping[str, Rewrite]  # by primitive
    revise: Callable[[Builder, Value], Value]  # given the result of any equation that is kept
    sizes: Sizes
    backend: Backend
    obey: bool  # whether constraints count, at the equation that is being read
    constants: dict[object, Value] = field(default_factory=dict)
    moment: object = field(default_factory=object)  # see `Kernel.has_changed`

    def constant(self, contents: Any, aval: Any) -> Value:
        literal = isinstance(contents, bool | int | float | complex | np.generic | np.ndarray)
        small = literal and np.ndim(contents) == 0
        key = (aval.dtype, np.asarray(contents).tobytes()) if small else id(contents)
        if key not in self.constants:
            self.constants[key] = Value(aval, compat.without_mesh(contents))
        return self.constants[key]


class Builder:
    def __init__(
        self, context: Context, params: list[Value], origin: Origin, manual: Axes = ()
    ) -> None:
        self.context = context
        self.block = Block(params)
        self.origin = origin
        self.manual = manual  # the axes of the user's `shard_map`s around the block
        self.facts: dict[Value, Any] = {}  # for rewrites to remember what they have worked out
        self._seen: dict[object, list[Value]] = {}

    def nested(self, params: list[Value], manual: Axes = ()) -> Builder:
        return Builder(self.context, params, self.origin, self.manual + manual)

    @property
    def free_axes(self) -> Axes:
        """Those over which the block can be sharded."""
        return tuple(axis for axis in self.context.sizes.sharding_axes if axis not in self.manual)

    def constant(self, contents: Any, dtype: Any) -> Value:
        array = np.asarray(contents, dtype)
        return self.context.constant(array, compat.ShapedArray(array.shape, array.dtype))

    def empty(self, aval: Any) -> Value:
        return self.context.constant(np.zeros(aval.shape, aval.dtype), aval)

    def inline(self, closed: Any, operands: Sequence[Value], name: str = "") -> list[Value]:
        """Add a jaxpr's equations, under the scope `name`, and return its results."""
        jaxpr, consts = compat.open_jaxpr(closed)
        values = [self.context.constant(c, v.aval) for c, v in zip(consts, jaxpr.constvars)]
        return self.read(jaxpr, [*values, *operands], name)

    def read(self, jaxpr: Any, operands: Sequence[Value], name: str = "") -> list[Value]:
        caller, scope = self.origin, compat.source_info.NameStack()
        if caller.eqn is not None:
            scope = caller.scope + caller.eqn.source_info.name_stack
            scope = scope.extend(name) if name else scope
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))
        constant, rewrites = self.context.constant, self.context.rewrites

        def values(atoms: Sequence[Any]) -> list[Value]:
            return [
                constant(a.val, a.aval) if isinstance(a, compat.Literal) else env[a] for a in atoms
            ]

        for eqn in jaxpr.eqns:
            self.origin = Origin(eqn, caller, scope)
            inputs, rewrite = values(eqn.invars), rewrites.get(eqn.primitive.name)
            if _makes_nothing(eqn):
                outputs: Sequence[Value] | None = [self.empty(var.aval) for var in eqn.outvars]
            else:
                outputs = rewrite(self, eqn, inputs) if rewrite else self._expand(eqn, inputs)
            if outputs is None:
                outputs = [self.context.revise(self, value) for value in self.keep(eqn, inputs)]
            env.update(zip(eqn.outvars, outputs))
        self.origin = caller
        return values(jaxpr.outvars)

    def _expand(self, eqn: Any, inputs: list[Value]) -> list[Value] | None:
        """Read a library's primitive as the JAX function that it is lowered to."""
        if eqn.primitive.name in RULES:
            return None
        fn = compat.lowering_function(eqn.primitive, self.context.backend.platform)
        if not fn or not f"{fn.__module__}.".startswith(_LIBRARIES):
            return None
        with eqn.ctx.manager:
            avals, mesh = [var.aval for var in eqn.invars], jax.sharding.get_abstract_mesh()
            closed, _ = trace(lambda *xs: fn(*xs, **eqn.params), avals, mesh)
        return self.inline(closed, inputs)

    def call(self, fn: Callable[..., Any], *operands: Value) -> list[Value]:
        """Add whatever a JAX function of the operands computes."""
        return self.inline(traced_on(fn, operands), operands)

    def keep(self, eqn: Any, inputs: list[Value], **params: Any) -> list[Value]:
        """Add an equation's own primitive, with any `params` changed."""
        outputs = [Value(var.aval) for var in eqn.outvars]
        name, params = eqn.primitive.name, eqn.params | params
        key = "jaxpr" if name in ("reduce", "reduce_window") else "update_jaxpr"
        if params.get(key) is not None:
            mesh = outputs[0].aval.sharding.mesh
            if mesh.explicit_axes or mesh.manual_axes:
                params[key] = without_mesh_types(params[key])
        op = Op(name, inputs, outputs, params, self.origin, eqn.primitive)
        opaque = any(value.dtype is None for value in inputs + outputs)
        op.has_effects = opaque or bool(eqn.effects and compat.observable_effects(eqn))
        # One that uses a named axis, and has no rule, may need a region typed as the user's was.
        op.has_effects |= bool(self.manual and eqn.effects and name not in RULES)
        op.outside = name in _OUTSIDE or (op.has_effects and name != "local_call")
        # Interpreting a kernel replays the mesh that it was traced under, which was not manual.
        op.outside |= name == "pallas_call" and bool(params["interpret"])
        return self.add(op)

    def emit(
        self, name: str, inputs: list[Value], outputs: list[Value], **params: Any
    ) -> list[Value]:
        """Add an operation that is not one of JAX's."""
        return self.add(Op(name, inputs, outputs, params, self.origin))

    def add(self, op: Op) -> list[Value]:
        if not op.has_effects and not op.outside:
            context = op.origin.eqn and op.origin.eqn.ctx
            key = op.name, *op.inputs, *op.params.items(), context
            earlier = self._seen.setdefault(key, op.outputs)
            if earlier is not op.outputs:
                return earlier
        self.block.ops.append(op.adopt_outputs())
        return op.outputs


def traced_on(
    fn: Callable[..., Any],
    operands: Sequence[Value],
    results: Sequence[Value] = (),
    axes: Sequence[tuple[str, int]] = (),
) -> Any:
    """The closed jaxpr of a function of such values. `results` are any that it is known to give."""
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
    wide = any(
        needs_x64(value.dtype) for value in (*operands, *results)
    )  # it may be on only inside
    with jax.enable_x64(True) if wide else contextlib.nullcontext():
        mesh = with_auto_axes(jax.sharding.get_abstract_mesh()).abstract_mesh
        return trace(fn, shapes, mesh, axes)[0]


def is_empty(aval: Any) -> bool:
    """Whether it is an array with no elements, of a type that NumPy can make."""
    if not isinstance(aval, compat.ShapedArray) or 0 not in aval.shape:
        return False
    return isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.float0


def _makes_nothing(eqn: Any) -> bool:
    """Whether its results are all empty arrays. Running it could only reshard its operands."""
    return bool(eqn.outvars) and all(is_empty(var.aval) for var in eqn.outvars) and not eqn.effects
