"""A transform that keeps the weights of linear layers in int8."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from thunderlite.transforms.base import Transform

_VALUES, _SCALE = "weight_int8", "weight_scale"
# On the model, since one transform may serve several, and a later one may move the layers.
_QUANTIZED_NAMES = "_thunderlite_int8_layers"
_LARGEST = 127


def _quantize(weight: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Symmetric, with one scale for each row. The scales have the dtype of the weight."""
    wide = weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
    largest = wide.abs().amax(1, keepdim=True)
    if not weight.is_meta and not largest.isfinite().all():
        raise ValueError(f"The weight of {name or 'the layer'} holds a NaN or an infinity")
    scale = (largest / _LARGEST).to(weight.dtype)
    # In 16 bits a scale may have been rounded so far down, even to 0, that values would be cut off.
    is_short = scale.to(wide.dtype) * (_LARGEST + 0.5) <= largest
    scale = torch.where(is_short, scale.nextafter(torch.full_like(scale, torch.inf)), scale)
    return (wide / scale).round_().to(torch.int8), scale


def _dequantize(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return values.to(scale.dtype) * scale


class _Int8Layer:
    """Whatever reads `weight` gets floats, from operators that a trace holds like any other."""

    weight_int8: torch.Tensor
    weight_scale: torch.Tensor

    @property
    def weight(self) -> torch.Tensor:
        return _dequantize(self.weight_int8, self.weight_scale)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # No import leads to its class.
        return _new_layer, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _int8_class(cls: type) -> type:
    return type(f"Int8{cls.__name__}", (_Int8Layer, cls), {"__module__": __name__})


def _new_layer(cls: type) -> Any:
    return object.__new__(_int8_class(cls))


def _only_reads(layer: nn.Module, key: str) -> bool:
    is_table = isinstance(layer, nn.Embedding) and layer.max_norm is None
    is_plain = key == "weight" and not parametrize.is_parametrized(layer)
    return is_plain and (is_table or isinstance(layer, nn.Linear))


def _has_values(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.layout == torch.strided
    return is_plain and weight.is_floating_point() and weight.ndim == 2 and weight.numel() > 0


class Int8WeightOnly(Transform):
    """Keeps the weight of each `nn.Linear` as `weight_int8`, with a `weight_scale` for each row.

    Activations keep their dtype, and gradients pass through to them. The weights are frozen.
    An embedding that is tied to such a layer stays tied.

    Args:
        skip: The names of submodules whose layers stay as they are, such as "lm_head".
    """

    def __init__(self, *, skip: Iterable[str] = ()) -> None:
        if isinstance(skip, str):
            raise TypeError(f"skip takes a list of names, such as [{skip!r}]")
        self.skip = tuple(skip)

    def transform_module(self, model: nn.Module) -> None:
        layers = dict(model.named_modules(remove_duplicate=False))
        if unknown := [name for name in self.skip if name not in layers]:
            raise ValueError(f"skip names {unknown[0]!r}, which is no submodule of the model")
        skipped = {id(inner) for name in self.skip for inner in layers[name].modules()}
        holders = defaultdict(list)
        for name, layer in layers.items():
            for key, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
                holders[parameter].append((name, layer, key))
        names = set(getattr(model, _QUANTIZED_NAMES, ()))
        for weight, places in holders.items():
            can_change = all(_only_reads(m, key) and id(m) not in skipped for _, m, key in places)
            is_linear = any(isinstance(layer, nn.Linear) for _, layer, _ in places)
            if not (can_change and is_linear and _has_values(weight)):
                continue
            values, scale = (nn.Parameter(t, False) for t in _quantize(weight, places[0][0]))
            for name, layer, _ in places:
                names.add(name)
                if not isinstance(layer, _Int8Layer):
                    del layer.weight
                    layer.__class__ = _int8_class(type(layer))  # type: ignore[assignment,arg-type]
                    layer.register_parameter(_VALUES, values)
                    layer.register_parameter(_SCALE, scale)
        if not names:
            warnings.warn(f"{type(model).__name__} has no nn.Linear to quantize", stacklevel=2)
        setattr(model, _QUANTIZED_NAMES, frozenset(names))

    def transform_state_dict_for_submodule(
        self, model: nn.Module, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        if submodule_name in getattr(model, _QUANTIZED_NAMES) and "weight" in state_dict:
            weight = state_dict.pop("weight")
            state_dict[_VALUES], state_dict[_SCALE] = _quantize(weight, submodule_name)
        return state_dict

    def reverse_transform_state_dict_for_submodule(
        self, model: nn.Module, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        if _VALUES not in state_dict or submodule_name not in getattr(model, _QUANTIZED_NAMES):
            return state_dict
        weight = _dequantize(state_dict.pop(_VALUES), state_dict.pop(_SCALE))
        return {"weight": weight, **state_dict}
