"""The untuned default's steps against their rules, in NumPy and fed the same samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nasajax as nj
from nasajax._levels.binding import bind
from tests.common import KEY
from tests.test_transcription import LOWER, UPPER, WARM_UP, X0, Problem

pytestmark = pytest.mark.usefixtures("x64")
DEPTH, STEPS = 3, 400
PROBLEM = Problem(DEPTH)
# Heavy tails, so that some moves are shortened.
NOISE = 0.3 * np.random.default_rng(3).standard_t(2, size=(200, 3))


@pytest.fixture(scope="module")
def samples():
    """By step and by level."""

    def rows(number):
        return jnp.array(bind(PROBLEM.on_table(NOISE), X0).draw(KEY, number, 1)[0])[0, :, 0]

    with jax.enable_x64(True):
        return NOISE[jax.jit(jax.vmap(rows))(jnp.arange(WARM_UP + 240 + STEPS, dtype=jnp.int32))]


def linasa(x, dx, w, tau, draw, first, corrected):
    """The changes of w, and the sampled gradient. Only so many levels are `corrected`."""
    values, jacobians, changes = [], [], []
    for i, e in enumerate(draw):
        y = None if i == 0 else (values if first else w)[i - 1]
        values.append(PROBLEM.value(i, x, y, e, np))
        jx, jy = PROBLEM.jacobians(i, x, y, e, np)
        jacobians.append((jx, jy))
        changes.append(tau * (values[i] - w[i]))
        if i < corrected and not first:
            changes[i] += jx @ dx + (jy @ changes[i - 1] if i else 0)
    gradient, row = jacobians[-1]
    for jx, jy in reversed(jacobians[:-1]):
        gradient, row = gradient + row @ jx, None if jy is None else row @ jy
    return *changes, gradient


class Beta:
    """Sets beta so that x forgets where it was in the time that we want."""

    def __init__(self):
        self.value, self.lag, self.power = 1.0, 0 * X0, 0.0

    def adapt(self, x, dx, gradient, objective, z, tau, age, over):
        memory = max(age + 16, 11 / tau)
        time, rate = memory * tau, tau if age < 0 else 12 / (memory + 8)
        settle = 0.4 + 0.08 * time**0.75
        self.power += rate * (size(gradient) - self.power)
        if age < 0:
            first = max(1e-6 * min(x @ x, (objective / self.power) ** 2), 1e-10 * x @ x)
            self.spread, self.force, self.speed = first, z @ z, first / settle
        else:
            now = dx @ dx / tau**2
            self.speed += tau / 2 * (now - self.speed)
            self.lag = shortened(
                (1 - 5 / (memory - 9)) * (self.lag + dx), 2.5 * time * (self.speed + now / 3)
            )
            self.spread += rate * (self.lag @ self.lag - self.spread)
            self.force += rate * (now * over * self.value**2 - self.force)
        beta = np.sqrt(settle * self.force / self.spread)
        if age < 0:
            self.stride = tau / beta
        elif age < 64 or self.lag @ self.lag * self.value**2 > 0.3 * time * self.force:
            self.stride = max(self.stride, tau / beta)
        self.value, self.reach = max(beta, tau / (2.5 * self.stride)), 0.4 * time * self.speed


def size(v):
    return np.abs(v).sum() / np.sqrt(len(v))


def shortened(v, square):
    return v * np.sqrt(square / (v @ v)) if v @ v > square else v


def transcribed(samples, off=None, own_tau=None):
    """The answer, its objective, and the last x, w, z and beta."""
    x, z, ahead, usual, w, beta = X0, 0 * X0, 0.0, 0.0, [0.0] * DEPTH, Beta()
    mean, scouting = np.zeros(7), 0 if own_tau is None or off == "scouting" else 240
    for j, draw in enumerate(samples[: WARM_UP + scouting + STEPS]):
        age = j - WARM_UP
        tau = 2 / (j + 2) if age < 0 else 0.7 * (1 + age / 30) ** -0.8
        tau = own_tau if own_tau is not None and age >= scouting else tau
        sizes, over = np.array([size(z), size(z) / beta.value]), 1
        if age < 0:
            usual = sizes
        elif off != "trust":
            ratios, bound = sizes / usual, max(np.sqrt((age + 16) * 2 * tau / 3), 2)
            rates = np.where(ratios < 1, 3, 12) / (age + 16)
            usual = usual * np.sqrt(1 + rates * (np.minimum(ratios, bound) ** 2 - 1))
            over = max(ratios.max() / bound, 1)
        dx = (age >= 0) * tau * (np.clip(x - z / beta.value / over, LOWER, UPPER) - x)

        turns = range(DEPTH if own_tau is None and off != "reuse" else 1)
        corrected = DEPTH - (off != "plain_objective")
        found = [linasa(x, dx, w, tau, np.roll(draw, -t, 0), j == 0, corrected) for t in turns]
        *changes, gradient = (np.mean(column, 0) for column in zip(*found, strict=True))
        change = tau * (gradient - z)
        lead = 1.5 * (1 - tau) * change * (age >= 0 and off != "lead")
        z, ahead = z + change + lead - ahead, lead
        w = [old + change for old, change in zip(w, changes, strict=True)]
        beta.adapt(x, dx, gradient, w[-1], z, tau, age, over)
        x = x + dx

        now = np.array([*x, w[-1], *z])
        mean += 2 / (max(age, 0) + 2) * (now - mean)
        if off != "fresh_average" and (behind := np.sum((x - mean[:3]) ** 2)) > beta.reach:
            mean = now + np.sqrt(beta.reach / behind) * (mean - now)
    answer = mean[:3] - (off != "final_step") * mean[4:] / beta.value
    return np.clip(answer, LOWER, UPPER), x, *w[:-1], w[-1], z, beta.value


def solved(method):
    box, record = nj.sets.Box(LOWER, UPPER), ("params", "values", "objective", "gradient", "beta")
    found = nj.solve(
        PROBLEM.on_table(NOISE), X0, KEY, STEPS, method=method, constraint=box, record=record
    )
    last = [column[-1] for column in jax.tree.leaves([found.history[name] for name in record])]
    return found.params, *last


def distance(ours, theirs):
    return max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("tau", [None, 0.05])
def test_the_default_follows_its_rules(tau, samples):
    assert distance(solved(nj.linasa(tau)), transcribed(samples, own_tau=tau)) < 1e-9


@pytest.mark.slow_but("trust")
@pytest.mark.parametrize(
    "name", ["plain_objective", "reuse", "trust", "lead", "fresh_average", "final_step", "scouting"]
)
def test_taking_out_a_refinement_removes_its_rule_and_no_other(name, samples):
    tau = 0.05 if name == "scouting" else None
    expected = transcribed(samples, name, tau)
    assert distance(expected, transcribed(samples, own_tau=tau)) > 1e-3
    assert distance(solved(nj.linasa(tau).without(name)), expected) < 1e-9
