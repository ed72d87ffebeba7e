"""Arithmetic that is written once for plain floats and for arrays.

The simulator prices one step at a time, where NumPy's overhead would dominate. The solver and
the calibration price thousands of steps at once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Amount = Any  # a float, or a NumPy array of them
FloatArray = NDArray[np.float64]


def maximum(a: Amount, b: Amount) -> Amount:
    return (a + b + abs(a - b)) / 2


def minimum(a: Amount, b: Amount) -> Amount:
    return (a + b - abs(a - b)) / 2
