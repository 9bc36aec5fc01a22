"""Nested arguments and results: tuples, lists, dicts and slices around leaves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import optree

from thunderlite.ir.proxies import Proxy

_NAMESPACE = "thunderlite"

_register: Any = optree.register_pytree_node
_register(
    slice,
    lambda s: ((s.start, s.stop, s.step), None),
    lambda _, parts: slice(*parts),
    namespace=_NAMESPACE,
)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and a spec whose `unflatten` puts others in their places."""
    return optree.tree_flatten(tree, namespace=_NAMESPACE)


def leaves(tree: Any) -> list[Any]:
    return optree.tree_leaves(tree, namespace=_NAMESPACE)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    flat, spec = flatten(tree)
    return spec.unflatten([fn(leaf) for leaf in flat])


def proxies_in(tree: Any) -> list[Proxy]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Proxy)]


def substitute(tree: Any, swaps: Mapping[Any, Any]) -> Any:
    return map_leaves(lambda x: swaps.get(x, x) if isinstance(x, Proxy) else x, tree)
