"""What a refinement is: an addition to a published method, with a state of its own."""

import re
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

import jax

from nasajax._core.estimator import Estimate, Estimator, Update
from nasajax._core.schedule import Clock
from nasajax._core.step import Position
from nasajax._curvature.low_rank import Euclidean
from nasajax._jax.node import Node
from nasajax._jax.trees import Count, Flag, Tree
from nasajax._levels.composition import Composition, Draw, Move
from nasajax._levels.replay import Replay
from nasajax.sets._base import Set

Updater = Callable[..., Update]
Mover = Callable[..., Position]


class Pause(NamedTuple):
    """What a refinement is told when the run stops for a review."""

    x: Tree  # The answer so far.
    past: Replay
    region: Set
    set_state: Tree
    clock: Clock
    wanted: jax.Array  # If not, the review is ignored, and should do no work.
    last: jax.Array  # Whether the call ends here.


class Fit(NamedTuple):
    """A point that a review has found."""

    x: Tree
    estimate: Estimate  # w and z there.
    sound: jax.Array  # Whether it may be the answer.
    stationary: jax.Array  # Whether it may even if the steps have failed.
    clamped: Count = 0  # A level whose `domain` changes its input there; or 0.
    runaway: Flag = False  # Whether F seems to have no lower bound.


class Review(NamedTuple):
    """What a refinement makes of all the samples so far."""

    restart: jax.Array  # Whether the run should go on from the fit, or in the metric.
    beta: jax.Array  # A safe one to go on with.
    noise: jax.Array  # The size of the error in one step's gradient.
    fit: Fit | None = None
    metric: Euclidean | None = None


class Refinement(Node):
    """A subclass writes the methods that it needs. They stand in the order in which they run.

    In a method's list, each refinement wraps those before it, or takes their result.
    """

    name: ClassVar[str]  # In a method's list and in checkpoints. By default from the class's name.
    static: ClassVar[tuple[str, ...]] = ("preset",)
    preset = False  # Whether one of the usual lists holds it, rather than the user's choice.
    requires: ClassVar[tuple[str, ...]] = ()  # The names of those that it cannot do without.
    reads_mean_gradient = False  # Whether `finish` needs z averaged, rather than the last.
    reviews = False  # Whether the run pauses for its `review`.
    fits = False  # Whether that goes over all the samples, to find the answer.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            cls.name = re.sub("(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def held(self) -> int:
        """The iterations for which it holds x still at the start."""
        return 0

    @property
    def scouted(self) -> int:
        """Those that it then adds before step 0."""
        return 0

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        """Readies it for a problem, or returns None if it has nothing to do there."""
        return self

    def start(self, x: Tree, estimate: Estimate) -> Tree:
        """The first value of its state."""
        return None

    def schedule(self, clock: Clock) -> Clock:
        """Changes tau or beta by the step's number alone."""
        return clock

    def steer(self, state: Tree, clock: Clock) -> Clock:
        """Changes them by its state."""
        return clock

    def move(self, state: Tree, inner: Mover, at: Position, *rest: Tree) -> tuple[Position, Tree]:
        """Wraps `Step.move`, whose other arguments are the `rest`."""
        return inner(at, *rest), state

    def update(
        self, state: Tree, inner: Updater, levels: Composition, move: Move, *draws: Draw
    ) -> tuple[Update, Tree]:
        """Wraps `Estimator.update`."""
        return inner(levels, move, *draws), state

    def transform(self, state: Tree, change: Estimate, move: Move) -> tuple[Estimate, Tree]:
        """Alters the change in w and z, just before it is added."""
        return change, state

    def adapt(self, state: Tree, clock: Clock, move: Move, update: Update, new: Estimate) -> Tree:
        """Learns from the whole step."""
        return state

    def guarded(self, state: Tree) -> Tree:
        """The part of its state that must be finite, or the step is dropped."""
        return state

    def reach(self, states: Mapping[str, Tree]) -> jax.Array | None:
        """How far, squared, the averaged x may trail x. It is given every refinement's state."""
        return None

    def finish(self, at: Position, z: Tree, region: Set, clock: Clock) -> Tree:
        """Corrects the averaged x, once, at the end."""
        return at.x

    def first_memory(self, x: Tree) -> Tree:
        """The first value of what one review hands to the next. Steps cannot change it."""
        return None

    def review(self, memory: Tree, pause: Pause) -> tuple[Review, Tree]:
        """Looks back over the samples from the answer so far, at each pause and at the end."""
        raise NotImplementedError(f"{self.name} must write review, or set reviews = False.")

    def restart(self, state: Tree, review: Review, clock: Clock) -> Tree:
        """Its state when the run goes on from a review's fit, or in its metric."""
        return state
