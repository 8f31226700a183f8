"""Opens what 0.2.0 and 0.3.0 stored: checkpoints of format 1, and Optax states.

Format 1 named each array by its path through the classes of the time. There, the state of `Lead`
was part of `Rounding`'s, where it can stay: the next step adds both to z.
"""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._checkpoints.names import Entry, Header
from nasajax._core.iteration import Iterate
from nasajax._jax.trees import Array, Tree

# For the fields of each old record, the list of format 2 that they join.
_ITERATE = {
    r"\.(iteration|skipped|streak)": "counts",
    r"\.params": "x",
    r"\.estimate\.(values|objective)": "w",
    r"\.estimate\.gradient": "z",
    r"\.chains": "samplers",
    r"\.inner\[0\]": "set",
    r"\.inner\[1\]": "step",
    r"\.scale": "refinement:adapt_beta",
    r"\.residues": "refinement:rounding",
    r"\.model_state": "model",
    r"\.memory": "estimator",
    r"\.strayed": "strayed",
}
_STATE = {rf"\.iterate{field}": label for field, label in _ITERATE.items()}
_STATE |= {r"\.health": "health", r"\.kept": "output", r"\.reference": "unused"}
_STAGE = {r"\.(run\.(origin|done|steps)|until)": "progress", r"\.found\.draws": "draws"}
_STAGE |= {r"\.found": "unused"}  # What `tol` once measured, which is found afresh.


def migrated(header: Header) -> Header:
    """The same header, with the names that format 2 has for the arrays."""
    paths, solve = [path for path, _, _ in header["contents"]], "start" in header["inputs"]
    rules = {f"^{field}": f"/{label}" for field, label in _STAGE.items() if solve}
    # A sweep's results may hold states anywhere. Each is known by its first three fields.
    for path, *following in zip(paths, paths[1:], paths[2:], strict=False):
        start = path.removesuffix(".iteration")
        if path != start and following == [f"{start}.skipped", f"{start}.streak"]:
            old = start.removesuffix(".iterate")
            new = old.removeprefix(".run.state") if solve else old
            new = new.removesuffix(".copies") + "/bootstrap" * new.endswith(".copies")
            for field, label in (_ITERATE if old == start else _STATE).items():
                rules[f"^{re.escape(old)}{field}"] = f"{new}/{label}"

    names, lengths = [], collections.Counter[str]()
    for path in paths:
        if joined := next((new for old, new in rules.items() if re.match(old, path)), None):
            names.append(f"{joined}[{lengths[joined]}]")
            lengths[joined] += 1
        else:
            names.append(re.sub(r"^\.run\.history", "/history", path) if solve else path)

    inputs = dict(header["inputs"])
    if solve:  # A resumed state is now known by its counts and its x, which came first.
        inputs["start"] = inputs["start"][: 2 * lengths["/x"] + 3]
    contents = [[name, *entry[1:]] for name, entry in zip(names, header["contents"], strict=True)]
    return header | {"kind": "solve" if solve else "sweep", "inputs": inputs, "contents": contents}


def converted(stored: dict[str, np.ndarray], wanted: list[Entry]) -> dict[str, np.ndarray]:
    """The arrays, less those that are no longer used, and with those that are new or changed."""
    # Where the sandwich now gives the intervals, the bootstrap's copies have no work left.
    copied = any("/bootstrap/" in name for name, _, _ in wanted)
    unused = r"/unused\[\d+\]$" + ("" if copied else "|/bootstrap/")
    found = {name: array for name, array in stored.items() if not re.search(unused, name)}
    for name, shape, dtype in wanted:  # A stored solution was never judged.
        solution, field = name.rpartition(".")[::2]
        if field in ("excess", "settled") and f"{solution}.status" in stored:
            found.setdefault(name, np.full(shape, np.nan if field == "excess" else False, dtype))
    for name, beta in stored.items():
        if name.endswith("/refinement:adapt_beta[0]"):
            prefix = name.removesuffix("/refinement:adapt_beta[0]")
            lag = sum(other.startswith(f"{prefix}/x[") for other in stored)
            force, power = (f"{prefix}/refinement:adapt_beta[{lag + i}]" for i in (2, 4))
            found[force], found[power] = _free_of_squares(beta, stored[force], stored[power])
    return found


def _free_of_squares(beta: Array, force: Array, power: Array) -> tuple[Tree, Tree]:
    """Format 1 kept these two in the square of F's units."""
    return np.asarray(force / beta / beta), np.asarray(np.sqrt(power))


_OPTAX_FIELDS = {
    "sampler_states": "chains",
    "set_state": "inner/0",
    "step_state": "inner/1",
    "estimator_state": "memory",
    "refinements/adapt_beta/overshoot": "scale/ragged",
    "refinements/adapt_beta": "scale",
    "refinements/rounding": "residues",
}


def upgrade_state(stored: Tree, like: Tree) -> Tree:
    """Gives today's layout to an Optax state that you saved with version 0.3.0.

    Args:
      stored: the state, or any pytree that holds it, as the nested dicts and lists that Orbax or
        Flax returns when it restores with no target.
      like: the same pytree, with a new state from the transformation's `init`.
    """

    def text(path: jax.tree_util.KeyPath) -> str:
        return "".join(f"/{jax.tree_util.keystr((key,), simple=True)}" for key in path)

    arrays = {text(path): leaf for path, leaf in jax.tree.leaves_with_path(stored)}

    def find(name: str, leaf: Tree) -> jax.Array:
        if name not in arrays or np.shape(arrays[name]) != np.shape(leaf):
            raise ValueError(f"stored has no {name} of shape {np.shape(leaf)}, as like needs.")
        return jnp.asarray(arrays[name], jnp.result_type(leaf))

    def restored(path: jax.tree_util.KeyPath, node: Tree) -> Tree:
        def field(inner: jax.tree_util.KeyPath, leaf: Tree) -> Tree:
            name = text(inner)
            for new, old in _OPTAX_FIELDS.items():
                name = re.sub(f"^/{new}", f"/{old}", name)
            added = name.startswith(("/refinements", "/pace", "/allocations"))
            return leaf if added else find(text(path) + name, leaf)

        if not isinstance(node, Iterate):
            return find(text(path), node)
        new = jax.tree.map_with_path(field, node)
        if (scale := new.refinements.get("adapt_beta")) is not None:
            force, power = map(jnp.asarray, _free_of_squares(scale.beta, scale.force, scale.power))
            new.refinements["adapt_beta"] = scale._replace(force=force, power=power)
        return new

    return jax.tree.map_with_path(restored, like, is_leaf=lambda node: isinstance(node, Iterate))
