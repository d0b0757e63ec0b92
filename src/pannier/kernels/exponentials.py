"""Powers of two and the hyperbolic tangent, on vectors."""

import functools
import math

from pannier.kernels.code import Value

LOG2_E = math.log2(math.e)

_LEAST_POWER = -64  # a smaller weight changes no sum, and could make a slow subnormal
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a float's exponent field for the nearest integer in the low bits


def power_of_two(exponents: Value) -> Value:
    """To about six digits."""
    rounded = exponents + _ROUNDER
    rest = exponents - (rounded - _ROUNDER)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(5, -1, -1)]
    power = functools.reduce(lambda total, term: total.times_plus(rest, term), terms[1:], rest.like(terms[0]))
    whole = (rounded.view(exponents.code.ints) << 23).view(power.type)
    return (exponents < _LEAST_POWER).choose(power.like(0), power * whole)


def tanh(values: Value) -> Value:
    one = values.like(1)
    return one - values.like(2) / (power_of_two(values.like(-_LEAST_POWER).min(values * (2 * LOG2_E))) + one)
