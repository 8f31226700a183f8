"""Keeps a large run's state and batches spread over devices as its parameters and data are.

Our loop leaves the layout to XLA. So arrays on a mesh with explicit axes, which is what
`jax.make_mesh` makes, are viewed on the same mesh with automatic ones. That moves no data.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from nasajax._jax import trees
from nasajax._jax.trees import Tree

Layout = tuple[NamedSharding | None, ...]


_UNSHARDED = contextvars.ContextVar("unsharded", default=False)


@contextlib.contextmanager
def each_on_one_device() -> Iterator[None]:
    """Promises that no run traced within will be sharded."""
    token = _UNSHARDED.set(True)
    try:
        yield
    finally:
        _UNSHARDED.reset(token)


def single_device(*inputs: Tree) -> bool:
    """Whether a run is sure to stay on one device."""
    if jax.device_count() == 1 or _UNSHARDED.get():
        return True
    return not (trees.tracing() or trees.traced(inputs) or trees.spread_out(inputs))


def _automatic(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def layout(tree: Tree) -> Layout:
    """Each leaf's sharding, where it is known and spans devices."""

    def one(leaf: jax.Array) -> NamedSharding | None:
        if trees.spread_out(leaf) and isinstance(leaf.sharding, NamedSharding):
            return leaf.sharding.update(mesh=_automatic(leaf.sharding.mesh))
        return None

    return tuple(map(one, jax.tree.leaves(tree)))


def _each(
    place: Callable[..., jax.Array], tree: Tree, shardings: Sequence[jax.sharding.Sharding | None]
) -> Tree:
    if _UNSHARDED.get():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(leaves, shardings, strict=True)
    return jax.tree.unflatten(
        structure, [leaf if to is None else place(leaf, to) for leaf, to in pairs]
    )


def automatic(tree: Tree) -> Tree:
    return _each(jax.device_put, tree, layout(tree))


def _under[**P, R](change: Callable[[Any], Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Has a plain call see a changed form of the mesh that the user has set, if any."""

    def decorate(fn: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(fn)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if jax.sharding.get_abstract_mesh().empty or trees.tracing():
                return fn(*args, **kwargs)
            with jax.set_mesh(change(jax.sharding.get_mesh())):
                return fn(*args, **kwargs)

        return call

    return decorate


automatically, meshless = _under(_automatic), _under(lambda _: None)


def explicit_mesh(tree: Tree) -> Any:
    """The mesh with explicit axes that some array's type names, or None."""
    if jax.device_count() == 1:
        return None
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return next((m for a in arrays if (m := jax.typeof(a).sharding.mesh).explicit_axes), None)


def across_types(fn: Callable[..., Tree], params: Tree, *args: Tree) -> Tree:
    """`fn(params, *args)`, for arrays whose types may name explicit axes, even under `jit`."""
    if (mesh := explicit_mesh((params, args))) is None:
        return fn(params, *args)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        shapes = jax.eval_shape(fn, *trees.abstract((params, *args)))
    own = jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, params)
    specs = _on_matches(lambda _: own, lambda _: PartitionSpec(), shapes, params)

    def call(*args: Tree) -> Tree:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, out_sharding=specs)(*args)

    return jax.jit(call)(params, *args)


def placed_like(tree: Tree, like: Tree) -> Tree:
    shardings = [a.sharding if trees.spread_out(a) else None for a in jax.tree.leaves(like)]
    return jax.device_put(_each(jax.device_put, tree, shardings))


def constrain(tree: Tree, shardings: Layout) -> Tree:
    return _each(jax.lax.with_sharding_constraint, tree, shardings)


def like_params(state: Tree, params: Tree, shardings: Layout) -> Tree:
    """Gives the parameters' shardings to each part of the state that is shaped like them."""
    if not any(shardings):
        return state
    return _on_matches(lambda part: constrain(part, shardings), lambda leaf: leaf, state, params)


def _on_matches(
    matched: Callable[[Tree], Tree], other: Callable[[Tree], Tree], tree: Tree, params: Tree
) -> Tree:
    def matches(part: Tree) -> bool:
        return structure == jax.tree.structure(part) and _shapes(part) == _shapes(params)

    structure: Any = jax.tree.structure(params)
    return jax.tree.map(
        lambda part: (matched if matches(part) else other)(part), tree, is_leaf=matches
    )


def _shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]
