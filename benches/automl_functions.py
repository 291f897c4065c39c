"""Two standard test functions for optimisers. Run with a function's name, this is one trial of a search."""

import json
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Each of Hartmann's four wells: its depth, its steepness by axis, and its centre.
WELLS = [
    (1.0, (10, 3, 17, 3.5, 1.7, 8), (0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886)),
    (1.2, (0.05, 10, 17, 0.1, 8, 14), (0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991)),
    (3.0, (3, 3.5, 1.7, 10, 17, 8), (0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650)),
    (3.2, (17, 8, 0.05, 10, 0.1, 14), (0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381)),
]


class Function(NamedTuple):
    name: str
    at: Callable[[Sequence[float]], float]
    bounds: list[tuple[float, float]]
    minimum: float


def branin(point: Sequence[float]) -> float:
    x, y = point
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann6(point: Sequence[float]) -> float:
    return -sum(
        depth * math.exp(-sum(a * (x - p) ** 2 for a, x, p in zip(steepness, point, centre, strict=True)))
        for depth, steepness, centre in WELLS
    )


FUNCTIONS = [
    Function("branin", branin, [(-5, 10), (0, 15)], 5 / (4 * math.pi)),
    Function("hartmann6", hartmann6, [(0, 1)] * 6, -3.322368),
]

if __name__ == "__main__":
    function = next(function for function in FUNCTIONS if function.name == sys.argv[1])
    with open("params.json") as source, open("status.json", "a") as status:
        params = json.load(source)
        value = function.at([params[f"x{axis}"] for axis in range(len(function.bounds))])
        print(json.dumps({"kpi": {"value": value}}), file=status)
