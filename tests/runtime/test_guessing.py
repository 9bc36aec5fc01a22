"""The guards after a branch run before it, where nothing can tell."""

import types

import pytest
import torch

import thunderlite
from tests.support import assert_same, jit
from thunderlite.api import dispatcher_of
from thunderlite.runtime import guessing


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(guessing, "_makes_the_host_wait", lambda tensor: True)


def steps_of(jitted, *args):
    """In which order one more call runs the first segment and the guards of the second."""
    first, steps = dispatcher_of(jitted).last[0], []
    compute, find = first.computation, first.next.find
    first.computation = lambda *a: (steps.append("segment"), compute(*a))[1]
    first.next.find = lambda *a: (steps.append("guards"), find(*a))[1]
    result = jitted(*args)
    first.computation, first.next.find = compute, find
    return steps, result


def branches(x, settings):
    y = x.sin()
    return y * settings.scale if (x > 0).all() else y - settings.shift


def test_a_right_guess_spares_the_guards_and_a_wrong_one_is_dropped(device):
    jitted, settings = jit(branches), types.SimpleNamespace(scale=2, shift=3)
    positive = torch.rand(5, device=device) + 1
    for x in (-positive, positive, positive):
        assert_same(jitted(x, settings), branches(x, settings))
    for x, expected in (
        (positive, ["guards", "segment"]),
        (-positive, ["guards", "segment", "guards"]),
        (-positive, ["guards", "segment"]),
    ):
        assert_same(steps_of(jitted, x, settings), (expected, branches(x, settings)))
    assert thunderlite.cache_misses(jitted) == 2


def test_guards_that_run_early_still_see_each_change(device):
    jitted, x = jit(branches), torch.rand(5, device=device) + 1
    for scale in (2, 2, 2, 2, "3", 2, 2):
        settings = types.SimpleNamespace(scale=torch.ones_like(x) if scale == "3" else scale)
        assert_same(jitted(x, settings), branches(x, settings))


def test_nothing_is_guessed_across_the_users_code(device):
    @torch.library.custom_op("guessing::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    jitted = jit(lambda x: x + 1 if doubled(x).sum() > 0 else x)
    x = torch.ones(5, device=device)
    for _ in range(3):
        jitted(x)
    assert_same(steps_of(jitted, x), (["segment", "guards"], x + 1))


def test_nothing_is_guessed_across_a_write(device):
    jitted, x = jit(lambda x: x + 1 if x.add_(1).sum() > 0 else x), torch.zeros(5, device=device)
    for _ in range(3):
        jitted(x)
    assert_same(steps_of(jitted, x), (["segment", "guards"], torch.full_like(x, 5)))
