"""Random words by step number, and uniform integers made of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from nasajax._jax.trees import Scalar, materialise

_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)


def _shardable() -> bool:
    """Whether to do without `lax.mulhi`, which JAX 0.10 cannot compile for several devices."""
    return jax.device_count() > 1


def _high_word(a: Scalar, b: Scalar) -> jax.Array:
    a, b = jnp.broadcast_arrays(a, b)
    if not _shardable():
        return jax.lax.mulhi(a, b)
    (a1, a0), (b1, b0) = ((v >> 16, v & 0xFFFF) for v in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + ((middle & 0xFFFF) + a0 * b1 >> 16)


def _philox(key: jax.Array, *counter: Scalar) -> list[jax.Array]:
    """Philox 4x32-10 (Salmon et al. 2011)."""

    def mix(i: jax.Array, c: list[jax.Array]) -> list[jax.Array]:
        (m0, m1), k = _MULTIPLIERS, key + i.astype(jnp.uint32) * _KEY_STEPS
        high = _high_word(m1, c[2]) ^ c[1] ^ k[0], _high_word(m0, c[0]) ^ c[3] ^ k[1]
        return [high[0], m1 * c[2], high[1], m0 * c[0]]

    words = jnp.broadcast_arrays(*(jnp.asarray(c, jnp.uint32) for c in counter))
    return jax.lax.fori_loop(0, np.int32(10), mix, list(words))


def random_words(key: jax.Array, number: Scalar, count: int) -> jax.Array:
    """The random 32-bit words of the step with this number. They depend on no other step.

    They come from Philox, which on CPUs runs and compiles several times as fast as Threefry.
    """
    data = jax.random.key_data(key)
    stream, numbers = jnp.stack([data[0], data[:2][-1]]), [*data[2:], number]
    if _shardable():  # The same words as below.
        for word in numbers:
            stream = jnp.stack(_philox(stream, 0, 0, 0, word)[:2])
        return materialise(
            functools.reduce(jnp.bitwise_xor, _philox(stream, 0, jnp.arange(count), 0, 0))
        )
    # Seeming to depend on the number, or XLA compiles a kernel for each of the key's 18 rounds.
    stream = jnp.where((number > 2) & (number < 1), 0, stream)
    stream = functools.reduce(jax.random.fold_in, numbers, as_key(stream))
    return materialise(
        jax.random.bits(as_key(materialise(jax.random.key_data(stream))), (count,), jnp.uint32)
    )


def as_key(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="philox4x32")


def uniform_index(rows: Scalar, high: jax.Array, low: jax.Array) -> jax.Array:
    """floor(rows * u), for u uniform on [0, 1) and made of one random word, or of two."""
    rows = jnp.broadcast_to(rows, high.shape)
    index = _high_word(high, rows)
    if low.size:
        index += high * rows + _high_word(low, rows) < high * rows
    return index
