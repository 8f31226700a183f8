"""Works out how each value in a jaxpr depends on the rows of a batch.

A value's form holds for its tangent too. JAX's own derivatives keep it, and custom ones are read.
"""

import enum
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from nasajax._jax import axes
from nasajax._jax.axes import Equation, Labels


class Free(NamedTuple):
    """Reads no row, and is constant along all axes but these."""

    varies: frozenset[int]


class PerRow(NamedTuple):
    """Entry j of `axis` reads only row j // stride % rows, and every row is treated alike."""

    axis: int
    rows: int
    stride: int = 1


class Pooled(enum.Enum):
    SUM = "c + the sum of h(row)"
    LOG = "the logarithm of a SUM"
    UNKNOWN = "anything"


Form = Free | PerRow | Pooled
Forms = list[Form]
_Run = Callable[[Any, Sequence[Form]], Forms]
SUM, LOG, UNKNOWN = Pooled.SUM, Pooled.LOG, Pooled.UNKNOWN

_CALLS = "call closed_call custom_jvp_call custom_vjp_call jit remat2".split()
# JAX's rule for this is its true derivative, in a form that reading the rule cannot bear out.
_TRUSTED = re.compile(rf"_logsumexp_impl at {re.escape(jax.__path__[0])}")
_COPIES = """
    copy device_put name optimization_barrier reshard sharding_constraint stop_gradient
""".split()
_PRODUCTS = "conv_general_dilated dot_general mul".split()
_SUMMING = "conv_general_dilated dot_general reduce_sum scatter-add scatter-sub".split()
_MOVES = """
    broadcast_in_dim concatenate convert_element_type dynamic_slice dynamic_update_slice gather pad
    reshape rev scatter select_n slice split squeeze stack tile transpose unstack
""".split()
_LINEAR = "add add_any cumsum neg reduce_sum reduce_window_sum scatter-add scatter-sub sub".split()
_CHANGES: dict[tuple[str, Form], Form] = {("log", SUM): LOG, ("log1p", SUM): LOG, ("exp", LOG): SUM}


def free(atom: Any) -> Free:
    return Free(frozenset(a for a, size in enumerate(getattr(atom.aval, "shape", ())) if size > 1))


def outputs(program: Any, rows: Sequence[int | None], alike: bool = True) -> Forms:
    """The forms of what a staged program returns, given the rows, if any, in its last inputs.

    Unless rows must be treated `alike`, each may meet numbers of its own, such as noise.
    """
    counts = [None] * (len(program.jaxpr.invars) - len(rows)) + list(rows)
    pairs = zip(program.jaxpr.invars, counts, strict=True)
    inputs = [PerRow(0, count) if count else free(var) for var, count in pairs]
    return forms(program.jaxpr, inputs, custom=alike, alike=alike)


def forms(jaxpr: Any, inputs: Sequence[Form], custom: bool = True, alike: bool = True) -> Forms:
    """The forms of the results. With `custom`, custom derivative rules must bear them out."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    makers: dict[int, Equation] = {}

    def read(atom: Any) -> Form:
        form = known.get(id(atom)) or free(atom)
        return form if alike or not isinstance(form, Free) else Free(frozenset())

    for e in jaxpr.eqns:
        results = _apply(e, list(map(read, e.invars)), custom, alike)
        if results == [UNKNOWN] and e.primitive.name == "add":
            orders = e.invars, e.invars[::-1]
            results = [LOG] if any(_logsumexp(a, b, makers, read) for a, b in orders) else results
        for var, form in zip(e.outvars, results, strict=True):
            tight = Free(form.varies & free(var).varies) if isinstance(form, Free) else form
            known[id(var)], makers[id(var)] = tight, e
    return list(map(read, jaxpr.outvars))


def _apply(e: Equation, args: Forms, custom: bool, alike: bool) -> Forms:
    name, run = e.primitive.name, functools.partial(forms, custom=custom, alike=alike)
    if name in _COPIES:
        return args
    if name in _CALLS:
        results = run(body := next(iter(core.jaxprs_in_params(e.params))), args)
        read = custom and "custom" in name and not _TRUSTED.match(body.debug_info.func_src_info)
        return _with_rule(e, args, results) if read else results
    if name in _CONTROL:
        return _CONTROL[name](e, args, run)
    if any(isinstance(form, Pooled) for form in args):
        return [_pooled(e, args)] * len(e.outvars)
    if name == "reshape":
        return [_reshaped(e, args[0])]
    if name == "concatenate" and isinstance(args[0], PerRow) and len(set(args)) == 1:
        return args[:1]  # Even along the rows, as each part holds whole rounds of them.
    return _labelled(e, args, axes.labels(e))


def _join(a: Form, b: Form) -> Form:
    """A form that both have."""
    a, b = (b, a) if isinstance(b, Free) else (a, b)
    if not isinstance(a, Free):
        return a if a == b else UNKNOWN
    if isinstance(b, Free):
        return Free(a.varies | b.varies)
    return UNKNOWN if isinstance(b, PerRow) and b.axis in a.varies else b


def _labelled(e: Equation, args: Forms, labels: Labels) -> Forms:
    pairs, results = list(zip(args, labels, strict=False)), labels[len(args) :]
    if e.effects or any(isinstance(form, Pooled) for form in args):  # Mutable arrays may hold rows.
        return [UNKNOWN] * len(results)
    uneven = {None, *(own[a] for form, own in pairs if isinstance(form, Free) for a in form.varies)}
    rows = {(own[form.axis], *form[1:]) for form, own in pairs if isinstance(form, PerRow)}
    if not rows:
        return [Free(frozenset(a for a, x in enumerate(own) if x in uneven)) for own in results]
    label, count, stride = rows.pop()
    if rows or label in uneven:  # Rows meet other rows, or something that tells their positions.
        return [UNKNOWN] * len(results)
    # Sums of booleans and short integers saturate or wrap.
    sums = e.primitive.name in _SUMMING and all(
        _real(var) or var.aval.dtype.itemsize > 2 for var in e.outvars
    )
    reduced = SUM if sums else UNKNOWN
    return [PerRow(own.index(label), count, stride) if label in own else reduced for own in results]


def _real(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _pooled(e: Equation, args: Forms) -> Form:
    """Sums pass through affine maps, and their logarithms through moves and shifts."""
    name, at = e.primitive.name, [i for i, form in enumerate(args) if not isinstance(form, Free)]
    form = functools.reduce(_join, (args[i] for i in at))
    # Integers round, and may be indices. So all that a count may do is become a float.
    atoms = e.outvars + [e.invars[i] for i in at if name != "convert_element_type"]
    if not all(map(_real, atoms)):
        return UNKNOWN
    if form is SUM:
        kept = name in _LINEAR or (name in _PRODUCTS and len(at) == 1)
        kept = kept or (name, at) in (("div", [0]), ("triangular_solve", [1]))
    else:
        kept = (name, at) in (("add", [0]), ("add", [1]), ("sub", [0]))
    return form if kept or name in _MOVES else _CHANGES.get((name, form), UNKNOWN)


def _reshaped(e: Equation, form: Form) -> Form:
    """Follows axes by their spans in the flat array: from one step along each, to all of it."""

    def spans(shape: Sequence[int], order: Sequence[int]) -> dict[int, tuple[int, int]]:
        sizes = [max(shape[a], 1) for a in order]
        return {a: (math.prod(sizes[i + 1 :]), math.prod(sizes[i:])) for i, a in enumerate(order)}

    before, after = axes.shapes(e)
    old = spans(before, e.params["dimensions"] or range(len(before)))
    new = spans(after, range(len(after))).items()
    if isinstance(form, PerRow):
        step = old[form.axis][0] * form.stride
        inside = [(a, lo) for a, (lo, hi) in new if step % lo == hi % (step * form.rows) == 0]
        return PerRow(inside[0][0], form.rows, step // inside[0][1]) if inside else UNKNOWN
    assert isinstance(form, Free)
    uneven = [old[a] for a in form.varies]
    return Free(frozenset(a for a, (lo, hi) in new if any(lo % v and u % hi for u, v in uneven)))


def _logsumexp(log: Any, shift: Any, makers: dict[int, Equation], read: Callable) -> bool:
    """Whether these add up to log Σ exp(rows - shift) + shift, in which any shift cancels."""
    chain: list[Equation] = []
    while len(chain) < 4 and (e := makers.get(id(log))):
        name, log = e.primitive.name, (e.invars or [None])[0]
        scales = name == "abs" or (name == "div" and isinstance(read(e.invars[1]), Free))
        chain += [] if scales and len(chain) == 1 else [e]
    if [e.primitive.name for e in chain] != ["log", "reduce_sum", "exp", "sub"]:
        return False
    summed, (values, taken) = chain[1].params["axes"], chain[3].invars
    placed: Sequence[int] = ()
    if taken is not shift and (e := makers.get(id(taken))) and "broadcast_dimensions" in e.params:
        taken, placed = e.invars[0], e.params["broadcast_dimensions"]
    aligned = not shift.aval.ndim or (placed and [*placed] == axes.others(values.aval.ndim, summed))
    form = read(values)
    return bool(taken is shift and aligned and isinstance(form, PerRow) and form.axis in summed)


def _with_rule(e: Equation, args: Forms, results: Forms) -> Forms:
    """Joins the forms of a custom rule's results with those of their tangents."""
    varied = [i for i, atom in enumerate(e.invars) if i >= e.params["num_consts"] and _real(atom)]
    moved = [i for i, var in enumerate(e.outvars) if _real(var)]

    def tangents(primals: list[Any], given: list[Any]) -> list[Any]:
        def call(*values: Any) -> list[Any]:
            operands = dict(enumerate(primals)) | dict(zip(varied, values, strict=True))
            out = e.primitive.bind(*operands.values(), **e.primitive.get_bind_params(e.params))
            return [out[i] for i in moved]

        # Transposing the pullback serves `custom_vjp` too, where `jax.jvp` fails.
        value, pull = jax.vjp(call, *(primals[i] for i in varied))
        return jax.linear_transpose(pull, value)(tuple(given))[0]

    try:
        avals = [atom.aval for atom in e.invars]
        rule = jax.make_jaxpr(tangents)(avals, [avals[i] for i in varied])
    except Exception:  # A rule may refuse, or not be linear.
        return _labelled(e, args, axes.leading(e, 0))
    # Rules call their own functions, so those within are taken on trust.
    given = [UNKNOWN if args[i] is LOG else args[i] for i in varied]
    found = dict(zip(moved, forms(rule, args + given, custom=False), strict=True))
    return [_join(form, found.get(i, form)) for i, form in enumerate(results)]


def _settled(step: Callable[[Forms], Forms], carry: Forms) -> Forms:
    """Forms that hold after any number of steps."""
    while (wider := list(map(_join, carry, step(carry), strict=False))) != carry:
        carry = wider
    return carry


def _cond(e: Equation, args: Forms, run: _Run) -> Forms:
    if not isinstance(args[0], Free):
        return [UNKNOWN] * len(e.outvars)
    results = zip(*(run(branch, args[1:]) for branch in e.params["branches"]), strict=True)
    return [functools.reduce(_join, choices) for choices in results]


def _while(e: Equation, args: Forms, run: _Run) -> Forms:
    first, start = e.params["cond_nconsts"], len(args) - len(e.outvars)

    def step(carry: Forms) -> Forms:
        # Under `vmap` the test has the carry's leading axes, and each entry stops by itself.
        (going,) = run(e.params["cond_jaxpr"], args[:first] + carry)
        return [_join(going, new) for new in run(e.params["body_jaxpr"], args[first:start] + carry)]

    return _settled(step, args[start:])


def _scan(e: Equation, args: Forms, run: _Run) -> Forms:
    def shifted(form: Form, by: int) -> Form:
        if isinstance(form, PerRow):
            return form._replace(axis=form.axis + by) if form.axis + by >= 0 else UNKNOWN
        if isinstance(form, Free):
            return Free(frozenset(a + by for a in (-1, *form.varies) if a + by >= 0))
        return form

    body = e.params["jaxpr"]
    end = sum(a.aval.shape == b.shape for a, b in zip(e.invars, body.in_avals, strict=True))
    count = sum(a.aval.shape == b.shape for a, b in zip(e.outvars, body.out_avals, strict=True))
    if not count and any(isinstance(form, PerRow) and not form.axis for form in args[end:]):
        return _labelled(e, args, axes.leading(e, 0)[:end] + axes.leading(e, 1)[end:])  # `lax.map`.

    def step(carry: Forms) -> Forms:
        return run(body, args[: end - count] + carry + [shifted(form, -1) for form in args[end:]])

    carry = _settled(step, args[end - count : end])
    return carry + [shifted(form, 1) for form in step(carry)[count:]]


def _linear_solve(e: Equation, args: Forms, run: _Run) -> Forms:
    sizes, jaxprs = e.params["const_lengths"], e.params["jaxprs"]
    start, sides = sizes.matvec + sizes.vecmat, args[sum(sizes) :]
    solver = args[start : start + sizes.solve]

    def step(x: Forms) -> Forms:
        # The tangent solves for that of b - A x.
        products = run(jaxprs.matvec, args[: sizes.matvec] + x[: len(sides)])
        return run(jaxprs.solve, solver + list(map(_join, sides, products, strict=True)))

    return _settled(step, run(jaxprs.solve, solver + sides))


_CONTROL = {"cond": _cond, "custom_linear_solve": _linear_solve, "scan": _scan, "while": _while}
