"""What a sweep's checkpoint folder knows its function by.

A release may change what `solve` returns, so stored runs cannot tell an upgrade from another
problem. Instead the function is rehearsed: each call of `solve` is marked as a plain one would be,
and answers with fixed numbers. Any other function must repeat some of its stored runs.
"""

import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._checkpoints import format_1_checks, marks, names, probes, problem
from nasajax._checkpoints.folder import Call, Folder, Path
from nasajax._checkpoints.marks import Code, Exact, Marks, Readings
from nasajax._jax import staging, trees
from nasajax._jax.staging import Staged
from nasajax._jax.trees import Tree
from nasajax._sampling.streams import Reader
from nasajax._solve import driver, outcome, saving
from nasajax._solve.solution import Solution

# The compiled parts of `solve`, whose code is the release's and not the user's.
_PARTS: Tree = driver.in_one_go, outcome.final_objective, outcome.final_quality
_SOLVE = [part.__name__ for part in _PARTS]
_POINTS, _ROUNDING = 4, 1e-3


def _solves(run: Staged) -> int:
    return sum(staging.calls(e, _SOLVE) for e in staging.equations(run.program.jaxpr, _SOLVE))


def _rehearsable(run: Staged) -> bool:
    """Whether it calls `solve` itself, under no `jit` or loop, and does little else."""
    jaxpr = run.program.jaxpr
    direct = sum(staging.calls(equation, _SOLVE) for equation in jaxpr.eqns)
    loops = {e.primitive.name for e in staging.equations(jaxpr, _SOLVE)} & {"scan", "while"}
    return 0 < direct == _solves(run) and not loops and "io_callback" not in run.operations


def _rounding(result: Tree) -> float:
    return max(_ROUNDING, 4 * float(jnp.finfo(jnp.result_type(result, 1.0)).eps))


def _made_up(leaf: jax.ShapeDtypeStruct) -> jax.Array:
    floating = jnp.issubdtype(leaf.dtype, jnp.floating)
    value = np.abs(probes.pattern(leaf, 0)) if floating else np.zeros(leaf.shape, leaf.dtype)
    return jax.device_put(value)


def _rehearsed(fn: Callable[[], Tree], chosen: list[Tree]) -> Marks:
    """The marks of one run, whose numbers join `chosen`. There are none if it cannot be made."""
    calls: list[Marks] = []

    def stand_in(*call: Tree) -> Solution:
        if trees.traced(call):
            raise ValueError("solve is under vmap or grad")
        calls.append(saving.marks_of(*call[:6]) | {"confidence": marks.values(call[6])})
        chosen.append(saving.chosen_numbers(call[0], call[5]))
        like = driver.in_one_go.eval_shape(*call).solution
        return trees.with_keys(jax.tree.map(_made_up, trees.without_keys(like)), like)

    token = saving.STAND_IN.set(stand_in)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = trees.without_keys(fn())
    except ValueError, jax.errors.JaxRuntimeError:  # Such as a setting that fails this run alone.
        return {}
    finally:
        saving.STAND_IN.reset(token)
    sites = {}
    for name, leaf in zip(names.of(result), jax.tree.leaves(result), strict=True):
        if "/" not in name:  # A state is laid out as the release likes.
            total, norm = probes.sketched([leaf])
            error = _rounding(leaf) * norm
            sites[name] = [total.tolist()] * 2, error.tolist()  # Twice, as two misses count.
    return marks.joined([*calls, {"results": [Exact(len(calls)), Readings(sites)]}])


class Saves(Folder):
    """The folder of a sweep. `fn(key, point)` is its function, and `run` that function staged."""

    def __init__(
        self, path: Path, fn: Callable[..., Tree], run: Staged, axes: dict[str, Tree], keys: Tree
    ) -> None:
        self.run, grid = run, list(axes.values())
        callbacks = staging.callbacks(run)
        readers = dict.fromkeys(one for one in callbacks if isinstance(one, Reader))
        self.opaque = any(not isinstance(one, Reader) for one in callbacks)
        found: Marks = {
            "grid": marks.values(grid),
            "seeds": marks.values(keys),
            "axes": [Exact(list(axes))],
            "streamed data": [mark for reader in readers for mark in problem.streamed(reader)],
        }

        lengths = [len(jax.tree.leaves(axis)[0]) for axis in grid]
        points = min(max(lengths, default=1), _POINTS)
        chosen: list[Tree] = []
        self.rehearsed: Marks = {}
        for i in range(points if _rehearsable(run) else 0):  # Along the grid's diagonal.
            places = [(length - 1) * i // max(points - 1, 1) for length in lengths]
            pairs = zip(grid, places, strict=True)
            point = [jax.tree.map(lambda a, j=j: jnp.asarray(a[j]), axis) for axis, j in pairs]
            own = _rehearsed(functools.partial(fn, keys[0], point), chosen)
            self.rehearsed |= {
                f"{name} at the grid's point {places}": one for name, one in own.items()
            }
        code = Code.of(run, without=_SOLVE)
        # A solve's own numbers are among the function's, and a release may change them.
        code = code._replace(operations=None) if _solves(run) else code
        found |= self.rehearsed | {"code or data": [code]}

        def format_1(header: names.Header, _: Tree) -> str | None:
            return format_1_checks.other_input(header, run, chosen, {"grid": grid, "seeds": keys})

        super().__init__(path, Call("sweep", found, lambda _: {}, format_1), None)

    @property
    def in_doubt(self) -> bool:
        """Whether the save that was read last may be another function's, for all its marks show."""
        if "io_callback" in self.run.operations:
            return False
        if self.last["format"] == 1:  # Its methods are gone, so only runs without any can repeat.
            return not self.run.operations & {"scan", "while"}
        if self.rehearsed.keys() & self.last["marks"].keys():
            return False
        return self.opaque or self.last["software"] != self.software

    def require_repeated(self, stored: Tree, again: Tree) -> None:
        """Compares some runs. With other software, rounding may send a few of them elsewhere."""
        same = self.last["software"] == self.software
        rows = zip(names.of(again), jax.tree.leaves(stored), jax.tree.leaves(again), strict=True)
        for name, old, new in rows:
            if "/" in name or not old.size:
                continue
            rounding = 0 if same else _rounding(old)
            old, new = (np.real(a).astype(float).reshape(len(a), -1) for a in (old, new))
            with np.errstate(invalid="ignore"):
                sizes, errors = np.abs(old).max(1), np.abs(new - old).max(1)
                missed = errors > rounding * np.fmax(sizes, np.median(sizes))
            if missed.mean() > (0 if same else 0.1):
                self.require_same(f"results{name} when its runs are repeated")
