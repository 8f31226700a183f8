"""The arithmetic of multilevel Monte Carlo on one case's inner draws.

The draws are dealt into 2^height slots. Rung h of the ladder holds the means of 2^h neighbouring
slots, and m_h is the outer function at those means, averaged along the rung. So m_h - m_(h-1) is
the antithetic multilevel correction (Giles and Szpruch 2014). Where the function is smooth, the
bias of m_h is a power series in 2^-h. Richardson's weights cancel its first terms, and so stand
for the rungs above the top (Lemaire and Pagès, arXiv 1401.1177).
"""

import functools

import numpy as np


@functools.cache
def heights(top: int, lowest: int) -> np.ndarray:
    """The rung of each block of slots, lowest rung first."""
    return np.repeat(np.arange(lowest, top + 1), 2 ** np.arange(top - lowest, -1, -1))


def richardson(top: int, lowest: int) -> np.ndarray:
    """The weights of these rungs' means, which sum to 1 and cancel a power for each but one."""
    powers = np.vander(2.0 ** -np.arange(top - lowest + 1), increasing=True).T
    return np.linalg.solve(powers, np.eye(len(powers))[0])


def weights(height: int, top: int, lowest: int) -> np.ndarray:
    """The same as weights of all the blocks of a ladder of this height, from rung 0 up."""
    of_rung = np.pad(richardson(top, lowest), (lowest, height - top))
    return of_rung[heights(height, 0)] * 2.0 ** (heights(height, 0) - height)


def first_half(height: int) -> np.ndarray:
    """Which blocks lie in the first half of the slots."""
    rungs = (np.arange(2 ** (height - h)) < 2 ** (height - h - 1) for h in range(height))
    return np.concatenate([*rungs, [False]])
