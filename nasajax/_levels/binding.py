"""Checks a list of levels against each other, and stages them for one shape of parameters."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from nasajax._jax import trees
from nasajax._jax.staging import Staged, stage
from nasajax._jax.trees import Tree, describe
from nasajax._levels import items
from nasajax._levels.composition import BoundLevel, Composition
from nasajax._levels.level import Level, Levels, oracle
from nasajax._sampling.conditional import Given, Keys, shown
from nasajax._sampling.samplers import Sampler, Supplied, Unused, WithKey
from nasajax._support import checks

_SETTING_LOCK = threading.RLock()
_ASK = "above a per-item level y is a function: call y(ids) once, outside any vmap, jit or loop"


def as_levels(levels: Levels) -> list[Level]:
    if not isinstance(levels, Sequence) or not levels:
        raise ValueError(f"levels must be a non-empty list, innermost first, but is {levels!r}.")
    for i, one in enumerate(levels):
        if not callable(one):
            raise TypeError(f"levels[{i}] is a {type(one).__name__}. Make it with nasajax.level.")
    levels = [one if isinstance(one, Level) else oracle(one) for one in levels]
    if levels[-1].items is not None:
        raise ValueError("The last level cannot be per-item. Add one that averages over y(ids).")
    if levels[-1].dependent:
        raise ValueError("The last level cannot be given: it has no level above to draw a case.")
    return levels


def bind(
    levels: Levels,
    params: Tree,
    batch: int = 1,
    samples: Sequence[Tree] | None = None,
    state: Tree = None,
    precise: bool = False,
) -> Composition:
    """Stages the levels. An entry of `samples` that is not None overrides that level's sampler.

    Accelerators round matrix products to 10 bits or so. What certifies a gap must be `precise`.
    """
    if precise:
        with jax.default_matmul_precision("highest"):
            return bind(levels, params, batch, samples, state)
    levels, params = as_levels(levels), trees.abstract(params)
    state = checks.arrays(state, "model_state")
    _check_needs(levels, batch, state)
    drafts: list[_Draft] = []
    request = None
    for i in reversed(range(len(levels))):
        with _blaming(i, params):
            rows = drafts[0].sampler.size if drafts else 1
            draft = _Draft(levels[i], params, state, samples and samples[i], request, rows)
            request = None
            if i and levels[i - 1].dependent:
                request = draft.find_request() if levels[i - 1].items else draft.find_case()
        drafts.insert(0, draft)

    bound: list[BoundLevel] = []
    y = None
    for i, draft in enumerate(drafts):
        with _blaming(i, params, f"y = {describe(y)} from levels[{i - 1}]" if i else "y = None"):
            if domain := draft.staged_domain(y):
                bound[-1].domain = domain
            bound.append(draft.bind(i, y, batch))
        y = bound[-1].result
    if not isinstance(y, jax.ShapeDtypeStruct) or y.shape != ():
        raise ValueError(
            f"levels[{len(levels) - 1}], the last, must return a scalar, but returns "
            f"{describe(y)}. Reduce it with jnp.mean, or check that the innermost comes first."
        )
    return Composition(bound, _shared_samplers(drafts, bound))


def _check_needs(levels: list[Level], batch: int, state: Tree) -> None:
    if batch > 1 and any(one.items is not None for one in levels):
        raise ValueError("Per-item levels take one draw a step. Enlarge the minibatch, not batch=.")
    if any("state" in one.needs for one in levels) != (state is not None):
        raise ValueError(
            "model_state= and a function with an argument called `state` go together, and here "
            "there is only one of the two."
        )


def _shared_samplers(drafts: list[_Draft], bound: list[BoundLevel]) -> tuple[tuple[int, ...], ...]:
    if any(level.dependent or level.model_state is not None for level in bound):
        return ()
    groups: dict[tuple[int, str], list[int]] = {}
    for i, (draft, level) in enumerate(zip(drafts, bound, strict=True)):
        if (source := draft.level.sampler.source) is not None and level.sampler.size:
            groups.setdefault((id(source), describe(draft.sample)), []).append(i)
    return tuple(tuple(group) for group in groups.values() if len(group) > 1)


@contextlib.contextmanager
def _blaming(index: int, params: Tree, y: str = "its y") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"levels[{index}] failed: {error}\nIt was given params = {describe(params)} and "
            f"{y}. Levels go innermost first, and each must take what the last returns."
        ) from error


@contextlib.contextmanager
def _checked_indices() -> Iterator[None]:
    """JAX otherwise reads y[3] of three entries as y[2]. The setting is global, hence the lock."""
    with _SETTING_LOCK:
        before = jax.config.values["jax_check_static_indices"]
        jax.config.update("jax_check_static_indices", True)
        try:
            yield
        finally:
            jax.config.update("jax_check_static_indices", before)


class _Asked(Exception):
    """Ends the trace of a level once it has said which items it wants."""


class _Lookup:
    """The y of a level above a per-item one."""

    def __init__(self, answer: Callable[..., Tree]) -> None:
        self.answer: Callable[..., Tree] | None = answer
        self.trace = core.get_opaque_trace_state()

    def __call__(self, ids: jax.Array, *data: Tree) -> Tree:
        answer, self.answer, ids = self.answer, None, jnp.asarray(ids)
        if answer is None or core.get_opaque_trace_state() != self.trace:
            raise ValueError(_ASK)
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"the ids in y(ids) must be integers, not {ids.dtype}")
        if any(leaf.shape[: ids.ndim] != ids.shape for leaf in jax.tree.leaves(data)):
            raise ValueError(f"the data in y(ids, data) need a row for each of {describe(ids)}")
        return answer(ids.astype(int), *data)


class _Draft:
    """A level on its way to being bound."""

    def __init__(
        self, one: Level, params: Tree, state: Tree, supplied: Tree, request: Tree, rows: int
    ) -> None:
        """The level above makes this `request`, and draws so many `rows`."""
        self.level, self.params, self.state, self.request = one, params, state, request
        self.wide = trees.abstract(params, wide=True)
        self.sampler: Sampler
        if isinstance(one.sampler, Given):
            if supplied is not None:
                raise ValueError("it draws for each case many times, so samples= must hold None")
            self.sampler = Keys(max(rows, 1))
        else:
            self.sampler = one.sampler.bind(self.wide) if supplied is None else Supplied(supplied)
        self.ask: Staged | None = None
        self.looks_up = False
        if "key" in one.needs:
            self.sampler = WithKey(self.sampler)
        sample = self.sampler.example(self.wide)
        self.sample = sample if request is None else (sample, request)

    def unpack(self, sample: Tree) -> tuple[Tree, Tree, jax.Array | None]:
        """The level's own sample, the items that are asked of it, and its key."""
        request, key = (), None
        if self.request is not None:
            sample, request = sample
        if "key" in self.level.needs:
            sample, key = sample
        if isinstance(self.level.sampler, Given):
            return self.level.sampler.conditional(sample, *request), (), key
        return sample, request, key

    def call(self, x: Tree, y: Tree, sample: Tree, state: Tree) -> tuple[Tree, Tree]:
        """The user's function, with the arguments that it needs, in the dtypes that it knows."""
        needs = self.level.needs
        with _checked_indices():
            sample, request, key = self.unpack(sample)
            extras = {name: {"state": state, "key": key}[name] for name in needs}
            result = self.level.fn(trees.cast(x, self.params), y, shown(sample), *request, **extras)
        if "state" not in needs:
            return result, state
        if not isinstance(result, tuple) or describe(result[1:]) != describe((state,)):
            raise ValueError(f"it takes a state, so it must return (G, {describe(state)})")
        return result[0], trees.cast(result[1], state)

    def find_case(self) -> Tree:
        """Stages what the level shows to a conditional one below, and returns its shapes."""
        self.ask = stage(lambda sample: self.unpack(sample)[:1], self.sample)
        return self.ask.result

    def find_request(self) -> Tree:
        """Stages the part of the level that picks its items, and returns that part's shapes."""

        def stop(*request: Tree) -> None:
            axes = request[0].ndim
            raise _Asked(*jax.tree.map(lambda a: a.reshape(-1, *a.shape[axes:]), request))

        def ask(sample: Tree, x: Tree, state: Tree) -> Tree:
            try:
                self.call(x, _Lookup(stop), sample, state)
            except _Asked as asked:
                return asked.args
            raise ValueError("it never reads the level below")

        try:
            full = stage(ask, self.sample, self.wide, self.state)
        except Exception as error:
            raise ValueError(_ASK if str(error) == _ASK else f"{error}; {_ASK}") from error
        if full.reads(1) or full.reads(2):
            raise ValueError("what it passes to y(...) must come from its sample, not from params")
        unread = self.wide, trees.abstract(self.state)
        self.ask = stage(lambda sample: full(sample, *trees.zeros(unread)), self.sample)
        self.looks_up = True
        return self.ask.result

    def fn(self, x: Tree, y: Tree, sample: Tree, state: Tree) -> tuple[Tree, Tree]:
        """Takes and returns float32 or wider, whatever the user's code works in."""

        def rows(ids: jax.Array, *_: Tree) -> Tree:
            return jax.tree.map(lambda a: a.reshape(*ids.shape, *a.shape[1:]), y)

        value, state = self.call(x, _Lookup(rows) if self.looks_up else y, sample, state)
        if not jax.tree.leaves(value):
            raise ValueError(f"it returned {value!r} and must return an array or a pytree of them")
        value = jax.tree.map(
            lambda leaf: jnp.asarray(leaf, trees.wide_dtype(leaf, *jax.tree.leaves(x))), value
        )
        return value, state

    def staged_domain(self, y: Tree) -> Staged | None:
        if (domain := self.level.domain) is None:
            return None
        if y is None:
            raise ValueError(
                "the innermost level has no y, so no domain; restrict params by constraint="
            )

        def checked(y: Tree) -> Tree:
            if describe(inside := domain(y)) != describe(y):
                raise ValueError(
                    f"its domain returns {describe(inside)}, and must keep the shape of y"
                )
            return trees.cast(inside, y)

        return stage(checked, y)

    def bind(self, number: int, y: Tree, batch: int) -> BoundLevel:
        one = self.level
        fn = stage(self.fn, self.wide, y, self.sample, self.state, differentiable=2)
        if one.items is not None:
            _check_rows(fn.result[0], len(self.request[0]), one.items.count)
        sampler = self.pruned(fn)
        return BoundLevel(
            number=number,
            fn=fn,
            sampler=sampler,
            batch=batch if sampler.size and not one.dependent else 1,
            work=fn.work + trees.size(self.sample if self.request is None else self.sample[0]),
            innermost=y is None,
            average=one.average,
            items=one.items,
            dependent=one.dependent,
            ask=self.ask,
            model_state=self.state,
        )

    def pruned(self, fn: Staged) -> Sampler:
        """The sampler, less a key that is never read."""
        keyed = isinstance(self.sampler, WithKey)
        path = (0,) * ((self.request is not None) + keyed)
        inner: Any = self.sampler.inner if keyed else self.sampler  # type: ignore[attr-defined]
        if (
            type(inner) is not Sampler
            or fn.reads(2, *path)
            or (self.ask and self.ask.reads(0, *path))
        ):
            return self.sampler
        return WithKey(Unused()) if keyed else Unused()


def _check_rows(rows: Tree, asked: int, count: int) -> None:
    leaves = jax.tree.leaves(rows)
    if any(leaf.shape[:1] != (asked,) for leaf in leaves):
        raise ValueError(f"it was asked for {asked} items, but returned {describe(rows)}")
    size = count * (4 + trees.nbytes(rows) // max(asked, 1))
    if size > items.MAX_BYTES:
        raise ValueError(
            f"its {count:,} items would take {size / 2**30:,.0f} GiB, and the limit is "
            f"{items.MAX_BYTES / 2**30:.0f}"
        )
