"""The axes along which each primitive acts entry by entry, written as for `einsum`.

Each operand and result gets a label for each axis. Fixing a label's index in the operands gives
that index of the results, by one function for every index. A label that no result has is reduced.
An axis labelled None promises nothing.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from nasajax._jax import lanes

Labels = list[Sequence[Hashable]]  # For each operand, and then for each result.
Equation = Any  # JAX types its atoms' values too loosely to have shapes.


def shapes(e: Equation) -> list[tuple[int, ...]]:
    return [getattr(atom.aval, "shape", ()) for atom in (*e.invars, *e.outvars)]


def others(rank: int, axes: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(axes))


def _but(e: Equation, *axes: int) -> Labels:
    return [[None if a in axes else a for a in range(len(shape))] for shape in shapes(e)]


def _unresized(e: Equation) -> Labels:
    sizes = zip(*filter(None, shapes(e)), strict=True)
    return _but(e, *(a for a, along in enumerate(sizes) if len(set(along)) > 1))


def _without(e: Equation, *axes: int) -> Labels:
    rank = max(map(len, shapes(e)))
    return [range(rank) if len(shape) == rank else others(rank, axes) for shape in shapes(e)]


def leading(e: Equation, count: int) -> Labels:
    return [[a if a < count else None for a in range(len(shape))] for shape in shapes(e)]


def _window(e: Equation) -> Labels:
    ones = [1] * len(e.params["padding"])
    names = "window_dimensions", "window_strides", "base_dilation"
    spans = zip(*(e.params.get(name, ones) for name in names), e.params["padding"], strict=True)
    return _but(e, *(a for a, span in enumerate(spans) if span != (1, 1, 1, (0, 0))))


def _dot(e: Equation) -> Labels:
    (summed, batch), sides, free = e.params["dimension_numbers"], [], []
    for side, shape in enumerate(shapes(e)[:2]):
        shared = {a: i for i, a in enumerate((*batch[side], *summed[side]))}
        sides.append([shared.get(a, (side, a)) for a in range(len(shape))])
        free += [(side, a) for a in others(len(shape), shared)]
    return [*sides, [*range(len(batch[0])), *free]]


def _convolution(e: Equation) -> Labels:
    batch = "batch" if e.params["batch_group_count"] == 1 else None
    into, out = ("in", "out") if batch and e.params["feature_group_count"] == 1 else (None, None)
    pairs = (batch, into), (out, into), (batch, out)
    return [
        [dict(zip(spec, pair, strict=False)).get(a) for a in range(len(spec))]
        for spec, pair in zip(e.params["dimension_numbers"], pairs, strict=True)
    ]


def _indexed(e: Equation) -> Labels:
    """A gather or a scatter. Their dimension numbers say the same things in the same order."""
    window, dropped, indexed, own_batch, index_batch = e.params["dimension_numbers"]
    whole, index, part = shapes(e)[:3]
    batch = dict(zip(own_batch, index_batch, strict=True))
    table: list[Hashable] = [batch.get(a) for a in range(len(whole))]
    parts: dict[int, Hashable] = {a: i for i, a in enumerate(others(len(part), window))}
    for a, b in zip(others(len(whole), (*dropped, *batch)), window, strict=True):
        if whole[a] == part[b] and a not in indexed:
            table[a] = parts[b] = ("window", a)
    gather: Labels = [table, [*range(len(index) - 1), None], [*map(parts.get, range(len(part)))]]
    return gather if e.primitive.name == "gather" else [*gather, table]


def _triangular_solve(e: Equation) -> Labels:
    matrix, side, _ = leading(e, len(shapes(e)[0]) - 2)
    side = [*side[:-2], *((None, "side") if e.params["left_side"] else ("side", None))]
    return [matrix, side, side]


_ELEMENTWISE = """
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt complex conj cosh digamma
    eq_to erfc exp2 igamma igammac imag le_to lgamma lt_to nextafter polygamma real reduce_precision
    regularized_incomplete_beta round shift_right_arithmetic sinh tan zeta
"""
_REDUCTIONS = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"
_WINDOWS = "reduce_window_max reduce_window_min reduce_window_sum reduce_window"
_GROUPS: dict[str, Callable[[Equation], Labels]] = {
    " ".join(lanes.ELEMENTWISE) + _ELEMENTWISE: _but,
    "concatenate dynamic_slice dynamic_update_slice slice split tile": _unresized,
    "cumlogsumexp cummax cummin cumprod cumsum top_k": lambda e: _but(e, e.params["axis"]),
    "iota sort": lambda e: _but(e, e.params["dimension"]),
    "rev": lambda e: _but(e, *e.params["dimensions"]),
    "pad": lambda e: _but(e, *(a for a, p in enumerate(e.params["padding_config"]) if any(p))),
    _REDUCTIONS: lambda e: _without(e, *e.params["axes"]),
    "squeeze": lambda e: _without(e, *e.params["dimensions"]),
    "stack unstack": lambda e: [
        [None if a == e.params["axis"] else a for a in labels]
        for labels in _without(e, e.params["axis"])
    ],
    "transpose": lambda e: [_but(e)[0], e.params["permutation"]],
    "broadcast_in_dim": lambda e: [e.params["broadcast_dimensions"], _but(e)[-1]],
    f"{_WINDOWS} select_and_gather_add select_and_scatter_add": _window,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": _indexed,
    "cholesky eigh lu qr svd": lambda e: leading(e, len(shapes(e)[0]) - 2),
    "fft": lambda e: leading(e, len(shapes(e)[0]) - len(e.params["fft_lengths"])),
    "triangular_solve": _triangular_solve,
}
_RULES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}


def labels(e: Equation) -> Labels:
    return _RULES[e.primitive.name](e) if e.primitive.name in _RULES else leading(e, 0)
