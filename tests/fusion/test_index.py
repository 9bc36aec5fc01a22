import itertools
import random

import pytest

from thunderlite.fusion.index import Digit, Index, Var, flatten, unflatten
from thunderlite.ir import SizeSymbol


def evaluate(index, values):
    total = index.constant
    for atom, coefficient in index.terms.items():
        if isinstance(atom, Digit):
            value = evaluate(atom.base, values) // atom.divisor
            total += coefficient * (value if atom.modulus is None else value % atom.modulus)
        else:
            total += coefficient * values[atom]
    return total


@pytest.mark.parametrize("seed", range(10))
def test_simplification_keeps_values_and_bounds_hold(seed):
    rng = random.Random(seed)
    for _ in range(40):
        variables = [Var(name, rng.choice([2, 3, 4, 8, 12])) for name in "ij"]
        points = [
            dict(zip(variables, p)) for p in itertools.product(*(range(v.size) for v in variables))
        ]
        pool = [(Index.of(var), [point[var] for point in points]) for var in variables]
        for _ in range(12):
            (a, xs), (b, ys), k = (
                rng.choice(pool),
                rng.choice(pool),
                rng.choice([2, 3, 4, 6, 8, 24]),
            )
            step = rng.choice(
                [
                    lambda x, y, k: x * k + y,
                    lambda x, y, k: x * (k + 1),
                    lambda x, y, k: x * -1 + k,
                    lambda x, y, k: x + -k,
                    lambda x, y, k: x // k,
                    lambda x, y, k: x % k,
                    lambda x, y, k: x // k % 2 * k + x % k,
                ]
            )
            index, expected = step(a, b, k), [step(x, y, k) for x, y in zip(xs, ys)]
            assert [evaluate(index, point) for point in points] == expected
            assert index.bounds[0] <= min(expected) and max(expected) <= index.bounds[1]
            pool.append((index, expected))


@pytest.mark.parametrize("rows", [6, SizeSymbol.make("n", 6)])
def test_contiguous_dimensions_merge(rows):
    shape = (2, rows, 1, 8)
    x = Index.of(Var("x", 16 * rows))
    assert flatten(unflatten(x, shape), shape) == x
    at = [Index.of(Var(f"i{d}", size)) for d, size in enumerate(shape)]
    assert unflatten(flatten(at, shape), shape) == at


def test_a_walk_along_a_diagonal_needs_no_division():
    i = Index.of(Var("i", 8))
    assert unflatten(i * 9, (8, 8)) == [i, i]
    assert unflatten(i * 21 + 2, (16, 10)) == [i * 2, i + 2]
