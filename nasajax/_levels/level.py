"""Levels: the noisy functions whose expectations are nested."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from nasajax._jax import trees
from nasajax._jax.node import Node
from nasajax._jax.staging import stage
from nasajax._jax.trees import Scalar, Tree, describe
from nasajax._levels.averages import LogMeanExp, Mean
from nasajax._levels.items import Items
from nasajax._sampling.conditional import Given, shown
from nasajax._sampling.random import random_words
from nasajax._sampling.samplers import Sampler, Simulator
from nasajax._support import checks

Oracle = Callable[[Tree, Tree, Tree], tuple[Tree, Tree]]
Domain = Callable[[Tree], Tree] | None
Source = Sampler | Callable[[jax.Array], Tree] | None


class Jacobian(NamedTuple):
    """A Jacobian in both of a level's arguments.

    Each part is dense, in `jax.jacobian`'s layout; or matrix-free, as a linear function
    `tangent -> J @ tangent`; or None for zero.
    """

    params: Tree = None
    y: Tree = None


class Level(Node):
    """What `level` returns. Like any level, it can be called as `(params, y, key) -> (G, J)`."""

    static = ("fn", "domain", "needs")

    def __init__(
        self, fn: Callable[..., Tree], sampler: Sampler, domain: Domain, average: Mean
    ) -> None:
        self.fn, self.sampler, self.domain, self.average = fn, sampler, domain, average
        self.needs = needs(fn, 3)
        self.items: Items | None = None

    @property
    def keyed(self) -> bool:
        """Whether it names no sampler."""
        return type(self.sampler) is Sampler

    @property
    def dependent(self) -> bool:
        """Whether its value depends on the sample of the level above."""
        return self.items is not None or isinstance(self.sampler, Given)

    def __call__(self, params: Tree, y: Tree, key: jax.Array) -> tuple[Tree, Jacobian]:
        if self.needs or self.dependent or self.average.logarithmic:
            raise TypeError(
                "A level with items, given, log=True, a key or a state has no (G, J) of its own. "
                "Put it in a list of levels."
            )
        sampler = self.sampler.bind(trees.abstract(params))
        drawn = sampler.draw(random_words(key, 0, sampler.words))
        _, sample = sampler.take(drawn, trees.strong(sampler.start()), params)
        y = y if self.domain is None else self.domain(y)
        value, pull = jax.vjp(lambda x, y: self.fn(x, y, shown(sample)), params, y)
        return value, Jacobian(
            lambda dx: push(pull, value, dx, trees.zeros(trees.abstract(y))),
            lambda dy: push(pull, value, trees.zeros(trees.abstract(params)), dy),
        )


Levels = Sequence[Level | Oracle]  # Innermost first.


def needs(fn: Callable[..., Tree], usual: int) -> tuple[str, ...]:
    """Which of `key` and `state` a function requires, after its `usual` positional arguments."""
    later = list(inspect.signature(fn).parameters.values())
    later = [p for i, p in enumerate(later) if i >= usual or p.kind is p.KEYWORD_ONLY]
    return tuple(p.name for p in later if p.name in ("key", "state") and p.default is p.empty)


def level(
    fn: Callable[..., Tree],
    sampler: Source = None,
    *,
    domain: Domain = None,
    log: bool = False,
) -> Level:
    """Makes a level from its value alone. Autodiff supplies products, and forms no Jacobian.

    Args:
      fn: `fn(params, y, sample) -> G`, an unbiased sample of the level at `y`, the value of the
        level below. The innermost level gets `y = None`; the outermost returns a scalar.
        If it also requires `key`, it gets a fresh one, as for dropout. If it requires `state`, it
        gets the `model_state`, such as batch statistics, and returns `(G, new_state)`.
      sampler: `minibatch(...)`, `markov(...)`, `given(...)`, a function `key -> sample`, or an
        `extend.Sampler`. With none, the sample is a key.
      domain: maps the running estimate of `y` into the set where `fn` is defined. The estimate is
        no average of values of the level below, so even a variance's can go negative.
      log: the level's value is log E exp G, kept in log space so that nothing overflows. Over a
        batch, G is `log_mean_exp` of the rows' values.
    """
    if not callable(fn):
        raise TypeError(f"level needs a function fn(params, y, sample), but got {fn!r}.")
    if domain is not None and not callable(domain):
        raise TypeError("domain must be a function of y, such as lambda y: jnp.maximum(y, 1e-8).")
    if sampler is None:
        sampler = Sampler()
    elif not isinstance(sampler, Sampler):
        if not callable(sampler):
            raise TypeError(
                f"sampler cannot be a {type(sampler).__name__}. "
                "Pass minibatch(data, size), markov(step, state) or a function of a key."
            )
        sampler = Simulator(sampler)
    else:
        checks.part(sampler)
    return Level(fn, sampler, domain, LogMeanExp() if log else Mean())


def per_item(
    fn: Callable[..., Tree],
    items: int,
    sampler: Source = None,
    *,
    domain: Domain = None,
    log: bool = False,
    rate: Scalar | None = None,
    fresh: bool | None = None,
) -> Level:
    """Makes a level with one value g_i for each item, as in mean_i f(g_i(x)).

    The level above gets a function for its `y`, and calls `y(ids)` or `y(ids, *data)` once. Only
    those items are sampled, so a step's cost does not grow with their number.

    Args:
      fn: `fn(params, y, sample, ids, *data) -> G`, with a row for each of `ids`, a vector.
      items: how many there are. Ids run from 0 to `items - 1`, and any other fails the run.
      sampler, domain, log: as for `level`.
      fresh: whether each step draws the level afresh, eight times or more, which leaves no bias.
        If not, it draws once, and keeps a running mean for each item, which is cheaper but needs
        many visits. By default `solve` draws afresh, unless an optimizer trains a large model.
      rate: the weight of a new sample in its item's running mean. It implies `fresh=False`. By
        default it follows how fast x moves the items.
    """
    if rate is not None:
        rate = checks.number(rate, "rate", lambda r: (r > 0) & (r <= 1), "in (0, 1]")
        if fresh:
            raise ValueError("rate is for running means, and with fresh=True there are none.")
    if isinstance(sampler, Given):
        raise ValueError("per_item takes no given sampler. Pass what it needs in y(ids, *data).")
    table = Items(checks.count(items, "items"), rate, fresh if rate is None else False)
    return level(fn, sampler, domain=domain, log=log).replace(items=table)


def oracle(fn: Oracle, sampler: Source = None, *, domain: Domain = None) -> Level:
    """Gives a hand-written `fn(params, y, sample) -> (G, J)` a sampler or a domain, as in `level`.

    An oracle that needs neither goes straight into the list of levels.
    """

    def value(params: Tree, y: Tree, sample: Tree) -> Tree:
        sampled, jacobian = _unpack(fn, *jax.lax.stop_gradient((params, y)), sample)
        linear = trees.zeros(sampled)
        for name, argument in (("params", params), ("y", y)):
            if (part := getattr(jacobian, name)) is not None:
                moved = trees.sub(argument, jax.lax.stop_gradient(argument))
                linear = trees.add(linear, _multiply(part, moved, sampled, name))
        return _with_derivative_of(sampled, trees.cast(linear, sampled))

    return level(value if callable(fn) else fn, sampler, domain=domain)


def push(pull: Callable[[Tree], Tree], value: Tree, *tangents: Tree) -> Tree:
    """J @ tangents, by transposing the pullback: `jax.jvp` fails on `custom_vjp` functions."""
    return jax.linear_transpose(pull, value)(tangents)[0]


@jax.custom_jvp
def _with_derivative_of(value: Tree, linear: Tree) -> Tree:
    """`value`, with `linear`'s derivative added. One autodiff path then serves every level."""
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], trees.add(*tangents)))


def _unpack(fn: Oracle, params: Tree, y: Tree, sample: Tree) -> tuple[Tree, Jacobian]:
    result = fn(params, y, sample)
    if not isinstance(result, tuple) or len(result) != 2:
        raise ValueError(
            f"a bare function must return (G, J), but this returned {describe(result)}; "
            "to have J found for you, wrap it in nasajax.level"
        )
    value, jacobian = trees.widen(result[0]), result[1]
    if isinstance(jacobian, Jacobian):
        return value, jacobian
    if y is None:
        return value, Jacobian(params=jacobian)
    if stage(lambda x: fn(x, y, sample)[0], params).reads(0):
        raise ValueError(
            "its G reads params, but its J is taken in y alone, so the gradient would be wrong; "
            "return nasajax.Jacobian(params=..., y=...)"
        )
    return value, Jacobian(y=jacobian)


def _multiply(jacobian: Tree, tangent: Tree, value: Tree, name: str) -> Tree:
    """J @ tangent, where J is the Jacobian of `value` in the argument called `name`."""
    if callable(jacobian):
        product = jacobian(tangent)
        if describe(product) != describe(value):
            raise ValueError(
                f"its J in {name} returns {describe(product)}, but G is {describe(value)}; "
                "a matrix-free J maps a tangent to J @ tangent"
            )
        return product

    def shaped(out: jax.Array) -> Tree:
        return jax.tree.map(lambda t: jax.ShapeDtypeStruct(out.shape + t.shape, t.dtype), tangent)

    def row(_: jax.Array, blocks: Tree) -> jax.Array:
        products = jax.tree.map(
            lambda b, t: jnp.tensordot(b, t, t.ndim, precision="highest"), blocks, tangent
        )
        return jax.tree.reduce(jnp.add, products)

    expected = describe(jax.tree.map(shaped, value))
    if describe(jacobian) != expected:
        raise ValueError(
            f"its J in {name} is {describe(jacobian)}, but for G = {describe(value)} and {name} = "
            f"{describe(tangent)} it must be {expected}, as from jax.jacobian; if this is no "
            "Jacobian, wrap the function in nasajax.level"
        )
    return jax.tree.map(row, value, jacobian)


def check_jacobian(
    fn: Oracle, params: Tree, y: Tree = None, key: jax.Array | None = None, *, draws: int = 4096
) -> None:
    """Raises ValueError unless a hand-written level's J is the derivative of its G at this point.

    J is compared with autodiff of G along random directions. The two need agree only on average
    over `draws` keys, so J may carry noise of its own.
    """
    point = trees.widen(checks.parameters(params)), checks.arrays(y, "y", floating=True)
    key = jax.random.key(0) if key is None else checks.random_key(key)
    keys = jax.random.split(key, checks.count(draws, "draws", 2) + 1)

    def slopes(of: Callable[..., Tree]) -> Tree:
        def one(key: jax.Array) -> Tree:
            value, pull = jax.vjp(lambda *point: trees.widen(of(*point, key)), *point)
            leaves, layout = jax.tree.flatten(value)
            parts = zip(jax.random.split(keys[0], len(leaves)), leaves, strict=True)
            directions = [jax.random.normal(k, g.shape, g.dtype) for k, g in parts]
            return pull(jax.tree.unflatten(layout, directions))

        return jax.lax.map(one, keys[1:], batch_size=64)

    written, derived = slopes(oracle(fn).fn), slopes(lambda *args: fn(*args)[0])
    for name, ours, theirs in zip(("params", "y"), written, derived, strict=True):
        for (path, a), b in zip(
            jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True
        ):
            error = jnp.abs((a - b).mean(0))
            rounding = jnp.sqrt(jnp.finfo(a.dtype).eps) * jnp.abs(b).mean(0).max()
            if not jnp.all(error <= 6 * (a - b).std(0) / draws**0.5 + rounding):
                raise ValueError(
                    f"J does not match G in {name}{jax.tree_util.keystr(path)}: off by "
                    f"{error.max():.3g} in slopes of up to {jnp.abs(b.mean(0)).max():.3g}. "
                    "Check its signs, factors and transposes."
                )
