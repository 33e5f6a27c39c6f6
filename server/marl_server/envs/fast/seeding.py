"""What `np.random.default_rng(seed)` draws first, for many seeds at once.

Building a generator takes longer than a whole episode of a fast env. So this follows NumPy's own
way from a seed to its numbers, SeedSequence and then PCG64, with the seeds along the last axis.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from marl.batch import Array

_FEW = 12
"""Below this many seeds, a generator for each is quicker."""
_PCG_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645
_LOW_HALF = 0xFFFFFFFF


def draw(seeds: Array, fractions: int, picks: int = 0, choices: int = 2) -> tuple[Array, Array]:
    """For each seed below 2³², `rng.integers(choices, size=picks)` then `rng.random(fractions)`.

    Returns [picks, seeds] and [fractions, seeds].
    """
    if len(seeds) < _FEW:
        return _draw_singly(seeds, fractions, picks, choices)
    words = (picks + 1) // 2  # A pick uses half a word.
    raw = _pcg64(_seed_sequence(seeds), words + fractions)
    halves = np.stack([raw[:words] & _LOW_HALF, raw[:words] >> 32], axis=1)
    scaled = halves.reshape(2 * words, len(seeds))[:picks] * choices
    picked, drawn = (scaled >> 32).astype(np.int64), (raw[words:] >> 11) * 2.0**-53
    # Very rarely NumPy rejects a pick as biased and tries again, which shifts all that follows.
    shifted = ((scaled & _LOW_HALF) < 2**32 % choices).any(axis=0)
    if shifted.any():
        again = _draw_singly(seeds[shifted], fractions, picks, choices)
        picked[:, shifted], drawn[:, shifted] = again
    return picked, drawn


def _draw_singly(seeds: Array, fractions: int, picks: int, choices: int) -> tuple[Array, Array]:
    picked, drawn = np.empty((len(seeds), picks), np.int64), np.empty((len(seeds), fractions))
    for row, rng in enumerate(map(np.random.default_rng, seeds.tolist())):
        picked[row] = [rng.integers(choices) for _ in range(picks)]
        rng.random(out=drawn[row])
    return picked.T, drawn.T


def _seed_sequence(seeds: Array) -> Array:
    """`SeedSequence(seed).generate_state(4, np.uint64)`, as [4, seeds]."""
    keys = _hash_keys(0x43B0D7E5, 0x931E8875)
    pool = np.zeros((4, len(seeds)), np.uint32)
    pool[0] = seeds
    pool = _hash(pool, keys[:5])
    for source in range(4):
        others = [word for word in range(4) if word != source]
        hashed = _hash(pool[source], keys[4 + 3 * source :][:4])
        pool[others] = _fold(pool[others] * 0xCA01F9DD - hashed * 0x4973F715)
    keys = _hash_keys(0x8B51F9DD, 0x58F38DED)
    halves = _hash(np.concatenate([pool, pool]), keys[:9]).astype(np.uint64)
    return halves[::2] | halves[1::2] << 32


@cache
def _hash_keys(first: int, factor: int) -> Array:
    return np.cumprod([first] + [factor] * 16, dtype=np.uint32)[:, None]


def _hash(words: Array, keys: Array) -> Array:
    """Row i is hashed with keys i and i + 1."""
    return _fold((words ^ keys[:-1]) * keys[1:])


def _fold(words: Array) -> Array:
    folded: Array = words ^ words >> 16
    return folded


class _Uint128(NamedTuple):
    """Numbers modulo 2¹²⁸, as two arrays of uint64."""

    high: Array
    low: Array

    @staticmethod
    def column(numbers: list[int]) -> "_Uint128":
        halves = np.array([divmod(number % 2**128, 2**64) for number in numbers], np.uint64)
        return _Uint128(halves[:, :1], halves[:, 1:])

    def plus(self, other: "_Uint128") -> "_Uint128":
        low = self.low + other.low
        return _Uint128(self.high + other.high + (low < self.low), low)

    def times(self, other: "_Uint128") -> "_Uint128":
        a, b = self.low >> 32, self.low & _LOW_HALF
        c, d = other.low >> 32, other.low & _LOW_HALF
        middle = a * d + (b * d >> 32)
        carry = a * c + (middle >> 32) + ((b * c + (middle & _LOW_HALF)) >> 32)
        return _Uint128(carry + self.high * other.low + self.low * other.high, self.low * other.low)


def _pcg64(entropy: Array, count: int) -> Array:
    """`PCG64.random_raw(count)`, as [count, seeds]."""
    increment = _Uint128(entropy[2] << 1 | entropy[3] >> 63, entropy[3] << 1 | 1)
    start = _Uint128(entropy[0], entropy[1]).plus(increment)
    powers, sums = _jumps(count)
    state = start.times(powers).plus(increment.times(sums))
    word, rotation = state.high ^ state.low, state.high >> 58
    raw: Array = word >> rotation | word << (-rotation & 63)
    return raw


@cache
def _jumps(count: int) -> tuple[_Uint128, _Uint128]:
    """After k steps of s -> ms + i, s has become mᵏs + (1 + m + ... + mᵏ⁻¹)i.

    Seeding takes one step and each draw another, so these are the two factors from k = 2 on.
    """
    powers = [pow(_PCG_MULTIPLIER, k, 2**128) for k in range(count + 2)]
    return _Uint128.column(powers[2:]), _Uint128.column(list(accumulate(powers))[1:-1])
