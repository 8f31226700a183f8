"""A mean over a traced number of terms, which reverse mode can go through in constant memory."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.trees import Tree

Term = Callable[[Tree, jax.Array], Tree]  # (arguments, number) -> value.


def mean(term: Term, logarithmic: bool, like: Tree, count: jax.Array, args: Tree) -> Tree:
    """The mean of `count` terms shaped as `like`, or log mean exp. It serves forward mode alone."""

    def add(number: jax.Array, total: Tree) -> Tree:
        return jax.tree.map(jnp.logaddexp if logarithmic else jnp.add, total, term(args, number))

    first = jax.tree.map(lambda a: jnp.full(a.shape, -jnp.inf if logarithmic else 0, a.dtype), like)
    total = jax.lax.fori_loop(0, count, add, first)
    if logarithmic:
        return jax.tree.map(lambda a: a - jnp.log(count.astype(a.dtype)), total)
    return jax.tree.map(lambda a: a / count.astype(a.dtype), total)


def reversible_mean(
    term: Term, logarithmic: bool, like: Tree, count: jax.Array, args: Tree
) -> Tree:
    """The same, for reverse mode alone. `term` must close over no traced value."""
    leaves, structure = jax.tree.flatten(args)

    def flat(leaves: list[Tree], number: jax.Array) -> Tree:
        return term(jax.tree.unflatten(structure, leaves), number)

    plain = functools.partial(mean, flat, logarithmic, like)

    def forward(count: Tree, given: list[Tree]) -> tuple[Tree, Tree]:
        # Tables are among the arguments, and must get no cotangent unless one is wanted.
        varied = {i: leaf.value for i, leaf in enumerate(given) if leaf.perturbed}
        leaves = [leaf.value for leaf in given]
        result = plain(count.value, leaves)
        return result, (count.value, leaves, varied, result if logarithmic else None)

    def backward(kept: Tree, cotangent: Tree) -> tuple[None, list[Tree]]:
        count, leaves, varied, result = kept
        cotangent = jax.tree.map(_dense, cotangent, like)

        def add(number: jax.Array, total: Tree) -> Tree:
            value, pull = jax.vjp(
                lambda new: flat([new.get(i, a) for i, a in enumerate(leaves)], number), varied
            )
            share = trees.scale(1 / count, cotangent)
            if logarithmic:
                share = trees.multiply(share, jax.tree.map(jnp.exp, trees.sub(value, result)))
            return trees.add(total, pull(share)[0])

        total = jax.lax.fori_loop(0, count, add, trees.zeros(varied))
        return None, [total.get(i) for i in range(len(leaves))]

    run = jax.custom_vjp(lambda count, leaves: plain(count, leaves))
    run.defvjp(forward, backward, symbolic_zeros=True)
    return run(count, leaves)


def _dense(cotangent: Tree, like: jax.ShapeDtypeStruct) -> jax.Array:
    return (
        trees.zeros(like) if type(cotangent) is jax.custom_derivatives.SymbolicZero else cotangent
    )
