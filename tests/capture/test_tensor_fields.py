"""Programs that change a tensor as an object: its data, its shape, its gradient."""

import pytest
import torch

from tests.support import agree, jit


def replaces_data(layer, x):
    layer.weight.data = layer.weight.data * 0.5
    return layer(x)


def updates_data(layer, x):
    layer.weight.data -= 0.1
    return layer(x)


def shares_data(layer, x):
    layer.bias.data = x
    x.add_(1)
    return layer(x) if layer.bias.sum() > 0 else x


def takes_a_step(layer, x):
    for parameter in layer.parameters():
        if parameter.grad is None:
            parameter.grad = parameter * 2
        else:
            parameter -= 0.1 * parameter.grad
            parameter.grad = None


def moves_and_freezes(layer, x):
    return layer.to(x.device).requires_grad_(False)(x)


def makes_a_leaf(layer, x):
    leaf = (x + 1).requires_grad_()
    return leaf, (leaf * 2).requires_grad


def reshapes_its_input(layer, x):
    return x.unsqueeze_(0) + 1, x


def fills_an_empty_output(layer, x):
    return torch.add(x, 1, out=layer.scratch).mul_(2) is layer.scratch


@pytest.mark.parametrize("executor", ["torch", "triton"])
@pytest.mark.parametrize(
    "fn",
    [
        *(replaces_data, updates_data, shares_data, takes_a_step, moves_and_freezes),
        *(makes_a_leaf, reshapes_its_input, fills_an_empty_output),
    ],
)
def test_the_callers_tensors_end_as_in_eager(fn, executor, device):
    def program(wrap):
        layer, x = torch.nn.Linear(3, 3, device=device), torch.ones(3, device=device)
        layer.scratch, jitted = torch.empty(0, device=device), wrap(fn)
        results = [jitted(layer, x) for _ in range(3)]
        state = [(p.data, p.grad, p.requires_grad) for p in layer.parameters()]
        return results, state, x, layer.scratch, layer.bias.data_ptr() == x.data_ptr()

    agree(program, executors=[executor])


def test_autograd_does_not_see_a_write_through_data(device):
    weight = torch.nn.Parameter(torch.full((3,), 2.0, device=device))
    loss = (weight * weight).sum()
    jit(lambda: weight.data.clamp_(-1, 1), executors=["triton"])()
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]
