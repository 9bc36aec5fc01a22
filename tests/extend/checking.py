"""An executor that counts its calls, and comparisons of gradients with eager's."""

import torch

import thunderlite
from tests.support import assert_same, jit, verify_all
from thunderlite.extend import OperatorExecutor
from thunderlite.ir import verify


class Counting(OperatorExecutor):
    """Replaces a function, by default with itself."""

    def __init__(self, replaces, fn=None, backward=None, name="mine", **options):
        super().__init__(name)
        self.calls = self.backward_calls = 0
        self.register_operator(
            "my_op",
            fn=self._counted(fn or replaces, "calls"),
            backward=backward and self._counted(backward, "backward_calls"),
            replaces=replaces,
            **options,
        )

    def _counted(self, fn, counter):
        def counted(*args, **kwargs):
            vars(self)[counter] += 1
            return fn(*args, **kwargs)

        counted.__wrapped__ = fn
        return counted


def executors_of(jitted):
    statements = thunderlite.last_traces(jitted)[-1].bound_symbols
    return [b.executor for b in statements if b.sym.name != "del"]


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def check_gradients(fn, inputs, executors, parameters=(), **tolerances):
    """The results of `fn`, and the gradients of its inputs and of `parameters`, are eager's."""
    jitted, outcomes = jit(fn, executors=executors), []
    for run in (jitted, fn):
        torch.manual_seed(0)
        result = run(*inputs)
        results = result if isinstance(result, tuple) else (result,)
        loss = sum((t.float() * torch.randn(t.shape).to(t.device)).sum() for t in results)
        wanted = [t for t in (*inputs, *parameters) if t.requires_grad]
        grads = torch.autograd.grad(loss, wanted, allow_unused=True)
        outcomes.append((result, [t.requires_grad for t in results], grads))
    assert_same(*outcomes, **tolerances)
    verify_all(jitted)
    for trace in thunderlite.last_backward_traces(jitted):
        verify(trace)
    return jitted
