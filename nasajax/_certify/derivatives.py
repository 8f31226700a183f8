"""Derivatives of the answer and of the optimal value, in what the levels and the set close over.

No step of the run is differentiated. The value's derivative is that of F at a fixed minimum. The
answer's is its `Response` to the change in the gradient, which is found from the derivative of F
at points on either side of it, so that the levels are only ever differentiated once.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from nasajax._certify.expansion import Expansion, around
from nasajax._certify.optimum import named, obstacle, optimum
from nasajax._certify.response import Response, step_lengths
from nasajax._certify.search import admitted, proximal
from nasajax._certify.subject import Subject
from nasajax._curvature.axes import matmul
from nasajax._curvature.model import Objective
from nasajax._jax import trees
from nasajax._jax.loops import run_by_run
from nasajax._jax.trees import Tree
from nasajax._levels.replay import replayable

_UNSAMPLED = "Markov data, iterators, model_state and callbacks cannot be replayed"


def _identity_with(rule: Callable[..., Tree]) -> Callable[[int, Subject, Tree], Tree]:
    """A function that returns its last argument, whose tangent is the rule's."""

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def attach(steps: int, subject: Subject, value: Tree) -> Tree:
        return value

    def jvp(steps: int, primals: tuple[Subject, Tree], tangents: Tree) -> tuple[Tree, Tree]:
        (subject, value), change = _once(primals), tangents[0]
        if not jax.tree.leaves(_varied(change)):
            return value, trees.zeros(value)
        return value, trees.cast(rule(steps, subject, _varied(change), value), value)

    attach.defjvp(jvp, symbolic_zeros=True)
    return attach


@jax.custom_jvp
def _once(tree: Tree) -> Tree:
    return tree


@_once.defjvp
def _twice(primals: Tree, tangents: Tree) -> Tree:
    raise TypeError("solve has first derivatives only: a second would need F's third.")


def _varied(change: Tree) -> list[jax.Array | None]:
    """Each leaf's tangent, or None if it has none."""
    leaves = jax.tree.leaves(change)
    return [None if type(t) is SymbolicZero or t.dtype == jax.dtypes.float0 else t for t in leaves]


def _places(subject: Subject, change: Tree, part: str) -> list[int]:
    """The numbers of the leaves that change in one `part` of the subject."""
    numbered = jax.tree.unflatten(jax.tree.structure(subject), range(len(change)))
    return [i for i in jax.tree.leaves(getattr(numbered, part)) if change[i] is not None]


def _derivative(
    fn: Callable[[Subject], jax.Array],
    subject: Subject,
    change: Tree,
    part: str,
    dense: bool = False,
) -> jax.Array:
    """Along the change in one `part` of the subject.

    A projection's loops cannot be reversed, so its Jacobian is formed `dense`, going forward.
    """
    (leaves, structure), places = jax.tree.flatten(subject), _places(subject, change, part)
    if not places:
        return jnp.asarray(0.0)

    def of(values: list[jax.Array]) -> jax.Array:
        new = dict(zip(places, values, strict=True))
        return fn(jax.tree.unflatten(structure, [new.get(i, a) for i, a in enumerate(leaves)]))

    values, tangents = [leaves[i] for i in places], [change[i] for i in places]
    if not dense:
        return jax.jvp(of, (values,), (tangents,))[1]
    pairs = zip(jax.jacfwd(of)(values), tangents, strict=True)
    products = (jnp.tensordot(j, t, jnp.ndim(t), precision="highest") for j, t in pairs)
    return functools.reduce(jnp.add, products)


def _objective(subject: Subject, steps: int) -> Objective:
    return subject.objective(subject.survey(steps))


def _value_rule(steps: int, subject: Subject, change: Tree, value: jax.Array) -> jax.Array:
    if not replayable(subject.levels):
        raise TypeError(f"solve's objective has no derivative here: {_UNSAMPLED}.")
    region = subject.region
    if _places(subject, change, "region") and not (region.projects or region.bounded):
        raise TypeError(
            "solve's objective has no derivative in this constraint: that needs a projection for "
            "all of its parts, or an oracle for all."
        )
    nearer = subject.replace(x=_nearer(steps, subject)) if _searched(subject, change) else subject
    return _value_tangent(steps, nearer, change) * jnp.where(jnp.isnan(value), jnp.nan, 1)


def _searched(subject: Subject, change: Tree) -> bool:
    """A large model's answer will do, unless multipliers are to be read from its noisy gradient."""
    return subject.dense or bool(_places(subject, change, "region"))


@functools.partial(jax.jit, static_argnums=0)
def _nearer(steps: int, subject: Subject) -> Tree:
    def one(subject: Subject) -> Tree:
        search = subject.search(subject.survey(steps))
        state = search.advance(subject.start(search), 0.0)
        return search.objective.unflatten(search.read(state).here.x)

    return run_by_run(one)(subject)


@functools.partial(jax.jit, static_argnums=0)
def _value_tangent(steps: int, subject: Subject, change: Tree) -> jax.Array:
    x, objective = subject.flat, _objective(subject, steps)
    direct = _derivative(lambda s: s.survey(steps).values(s.x)[-1], subject, change, "levels")
    gradient = objective.at(x).gradient
    size = jnp.abs(x) + jnp.where(jnp.any(x != 0), jnp.mean(jnp.abs(x)), 1)
    pull = jnp.abs(gradient) + 1e-6 * jnp.where(jnp.any(gradient != 0), jnp.abs(gradient).max(), 1)
    lengths = admitted(objective, size / 100 / pull)

    def envelope(moved: Subject) -> jax.Array:
        """Its derivative is the multipliers' product with the motion of the constraints."""
        other = _objective(moved, steps)
        if not (region := other.region).projects:
            vertex, _ = region.vertex(other.unflatten(gradient), region.vertex_hint(moved.x), 0.0)
            return jnp.sum(gradient * ravel_pytree(vertex)[0])
        u = proximal(other, x - lengths * gradient, lengths, x)
        model = jnp.sum((u - x) * (gradient + (u - x) / lengths / 2))
        return model + other.region.penalty(other.unflatten(u))

    return direct + _derivative(envelope, subject, change, "region", not subject.region.entrywise)


def _answer_rule(steps: int, subject: Subject, change: Tree, answer: Tree) -> Tree:
    reason = obstacle(subject.x, subject.region) if replayable(subject.levels) else _UNSAMPLED
    if reason:
        raise TypeError(f"solve's params have no derivative here: {reason}.")
    expansion, response, target = _optimum(steps, subject)
    failed, unflatten = jnp.isnan(ravel_pytree(answer)[0]), ravel_pytree(subject.x)[1]
    if not trees.traced(response) and response.loose.any():
        raise ValueError(
            f"solve's params have no derivative here: F does not fix "
            f"{named(unflatten(response.loose.astype(target.dtype)))}. Add a penalty that does."
        )
    tangent = _answer_tangent(steps, subject, change, expansion, response, target)
    return unflatten(tangent * jnp.where(response.loose | failed, jnp.nan, 1))


@functools.partial(jax.jit, static_argnums=0)
def _optimum(steps: int, subject: Subject) -> tuple[Expansion, Response, jax.Array]:
    return run_by_run(lambda subject: optimum(subject, _objective(subject, steps))[:3])(subject)


@functools.partial(jax.jit, static_argnums=0)
def _answer_tangent(
    steps: int,
    subject: Subject,
    change: Tree,
    expansion: Expansion,
    response: Response,
    target: jax.Array,
) -> jax.Array:
    (x, axes, radius, *_), objective = expansion, _objective(subject, steps)
    lengths = step_lengths(objective, expansion)

    def slopes(moved: Subject) -> jax.Array:
        survey = moved.survey(steps).replace(points=2 * len(x))
        heights = jax.vmap(lambda x: survey.values(objective.unflatten(x))[-1])
        return jnp.subtract(*jnp.split(heights(around(x, axes, radius)), 2)) / (2 * radius)

    def projected(moved: Subject) -> jax.Array:
        return proximal(_objective(moved, steps), target, lengths, x)

    zero = jnp.zeros_like(x)
    pull = zero + _derivative(slopes, subject, change, "levels")
    shift = zero + _derivative(projected, subject, change, "region", dense=True)
    moved = response.move(matmul(response.to_shift, shift) - matmul(response.to_slopes, pull))
    return jnp.where(response.moving, moved, shift)


of_answer, of_value = _identity_with(_answer_rule), _identity_with(_value_rule)
