"""How each primitive shards: one module for each family. Importing a module registers it."""

from shardprop.rules import (  # noqa: F401
    attention,
    collectives,
    effects,
    elementwise,
    external,
    fourier,
    joins,
    linalg,
    lookups,
    products,
    random,
    reductions,
    shapes,
    slots,
    sorts,
    windows,
)
