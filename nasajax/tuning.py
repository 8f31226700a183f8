"""Chooses tau and beta as the run goes."""
from typing import NamedTuple
import jax
import jax.numpy as jnp
from nasajax import _trees
from nasajax._trees import Scalar, Tree

WARM_UP = 16
class Scale(NamedTuple):
    beta: jax.Array

def default_tau(k):
    return (k + 10.0) ** -0.75

def start(x):
    return Scale(jnp.ones((), jnp.result_type(*jax.tree.leaves(x))))

def clip(scale, gradient, k):
    return gradient

def adapt(scale, x, dx, sampled, estimate, tau, k):
    return scale
