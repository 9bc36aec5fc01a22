"""Gives a fused kernel the second derivatives that the code which it stands for had."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from thunderlite.ir import BoundSymbol
from thunderlite.ops.operators import named_arguments
from thunderlite.transforms.own_derivatives import differentiated_by


def _gradients(args: dict[str, Any], grad: Tensor) -> list[Tensor]:
    """Those of query, key and value, by operators that have derivatives themselves."""
    given = [args[name] for name in ("query", "key", "value")]
    q, k, v, grad = (t.float() for t in (*given, grad))
    times = q.shape[1] // k.shape[1]
    k, v = (t.unsqueeze(2).expand(-1, -1, times, -1, -1).flatten(1, 2) for t in (k, v))
    scores = q @ k.mT * args["scale"]
    if (mask := args.get("attn_mask", args.get("attn_bias"))) is not None:
        scores = scores + mask
    if args["is_causal"]:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -math.inf)
    weights, of_weights = scores.softmax(-1), grad @ v.mT
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, True)) * args["scale"]
    shared = (t.unflatten(1, (-1, times)).sum(2) for t in (of_scores.mT @ q, weights.mT @ grad))
    return [t.to(like.dtype) for t, like in zip((of_scores @ k, *shared), given)]


def _if_differentiated(args: dict[str, Any], fused: Any, incoming: Any) -> Any:
    """A hook on the kernel's autograd node. Under `create_graph=True`, grad mode is on."""
    if not torch.is_grad_enabled() or incoming[0] is None:
        return None
    found = _gradients(args, incoming[0])
    return (*(None if old is None else new for old, new in zip(fused, found)), *fused[3:])


def _with_hook(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    results = kernel(*args, **kwargs)
    if (node := results[0].grad_fn) is not None:
        named = named_arguments(kernel, args, kwargs)
        node.register_hook(functools.partial(_if_differentiated, named))
    return results


def twice_differentiable(kernel: BoundSymbol) -> BoundSymbol:
    """For a kernel with a scale, no dropout, and no mask that takes a gradient."""
    return differentiated_by(_with_hook, kernel)
