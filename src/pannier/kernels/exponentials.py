"""Powers of two, the sigmoid and the hyperbolic tangent, on vectors."""

import functools
import math

from pannier.kernels.code import I32, Value, vector

LOG2_E = math.log2(math.e)

_LEAST_POWER = -64  # a smaller weight changes no sum, and could make a slow subnormal
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a float's exponent field for the nearest integer in the low bits


def power_of_two(exponents: Value) -> Value:
    """To about six digits."""
    rounded = exponents + _ROUNDER
    rest = exponents - (rounded - _ROUNDER)
    terms = [math.log(2) ** n / math.factorial(n) for n in range(5, -1, -1)]
    power = functools.reduce(lambda total, term: total.times_plus(rest, term), terms[1:], rest.like(terms[0]))
    whole = (rounded.view(vector(I32, len(exponents))) << 23).view(power.type)
    return (exponents < _LEAST_POWER).choose(power.like(0), power * whole)


def sigmoid(exponents: Value) -> Value:
    """With powers of two in the place of those of e."""
    shares = exponents.like(1) / (power_of_two(exponents * -1) + 1)
    return (exponents < _LEAST_POWER).choose(shares.like(0), shares)


def tanh(values: Value) -> Value:
    return sigmoid(values * (2 * LOG2_E)).times_plus(2, -1)
