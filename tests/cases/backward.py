"""Gradients, and autograd's own rules and errors."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases._common import data, gradients, raises, twice


def custom_function_backward(compile, device):
    """A custom Function's backward is used, not the derivative of its forward."""

    class Binarise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0].abs() < 1)

    fn = compile(lambda x: Binarise.apply(x * 2) + x)
    return gradients(fn, data(device, 12, grad=True))


def no_grad_block_inside(compile, device):
    """The same expression inside and outside no_grad keeps two different roles."""

    def step(x):
        with torch.no_grad():
            frozen = x.exp()
        return frozen * x.exp()

    return gradients(compile(step), data(device, 5, grad=True))


def which_outputs_require_grad(compile, device):
    """Detached outputs and those made from constants do not require grad."""
    fn = compile(lambda x, c: (x * x.detach(), x.sin().detach(), c * 2, x.argmax()))
    x = data(device, 4, grad=True)
    calls = twice(fn, x, data(device, 4))
    calls[1][0].sum().backward()
    return [[y.requires_grad for y in ys] for ys in calls], x.grad


def unused_output_leaves_grad_none(compile, device):
    """An input that only feeds an unused output gets None, not zeros."""
    fn = compile(lambda a, b: (a.tanh(), b.tanh()))
    a, b = data(device, 3, grad=True), data(device, 3, grad=True)
    for used, _ in twice(fn, a, b):
        used.sum().backward()
    return a.grad, b.grad


def retain_graph(compile, device):
    """A retained graph can be run again and gives the same gradient again."""
    fn, x = compile(lambda x: (x @ x).sigmoid() @ x), data(device, 4, 4, grad=True)
    for y in twice(fn, x):
        y.sum().backward(retain_graph=True)
        y.mean().backward()
    return x.grad


def double_backward(compile, device):
    """A gradient penalty contributes its second-order term."""
    fn = compile(lambda x, w: (x @ w).tanh().sum())
    x, w = data(device, 3, 4, grad=True), data(device, 4, grad=True)
    for score in twice(fn, x, w):
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score + slope.square().sum()).backward()
    return w.grad


def checkpointed_block(compile, device):
    """Checkpointing gives gradients for arguments and for captured tensors."""

    def step(x, w):
        return checkpoint(lambda h: (h @ w).tanh(), x * 2, use_reentrant=False) + x

    x, w = data(device, 2, 3, grad=True), data(device, 3, 3, grad=True)
    return gradients(compile(step), x, w)


def tied_weights_in_training(compile, device):
    """A weight shared by two layers gets both gradients, step after step."""
    net = nn.Sequential(nn.Embedding(6, 4), nn.Tanh(), nn.Linear(4, 6)).to(device)
    net[2].weight = net[0].weight
    fn, tokens = compile(net), torch.tensor([0, 3, 3, 5], device=device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        fn(tokens).square().mean().backward()
        optimizer.step()
    return dict(net.named_parameters())


def hook_on_an_intermediate(compile, device):
    """A tensor hook registered inside the function rewrites the gradient."""

    def step(x):
        hidden = x * 3
        hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return hidden.sin()

    return gradients(compile(step), data(device, 6, grad=True))


def saved_input_modified_before_backward(compile, device):
    """Backward raises or uses the forward's values; it never uses the new ones."""
    fn, safe = compile(lambda w, x: w * x), []
    for _ in range(2):
        w, x = data(device, 4, grad=True), data(device, 4)
        original, loss = x.clone(), fn(w, x).sum()
        x.add_(1)
        safe.append(raises(RuntimeError, loss.backward) or w.grad.equal(original))
    return loss, safe


def in_place_on_a_leaf(compile, device):
    """Modifying a leaf that requires grad raises, except under no_grad."""
    fn, w = compile(lambda w: w.sub_(0.5)), data(device, 3, grad=True)
    with torch.no_grad():
        fn(w)
    return w.clone(), raises(RuntimeError, fn, w)
