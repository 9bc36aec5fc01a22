"""Compares jitted functions with eager."""

import contextlib
import copy
import io
import os
import random

import torch

import thunderlite
from thunderlite.ir import Level, verify

FULL = os.environ.get("THUNDERLITE_FULL_TESTS") == "1"


def jit(fn, **options):
    return thunderlite.jit(fn, **{"fullgraph": True, **options})


def verify_all(jitted):
    """The last call ran compiled, and every stage left a well-formed trace."""
    traces = thunderlite.last_traces(jitted)
    assert traces
    prologues = thunderlite.last_prologue_traces(jitted)
    for trace in (*prologues, *traces, *thunderlite.last_epilogue_traces(jitted)):
        verify(trace)


def assert_same(got, want, **tolerances):
    """The same structure, types and values."""
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True, **tolerances)
    elif isinstance(want, dict):
        assert list(got) == list(want)
        assert_same(list(got.values()), list(want.values()), **tolerances)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for a, b in zip(got, want):
            assert_same(a, b, **tolerances)
    elif isinstance(want, float):
        torch.testing.assert_close(got, want, equal_nan=True, rtol=1e-5, atol=1e-6)
    elif hasattr(want, "__dict__") and not callable(want) and type(want).__eq__ is object.__eq__:
        assert_same(vars(got), vars(want), **tolerances)
    else:
        assert got == want


def check(fn, *args, calls=2, **options):
    """Results, and the arguments afterwards, are eager's on the first call and on later ones."""
    jitted = jit(fn, **options)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    for _ in range(calls):
        assert_same((jitted(*ours), ours), (fn(*theirs), theirs))
        verify_all(jitted)
    return jitted


def agree(program, **options):
    """`program(wrap)` gives and prints the same whether `wrap` is `jit` or does nothing.

    Returns what was jitted.
    """
    jitted, outcomes = [], []

    def compiling(fn):
        jitted.append(jit(fn, **options))
        return jitted[-1]

    for wrap in (compiling, lambda fn: fn):
        torch.manual_seed(0)
        random.seed(0)
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()) as printed:
            outcomes.append((program(wrap), printed.getvalue()))
    assert_same(*outcomes)
    return jitted[0]


def captured(fn, *args):
    jitted = jit(fn, executors=[])
    jitted(*args)
    return thunderlite.last_traces(jitted)[0]


def names(trace):
    return [bsym.sym.name for bsym in trace.bound_symbols if bsym.sym.name != "del"]


def fusions(jitted):
    trace = thunderlite.last_traces(jitted)[-1]
    return [bsym for bsym in trace.bound_symbols if bsym.sym.level is Level.FUSION]
