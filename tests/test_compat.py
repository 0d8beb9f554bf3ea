"""A name that JAX moves disables the feature that needs it, and says so."""

import re

from tests.helpers import ROOT, python

INTERNALS = (
    r"jax\.(_src|core|extend|interpreters)\b|from jax import .*\b(core|extend|interpreters)\b"
)


def test_only_compat_uses_the_internals_of_jax():
    sources = (ROOT / "shardprop").rglob("*.py")
    assert [path.name for path in sources if re.search(INTERNALS, path.read_text())] == [
        "compat.py"
    ]


def test_this_jax_has_every_name():
    from shardprop import compat

    assert not [name for name, x in vars(compat).items() if type(x) is compat._Missing]


# JAX needs the names itself, so they are hidden only while shardprop looks for them.
WITHOUT = """
    import pkgutil, re, sys, warnings
    from unittest import mock
    import jax, jax.numpy as jnp, pytest

    def resolve(path, original=pkgutil.resolve_name):
        return original(path + "_moved" if re.search(sys.argv[1], path) else path)

    with mock.patch.object(pkgutil, "resolve_name", resolve):
        import shardprop as sp
    mesh, x = sp.cpu_mesh(x=2), jnp.ones(8)

    def refused(message):
        return pytest.raises(sp.ShardingError, match=message + ".*Upgrade shardprop")
"""


def test_the_package_imports_without_any_of_them():
    code = """
    assert sp.TensorSpec((8,), mesh, jax.P("x")).local_shape(0) == (4,)
    assert sp.reshard(x, sp.TensorSpec((8,), mesh, jax.P("x"))).local(1).shape == (4,)
    with refused("sp.jit needs jax._src.core.trace_state_clean"):
        sp.jit(jnp.sin)(x)
    """
    python(WITHOUT + code, ".")


def test_other_features_outlive_a_moved_name():
    code = """
    with pytest.warns(UserWarning, match="jax.clear_caches"):
        double = sp.jit(lambda x: 2 * x, mesh=mesh, in_shardings=jax.P("x"))
    sp.testing.assert_matches(double(x), 2 * x)
    assert double.plan(x).diff(double.plan(x)) == ""
    with refused("jax.random.gamma under sp.jit needs"):
        draw = lambda a: jax.random.gamma(jax.random.key(0), a)
        sp.jit(draw, mesh=mesh, in_shardings=jax.P("x"))(jnp.ones(1 << 16))
    with refused("sp.jit under another transformation"):
        jax.vmap(double)(x[None])
    with refused("sp.local"):
        sp.local("b -> b")(jnp.sin)(x)
    with refused("join_loopback_cluster needs"):
        sp.compat.bind_gloo_to_loopback()
    """
    moved = "gamma|checkify|mlir|batching|hashable|register_cache|distributed|gloo|Effect|x64"
    python(WITHOUT + code, moved)
