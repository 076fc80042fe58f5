"""How far a result may lie from float64: the judge's bound for each row, in the arithmetic of our own kernels."""

from tilewise._tools.rounding import Arithmetic

# Hopper's FP8 tensor cores keep 13 bits of a sum's fraction.
FP8_SUM_EPS = 2.0**-13
# What float32 leaves of a score of 4,000. Larger ones are tested with exact products only.
_LARGEST_SCORE_ERROR = 2.0**-10


def assert_within_tolerance(found, judge, dtype, *, plain=True, sum_eps=None):
    """Takes a dict of results. `plain=False` keeps scores too large for plain attention from widening the bound."""
    arithmetic = Arithmetic.of(dtype, judge.exact["out"].device)
    if sum_eps is not None:
        arithmetic = arithmetic._replace(products=sum_eps)
    if not plain:
        arithmetic = arithmetic._replace(largest_score_error=_LARGEST_SCORE_ERROR)
    faults = judge.faults(found, arithmetic)
    assert not faults, ". ".join(faults)
