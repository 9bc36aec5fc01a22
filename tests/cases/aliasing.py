"""In-place operations and views: who shares memory with whom, and when it is read."""

import torch

from tests.cases._common import data, shares_memory, twice


def same_tensor_passed_twice(compile, device):
    """A trace made for distinct inputs is not reused when they are one tensor."""

    def step(a, b):
        a.sub_(3)
        return a * b

    fn, a, b = compile(step), data(device, 4), data(device, 4)
    return fn(a, b), fn(a, a), fn(a, b), a, b


def overlapping_inputs(compile, device):
    """A write to one input shows in another that overlaps it, at any offset."""

    def step(a, b):
        a.neg_()
        return a + 2 * b

    fn, base = compile(step), data(device, 12)
    return [fn(base[:4], base[i : i + 4]) for i in (8, 1, 3)], base


def transpose_onto_itself(compile, device):
    """A value computed from x.t() is complete before it is copied into x."""
    x = data(device, 300, 300)
    fn = compile(lambda x: x.copy_(x.t() + 1))
    return [fn(x).clone() for _ in range(2)], x


def shift_through_a_clone(compile, device):
    """A clone that separates overlapping slices is not optimised away."""

    def push(queue, item):
        queue[:, 1:] = queue[:, :-1].clone()
        queue[:, 0] = item

    queue = data(device, 64, 2048)
    return twice(compile(push), queue, data(device, 64)), queue


def swap_contents(compile, device):
    """Two tensors exchange their contents through a temporary."""

    def swap(a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)

    fn, a, b = compile(swap), data(device, 5), data(device, 5)
    return [(fn(a, b), a.clone(), b.clone()) for _ in range(2)]


def out_argument(compile, device):
    """out= writes into the given view, and nowhere else, and returns it."""
    fn = compile(lambda a, b, out: torch.add(a, b.exp(), out=out))
    table, a, b = data(device, 4, 3), data(device, 4), data(device, 4)
    return [shares_memory(fn(a, b, table[:, i]), table) for i in (0, 2)], table


def same_expression_around_a_write(compile, device):
    """An expression repeated after its operand changed is computed again."""

    def step(x):
        before = x.cos()
        x[1:3].mul_(5)
        return before, x.cos()

    x = data(device, 5)
    return twice(compile(step), x), x


def write_through_view_of_intermediate(compile, device):
    """A write through a view reaches its base and views taken earlier."""

    def step(x):
        base = x + 1
        row, column = base[0], base.t()[1]
        column.mul_(-2)
        return base.sum(), row * 1.5

    return twice(compile(step), data(device, 3, 3))


def scalar_updated_then_broadcast(compile, device):
    """Every element of a large result sees a 0-dim input updated exactly once."""

    def step(x, clock):
        clock.add_(2)
        return x * clock

    clock = torch.zeros((), device=device)
    return twice(compile(step), data(device, 1 << 21), clock), clock


def neutral_operation_makes_a_new_tensor(compile, device):
    """x * 1, x + 0 and x.clone() can be modified without touching x."""
    fn, x = compile(lambda x: (x * 1, x + 0, x.clone())), data(device, 4)
    for outputs in twice(fn, x):
        for out in outputs:
            out.add_(10)
    return x


def returned_view_is_a_view(compile, device):
    """Writing to a returned view of an input changes that input."""
    fn = compile(lambda x: (x.t()[1], x.exp()))
    inputs = [data(device, 3, 4) for _ in range(2)]
    for x in inputs:
        fn(x)[0].zero_()
    return inputs
