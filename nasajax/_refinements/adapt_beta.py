"""Chooses beta as the run goes, from the path of x alone.

Near a minimum of curvature h, x is a damped particle shaken by noise. Its mean squared distance
from its own average, over its mean squared speed, is beta / h: its autocorrelation time. Far from
a minimum it drifts, and the same ratio is large. So we pick the time that we want, and set beta to
give it. Only ratios enter, so the units of F and x do not matter.

Time is counted in units of 1 / tau steps. The constants were fitted together on about 40 problems;
after changing one, run `make accuracy` and `make compare`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from nasajax._core.estimator import Estimate, Estimator, Update
from nasajax._core.refinement import Refinement, Review
from nasajax._core.schedule import Clock
from nasajax._jax import trees
from nasajax._jax.trees import Scalar, Tree
from nasajax._levels.composition import Composition, Move
from nasajax.sets._base import Set


class Window(NamedTuple):
    """The stretch of the run that counts as recent."""

    steps: jax.Array
    tau: jax.Array
    rate: jax.Array  # The weight of this step in a mean over it.


def recent(clock: Clock) -> Window:
    tau = jnp.maximum(clock.tau, 1e-9)
    steps = jnp.maximum(clock.age + 16, 11 / tau)
    return Window(steps, tau, jnp.where(clock.age < 0, tau, 12 / (steps + 8)))


class Overshoot(NamedTuple):
    """Where z is no average x moves raggedly, so the rules below read an average of its moves.

    That hides a step so long that x overshoots and comes back, so this looks for one.
    """

    velocity: Tree
    last: Tree  # The last move.
    swing: jax.Array  # A short mean of the product of successive moves, negated.
    size: jax.Array  # The same of their squares.
    stiffness: jax.Array  # The least beta / tau to allow.

    def after(self, dx: Tree, tau: Scalar, beta: Scalar, memory: Scalar) -> Overshoot:
        now = -trees.dot(dx, self.last), (trees.square(dx) + trees.square(self.last)) / 2
        swing, size = trees.toward((self.swing, self.size), now, 0.05)
        overshot = swing > 0.5 * size
        stiffness = jnp.where(overshot, 2 * beta / tau, self.stiffness * (1 - 1 / memory))
        velocity = trees.toward(self.velocity, dx, tau)
        return Overshoot(velocity, dx, jnp.where(overshot, 0, swing), size, stiffness)


class Scale(NamedTuple):
    beta: jax.Array
    lag: Tree  # x less a recent average of it.
    spread: jax.Array  # The mean of |lag|².
    force: jax.Array  # The mean of |u - x|², had beta always been what it is now.
    speed: jax.Array  # A short mean of |u - x|².
    power: jax.Array  # The mean size of a sampled gradient.
    stride: jax.Array  # The largest tau / beta at which x was seen to drift.
    reach: jax.Array  # How far, squared, noise alone could have taken x from its average.
    overshoot: Overshoot | None = None


class AdaptBeta(Refinement):
    """Sets beta from the path of x, so that no units need be known."""

    static = ("delay", "momentum")
    delay: int
    momentum: bool

    def bind(self, estimator: Estimator, levels: Composition, x: Tree, region: Set) -> Self | None:
        return self.replace(delay=estimator.delay(levels), momentum=estimator.momentum)

    def start(self, x: Tree, estimate: Estimate) -> Scale:
        zero, still = jnp.zeros_like(trees.square(x)), trees.zeros(x)
        overshoot = None if self.momentum else Overshoot(still, still, zero, zero, zero)
        return Scale(zero + 1, still, zero, zero, zero, zero, zero, zero, overshoot)

    def guarded(self, state: Scale) -> Scale:
        return state._replace(lag=None)  # Its length is in the spread.

    def steer(self, state: Scale, clock: Clock) -> Clock:
        return clock._replace(beta=state.beta)

    def restart(self, state: Scale, review: Review, clock: Clock) -> Scale:
        beta, power, lag = review.beta, review.noise, trees.zeros(state.lag)
        speed = (power / beta) ** 2 * clock.tau / 2
        new = Scale(beta, lag, speed, speed, speed, power, clock.tau / beta, 0 * speed)
        return trees.cast(new._replace(overshoot=trees.zeros(state.overshoot)), state)

    def adapt(self, old: Scale, clock: Clock, move: Move, update: Update, new: Estimate) -> Scale:
        if update.tau is None and self.momentum:
            raise ValueError("This estimator's z is no average. Declare it, with momentum = False.")
        # The move that was meant, not the one that rounding left.
        x, dx = move.x, move.dx if move.lost is None else trees.add(move.dx, move.lost)
        dx = clock.metric.of_move(dx)
        age, warm, (memory, tau, rate) = clock.age, clock.age < 0, recent(clock)
        time, delay = memory * tau, self.delay
        # With no momentum a wild sample goes straight in, so steps are shorter, once grown.
        caution = 0.08 + (0 if old.overshoot is None else 0.28 * memory / (memory + 300))
        # The time to forget: ever more of it in the run, which is what averaging needs.
        settle = 0.4 + caution * jnp.sqrt(time * jnp.sqrt(time))
        settle += (delay + 1) ** 2 / 2 if delay else 0  # Slower than a delay's swings.

        overshoot = (
            None if old.overshoot is None else old.overshoot.after(dx, tau, old.beta, memory)
        )
        now = trees.square(dx if overshoot is None else overshoot.velocity) / tau**2
        speed = trees.toward(old.speed, now, tau / 2)
        lag = trees.scale(1 - 5 / (memory - 9), trees.add(old.lag, dx))
        # Once x slows, the way that it came says nothing of where it is, so forget it.
        distance = jnp.minimum(size := trees.square(lag), 2.5 * time * (speed + now / 3))
        lag = trees.scale(jnp.where(size > 0, jnp.sqrt(distance / size), 1), lag)

        power = trees.toward(
            old.power, trees.magnitude(clock.metric.of_slope(update.gradient)), rate
        )
        spread = trees.toward(old.spread, distance, rate)
        # A move that was cut short counts in part: for nothing, instability would go unchecked,
        # and in full, a rare event would freeze the run.
        force = trees.toward(old.force, now * clock.shortened, rate)
        first = _first_distance(x, new.objective, power)
        spread, force, speed = trees.select(
            warm, (first, first / settle, first / settle), (spread, force, speed)
        )

        # No square has F's units, which could take it out of float32's range.
        z = clock.metric.of_slope(new.gradient)
        unit = jnp.where(
            warm, power * jnp.sqrt(trees.square(trees.scale(1 / power, z)) / force), old.beta
        )
        beta = unit * jnp.sqrt(settle * force / spread)
        known = (beta > 0) & jnp.isfinite(beta)
        beta = jnp.where(known, beta, old.beta)
        # Where F is flat x never settles, and the step would grow for ever. Only drift may raise
        # it, after the first steps, which are too few to show drift. Noise alone gives about a
        # fifth of time * force, by the 5 in the lag's decay, and a lower threshold sends runs away.
        drifting = (distance > 0.3 * time * force) | (age < 64)
        stride = jnp.where(warm, tau / beta, jnp.maximum(old.stride, drifting * tau / beta))
        beta = jnp.maximum(beta, tau / (2.5 * stride))
        if overshoot is not None:
            beta = jnp.maximum(beta, tau * overshoot.stiffness)
            z = trees.scale(old.beta / tau, overshoot.velocity)  # A tiny sample would leap.
        # A wild sample in the warm-up can leave steps too small to change x, or to be measured.
        visible = (
            tau * power * _beta_at_rounding(clock.metric.of_move(x), trees.scale(1 / power, z))
        )
        beta = jnp.where((age < 512) & (visible > 0), jnp.minimum(beta, visible), beta)
        force = jnp.where(known, force * (unit / beta) ** 2, 0)
        return Scale(beta, lag, spread, force, speed, power, stride, 0.4 * time * speed, overshoot)


def _beta_at_rounding(x: Tree, z: Tree) -> jax.Array:
    """The beta at which z / beta is a few roundings of x."""
    blur = jax.tree.map(lambda a, b: 16 * jnp.finfo(a.dtype).eps * jnp.abs(a * b), x, z)
    return trees.square(z) / trees.total(blur)


def _first_distance(x: Tree, objective: jax.Array, power: jax.Array) -> jax.Array:
    """The square of a safe first move. Drift multiplies it within a few steps."""
    size, fall = trees.square(x), (objective / power) ** 2
    guess = 1e-6 * jnp.where((size > 0) & (fall > 0), jnp.minimum(size, fall), jnp.fmax(size, fall))
    return jnp.maximum(jnp.where((guess > 0) & jnp.isfinite(guess), guess, 1e-12), 1e-10 * size)
