"""Sampling noise without state, so that a token's draw is the same in any batch and on any worker."""

_MASK = (1 << 64) - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) with 24 bits, which float32 holds exactly and so cannot round up to 1."""
    # The seed is mixed first, or one seed's stream would be another's, shifted.
    return (_mix(_mix(seed) + position * _GOLDEN_RATIO) >> 40) / (1 << 24)


def _mix(state: int) -> int:
    """One round of SplitMix64."""
    bits = (state + _GOLDEN_RATIO) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31
