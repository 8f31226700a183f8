"""Splits a user's function into its structure and its numbers.

`jit` recognises a function by identity and bakes in what it closes over. So a new lambda
compiles again, a table is copied into the program, and a changed global goes unseen. We trace
users' functions afresh on each call, which takes about a millisecond, and pass the arrays and
scalars that they mention as arguments. Two functions of the same structure share one program.
"""

import dataclasses
import functools
import hashlib
import math
import operator
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from nasajax._jax.node import Node
from nasajax._jax.trees import Array, Tree

_FOREIGN = frozenset({"debug_callback", "debug_print", "ffi_call", "io_callback", "pure_callback"})
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class _Fingerprint:
    """A nested tuple that is hashed once."""

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fingerprint) and self.parts == other.parts

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.parts)

    def __repr__(self) -> str:
        return self.digest


def digest(value: object) -> str:
    """Names a structure in a way that another process will too: by its text, less addresses."""
    return hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class _Program:
    fingerprint: Hashable
    inputs: Any
    outputs: Any
    jaxpr: Any = dataclasses.field(compare=False, repr=False)


class Staged(Node):
    """A traced function. It is a pytree whose leaves are the values it closed over."""

    static = ("program",)

    def __init__(self, program: _Program, constants: list[Array]) -> None:
        self.program, self.constants = program, constants

    def __call__(self, *args: Tree) -> Tree:
        flat = jax.tree.leaves(args)
        results = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.constants, *flat)
        return jax.tree.unflatten(self.program.outputs, results)

    @property
    def result(self) -> Tree:
        """The shapes and dtypes that a call returns."""
        avals = (var.aval for var in self.program.jaxpr.outvars)
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return jax.tree.unflatten(self.program.outputs, shapes)

    @property
    def work(self) -> int:
        """A rough count of the operations in one call."""
        return _work(self.program.jaxpr)

    @property
    def operations(self) -> frozenset[str]:
        """The names of the primitives in it."""
        return _operations(self.program)

    def reads(self, *path: int) -> bool:
        """Whether the result depends on the argument, or the part of one, at these positions."""
        jaxpr = self.program.jaxpr
        _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        args = jax.tree.unflatten(self.program.inputs, used[len(self.constants) :])
        return any(jax.tree.leaves(functools.reduce(operator.getitem, path, args)))


def is_staged(node: object) -> bool:
    return isinstance(node, Staged)


def stage(fn: Callable[..., Tree], *args: Tree, differentiable: int = 0) -> Staged:
    """Traces `fn(*args)`. It may later be differentiated in the first `differentiable` of them."""
    # The new lambda defeats JAX's own cache of traces, which would miss a changed global.
    closed, result = jax.make_jaxpr(lambda *a: fn(*a), return_shape=True)(*args)
    jaxpr, constants = _hoist(closed)
    structures = jax.tree.structure(args), jax.tree.structure(result)
    staged = Staged(_Program(_fingerprint(jaxpr), *structures, jaxpr), constants)
    if not differentiable or not any(e.primitive.name in _CUSTOM_RULES for e in equations(jaxpr)):
        return staged

    # Custom derivative rules are opaque until used, so tell them apart by what they trace to.
    def pullback(staged: Staged, *args: Tree) -> Tree:
        varied, fixed = args[:differentiable], args[differentiable:]
        value, pull = jax.vjp(lambda *varied: staged(*varied, *fixed), *varied)
        return pull(value)

    rules = _fingerprint(jax.make_jaxpr(pullback)(staged, *args))
    both = _Fingerprint(staged.program.fingerprint, rules)
    return staged.replace(program=dataclasses.replace(staged.program, fingerprint=both))


def calls_out(tree: Tree) -> bool:
    """Whether any function in it calls out of JAX."""
    return any(
        is_staged(node) and node.operations & _FOREIGN for node in jax.tree.leaves(tree, is_staged)
    )


def calls(equation: core.JaxprEqn, names: Collection[str]) -> bool:
    """Whether it is a call of a jitted function with one of these names."""
    return equation.params.get("name") in names


def equations(jaxpr: core.Jaxpr, without: Collection[str] = ()) -> Iterator[core.JaxprEqn]:
    """Every equation, with those in loops and in calls, but for calls of these names."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in () if calls(equation, without) else core.jaxprs_in_params(equation.params):
            yield from equations(inner, without)


def contents(node: Staged | Array, without: Collection[str] = ()) -> tuple[list[str], list[Array]]:
    """The names of a function's operations, and all its constants. An array is a constant."""
    if not isinstance(node, Staged):
        return [], [node]
    names, values = [], list(node.constants)
    for equation in equations(node.program.jaxpr, without):
        names.append(equation.primitive.name)
        atoms: list[Any] = [a for a in equation.invars if isinstance(a, core.Literal)]
        for param in () if calls(equation, without) else jax.tree.leaves(equation.params):
            if isinstance(param, core.Jaxpr | core.ClosedJaxpr):
                values += getattr(param, "consts", ())
                outputs = getattr(param, "jaxpr", param).outvars
                atoms += [a for a in outputs if isinstance(a, core.Literal)]
        values += [
            np.asarray(a.val, a.aval.dtype) for a in atoms if a.aval.dtype != jax.dtypes.float0
        ]
    return names, values


def callbacks(staged: Staged) -> list[object]:
    """The Python functions that it calls by `pure_callback`."""
    found = (e for e in equations(staged.program.jaxpr) if e.primitive.name == "pure_callback")
    return [equation.params["callback"].callback_func for equation in found]


def rounding(jaxpr: core.Jaxpr) -> float:
    """The relative error of its coarsest arithmetic."""
    dtypes: set[Any] = {jnp.result_type(float)}
    for equation in equations(jaxpr):
        dtypes.update(getattr(var.aval, "dtype", bool) for var in equation.outvars)
        # Accelerators round the factors of a matrix product unless they are told not to.
        if equation.params.get("precision", True) is None and jax.default_backend() != "cpu":
            dtypes.add(jnp.bfloat16)
    return max(float(jnp.finfo(d).eps) for d in dtypes if jnp.issubdtype(d, jnp.floating))


@functools.lru_cache(maxsize=64)
def _operations(program: _Program) -> frozenset[str]:
    return frozenset(equation.primitive.name for equation in equations(program.jaxpr))


def _work(jaxpr: core.Jaxpr) -> int:
    work = 0
    for equation in jaxpr.eqns:
        inner = sum(map(_work, core.jaxprs_in_params(equation.params)))
        atoms = equation.outvars + (equation.invars if "dot" in equation.primitive.name else [])
        own = max((math.prod(getattr(a.aval, "shape", ())) for a in atoms), default=0)
        # A while loop's length is unknown, so guess it.
        trips = 10 if equation.primitive.name == "while" else equation.params.get("length", 1)
        work += inner * trips if inner else own
    return work


def _hoist(closed: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Array]]:
    """Makes leading inputs of a jaxpr's constants and scalar literals."""
    jaxpr = closed.jaxpr
    variables, values = list(jaxpr.constvars), list(closed.consts)

    def lift(atom: Any) -> core.Var | core.Literal:
        aval = atom.aval
        if not isinstance(atom, core.Literal) or aval.dtype == jax.dtypes.float0:
            return atom
        variables.append(core.Var(aval))
        values.append(np.asarray(atom.val, aval.dtype))
        return variables[-1]

    # XLA turns a power with a known exponent into a product or a root, so leave those.
    eqns = [
        e if e.primitive.name == "pow" else e.replace(invars=[lift(a) for a in e.invars])
        for e in jaxpr.eqns
    ]
    outvars = [lift(atom) for atom in jaxpr.outvars]
    invars = [*variables, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=invars, eqns=eqns, outvars=outvars), values


def _fingerprint(closed: core.Jaxpr | core.ClosedJaxpr) -> _Fingerprint:
    """Equal for two jaxprs only if they compute the same function."""
    jaxpr = getattr(closed, "jaxpr", closed)
    names: dict[core.Var, int] = {}

    def define(var: core.Var) -> Hashable:
        return names.setdefault(var, len(names)), var.aval

    def use(atom: core.Var | core.Literal) -> Hashable:
        return (_value(atom.val), atom.aval) if isinstance(atom, core.Literal) else names[atom]

    def equation(e: core.JaxprEqn) -> Hashable:
        params = e.params["call_jaxpr"] if e.primitive.name in _CUSTOM_RULES else e.params
        return e.primitive, _value(params), tuple(map(use, e.invars)), tuple(map(define, e.outvars))

    return _Fingerprint(
        _value(getattr(closed, "consts", ())),
        tuple(map(define, [*jaxpr.constvars, *jaxpr.invars])),
        tuple(map(equation, jaxpr.eqns)),
        tuple(map(use, jaxpr.outvars)),
    )


_inner_fingerprint = functools.lru_cache(maxsize=512)(_fingerprint)


def _value(value: object) -> Hashable:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _inner_fingerprint(value)
    if isinstance(value, dict):
        return tuple((name, _value(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_value, value))
    if isinstance(value, float) or hasattr(value, "__array__"):
        if isinstance(value, jax.core.Tracer):
            return object()  # Equal to nothing else.
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        return np.asarray(value).tobytes()
    return value if isinstance(value, Hashable) else object()
