"""Where a level's samples come from.

A sampler works in two stages. `draw` shapes random words and depends on nothing else, so the loop
runs it for a block of steps at once. `take` turns one draw into a sample.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax.node import Node
from nasajax._jax.staging import Staged, stage
from nasajax._jax.trees import Tree, abstract, describe
from nasajax._support import checks

_USER_KEYS = "threefry2x32"  # The one generator that every `jax.random` function accepts.
_KEY = jax.ShapeDtypeStruct((), jax.random.key_dtype(_USER_KEYS))


def _user_key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=_USER_KEYS)


class Sampler(Node):
    """Where a level's samples come from. As it stands, its sample is a key.

    A subclass writes `take`, and `start` if it has a state. To have work done ahead for a block of
    steps, it writes `draw` as well.
    """

    size = 1  # What one draw adds to the count of samples.
    supplied = False  # Whether the caller supplies each sample, so that there is no second.
    consumed = False  # Whether taking a sample uses it up.

    @property
    def markov(self) -> bool:
        """Whether a sample depends on those before it."""
        return self.start() is not None

    @property
    def words(self) -> int:
        """The random 32-bit words that one draw uses."""
        return 2

    @property
    def source(self) -> object:
        """Levels with the same source, unless it is None, can trade samples."""
        return None

    def bind(self, params: Tree) -> Sampler:
        """Readies it for parameters of these shapes."""
        return self

    def example(self, params: Tree) -> Tree:
        """The shapes of one sample."""
        if type(self) is Sampler:
            return _KEY
        words = jax.ShapeDtypeStruct((self.words,), np.uint32)
        args = words, abstract(self.start()), params
        return stage(lambda words, *rest: self.take(self.draw(words), *rest)[1], *args).result

    def start(self) -> Tree:
        """The first state."""
        return None

    def check(self) -> None:
        """Raises what went wrong on the host while it was being sampled."""

    def draw(self, words: jax.Array) -> Tree:
        """What `take` gets: by default, a key."""
        return _user_key(words)

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        """The next state, and a sample."""
        return state, drawn


class Unused(Sampler):
    """Stands in where a level never reads its key, and so is deterministic."""

    size = words = 0

    def draw(self, words: jax.Array) -> Tree:
        return None

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return state, _user_key(jnp.zeros(2, jnp.uint32))


class Supplied(Sampler):
    """A sample from the user's own loader."""

    size, words, supplied = 0, 0, True

    def __init__(self, sample: Tree) -> None:
        self.sample = sample

    def example(self, params: Tree) -> Tree:
        return abstract(self.sample)

    def draw(self, words: jax.Array) -> Tree:
        return None

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return state, self.sample


class WithKey(Sampler):
    """Pairs another sampler's sample with a key, as for dropout."""

    static = ("size", "markov", "supplied", "consumed")
    markov = False

    def __init__(self, inner: Sampler) -> None:
        self.inner, self.size = inner, inner.size or 1
        self.markov, self.supplied, self.consumed = inner.markov, inner.supplied, inner.consumed

    @property
    def words(self) -> int:
        return self.inner.words + 2

    def example(self, params: Tree) -> Tree:
        return self.inner.example(params), _KEY

    def start(self) -> Tree:
        return self.inner.start()

    def check(self) -> None:
        self.inner.check()

    def draw(self, words: jax.Array) -> Tree:
        return self.inner.draw(words[2:]), _user_key(words[:2])

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        state, sample = self.inner.take(drawn[0], state, params)
        return state, (sample, drawn[1])


class Simulator(Sampler):
    """A function `key -> sample`, or with `size` that many of its results, stacked."""

    static = ("size", "stacked")

    def __init__(self, simulate: Callable[[jax.Array], Tree], size: int | None = None) -> None:
        self.simulate = jax.tree_util.Partial(simulate)
        self.size, self.stacked = size or 1, size is not None

    @property
    def words(self) -> int:
        return 2 * self.size

    @property
    def source(self) -> object:
        return self.simulate.func

    def bind(self, params: Tree) -> Sampler:
        def simulate(words: jax.Array) -> Tree:
            keys = _user_key(words.reshape(-1, 2))
            return jax.vmap(self.simulate)(keys) if self.stacked else self.simulate(keys[0])

        return self.replace(
            simulate=stage(simulate, jax.ShapeDtypeStruct((self.words,), np.uint32))
        )

    def example(self, params: Tree) -> Tree:
        assert isinstance(self.simulate, Staged)
        return self.simulate.result

    def draw(self, words: jax.Array) -> Tree:
        return self.simulate(words)


class Markov(Sampler):
    markov = True

    def __init__(self, step: Callable[..., tuple[Tree, Tree]], state: Tree) -> None:
        self.step, self.state = jax.tree_util.Partial(step), state

    def bind(self, params: Tree) -> Sampler:
        def step(state: Tree, params: Tree, key: jax.Array) -> tuple[Tree, Tree]:
            result = self.step(state, params, key)
            if not isinstance(result, tuple) or len(result) != 2:
                raise ValueError("markov's step must return the pair (state, sample)")
            if describe(result[0]) != describe(state):
                raise ValueError(
                    f"markov's step turns the state {describe(state)} into {describe(result[0])}; "
                    "it must keep its shapes"
                )
            return result

        # A start of 0 for a chain of floats must not round every later state.
        later = stage(step, abstract(self.state), params, _KEY).result[0]
        start = jax.tree.map(lambda a, b: a.astype(jnp.result_type(a, b.dtype)), self.state, later)
        return self.replace(step=stage(step, abstract(start), params, _KEY), state=start)

    def example(self, params: Tree) -> Tree:
        assert isinstance(self.step, Staged)
        return self.step.result[1]

    def start(self) -> Tree:
        return self.state

    def take(self, drawn: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        return self.step(state, params, drawn)


def markov(step: Callable[[Tree, Tree, jax.Array], tuple[Tree, Tree]], state: Tree) -> Markov:
    """Samples along a Markov chain whose kernel may depend on the current decision.

    The chain moves once per draw and is not differentiated, so the solver finds a stable point:
    a decision that is stationary for the data that it causes. Each level that uses the sampler
    runs its own copy of the chain.

    Args:
      step: `step(state, params, key) -> (state, sample)`.
      state: where the chain starts.
    """
    if not callable(step):
        raise TypeError("markov's step must be a function (state, params, key) -> (state, sample).")
    return Markov(step, checks.arrays(state, "markov's state"))
