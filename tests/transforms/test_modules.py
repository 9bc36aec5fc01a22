"""`transform_module` and the state dict hooks. The original stays as it was."""

import copy
import functools
import gc
import io
import threading
import weakref

import pytest
import torch
from torch import nn

import thunderlite
from tests.support import assert_same, jit
from tests.transforms.hooks import Before, OnModule
from thunderlite.transforms import replace_symbol

X = torch.arange(3.0)


def net():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Sequential(nn.Linear(3, 2)))


def snapshot(model):
    """All that a user could tell the model by."""
    tensors = model.state_dict(keep_vars=True)
    facts = {k: (id(t), t.data_ptr(), t.requires_grad, t._version) for k, t in tensors.items()}
    return repr(model), facts, copy.deepcopy(model.state_dict())


class Affine(thunderlite.Transform):
    """Keeps the weight of layer 0 as `weight * a + b`."""

    def __init__(self, a, b=0):
        self.a, self.b, self.seen = a, b, []

    def transform_module(self, model):
        model[0].weight = nn.Parameter(model[0].weight * self.a + self.b)

    def transform_state_dict_for_submodule(self, model, submodule_name, state_dict):
        self.seen.append((submodule_name, list(state_dict)))
        if submodule_name == "0" and "weight" in state_dict:
            state_dict["weight"] = state_dict["weight"] * self.a + self.b
        return state_dict

    def reverse_transform_state_dict_for_submodule(self, model, submodule_name, state_dict):
        if submodule_name == "0":
            state_dict["weight"] = (state_dict["weight"] - self.b) / self.a
        return state_dict


def replace_weight(model):
    model[0].weight = nn.Parameter(model[0].weight * 2)


def set_data(model):
    model[0].weight.data = model[0].weight.data * 2


EDITS = {
    "replace": replace_weight,
    "data": set_data,
    "in place": lambda m: m[0].weight.data.mul_(2),
    "view": lambda m: m[0].weight.detach()[0].zero_(),
    "init": lambda m: nn.init.ones_(m[0].bias),
    "out": lambda m: torch.neg(m[0].bias.data, out=m[0].bias.data),
    "freeze": lambda m: m.requires_grad_(False),
    "convert": lambda m: m.half().float(),
    "load": lambda m: m[0].load_state_dict({"bias": X}, strict=False),
    "submodule": lambda m: m[2].append(nn.ReLU()),
    "buffer": lambda m: m[2].register_buffer("extra", X),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, y: y * 2),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_change_reaches_only_the_jitted_module(edit):
    edit(expected := copy.deepcopy(model := net()))
    before, result = snapshot(model), model(X)
    jitted = jit(model, transforms=[OnModule(edit)])
    with torch.no_grad():
        assert_same((jitted(X), jitted.state_dict()), (expected(X), expected.state_dict()))
    flags = [[p.requires_grad for p in m.parameters()] for m in (jitted, expected)]
    assert flags[0] == flags[1]
    assert_same((snapshot(model), model(X)), (before, result))


def test_a_transform_that_throws_leaves_the_original():
    def edit(model):
        model[0].weight.data.zero_()
        model.double()
        raise ValueError("halfway")

    before = snapshot(model := net())
    with pytest.raises(ValueError, match=r"halfway\nRaised by OnModule.transform_module"):
        jit(model, transforms=[OnModule(edit)])
    assert_same(snapshot(model), before)


def test_returning_another_module_is_an_error():
    class Returning(thunderlite.Transform):
        def transform_module(self, model):
            return nn.Sequential(model)

    with pytest.raises(TypeError, match="returned another module"):
        jit(net(), transforms=[Returning()])


def test_what_is_not_replaced_is_shared_and_gradients_go_to_the_new():
    jitted = jit(model := net(), transforms=[Affine(2)])
    shared = [a is b for a, b in zip(jitted.parameters(), model.parameters(), strict=True)]
    assert shared == [False, True, True, True]
    jitted(X).sum().backward()
    assert all(p.grad is not None for p in jitted.parameters()) and model[0].weight.grad is None


def test_ties_and_shared_submodules_stay():
    layer, tied = nn.Linear(3, 3), nn.Linear(3, 3)
    tied.weight = layer.weight
    model = nn.Sequential(layer, tied, layer)
    jitted = jit(model, transforms=[OnModule(set_data)]).double()
    assert jitted[0] is jitted[2] is not layer and jitted[0].weight is jitted[1].weight
    assert_same(jitted[1].weight + 0, layer.weight.double() * 2)


def patch_with_partial(model):
    model.forward = functools.partial(nn.Sequential.forward, model)


def patch_with_closure(model):
    inner = model.forward
    model.forward = lambda x: inner(x)


def patch_with_list(model):
    model.hidden = [{"layer": model[0]}, weakref.ref(model[2]), threading.Lock()]
    model.forward = (lambda self, x: self.hidden[1]()(self.hidden[0]["layer"](x).tanh())).__get__(
        model
    )


@pytest.mark.parametrize("patch", [patch_with_partial, patch_with_closure, patch_with_list])
def test_a_patched_forward_leads_to_the_transformed_module(patch):
    replace_weight(expected := copy.deepcopy(model := net()))
    patch(model)
    assert_same(jit(model, transforms=[Affine(2)])(X), expected(X))


def test_earlier_hooks_still_report_and_a_recurrent_layer_gets_its_weights():
    def edit(model):
        model.weight_ih_l0 = nn.Parameter(model.weight_ih_l0 * 2)

    edit(expected := copy.deepcopy(model := nn.GRU(3, 2)))
    log, before = [], model(X[None])
    model.register_forward_hook(lambda module, args, y: log.append(1))
    assert_same(jit(model, transforms=[OnModule(edit)])(X[None]), expected(X[None]))
    assert log == [1]
    assert_same(model(X[None]), before)


@pytest.mark.parametrize("through_parent", [False, True])
def test_converting_and_loading_leave_the_original(through_parent):
    (model := net())(X).sum().backward()
    before, grad = snapshot(model), model[0].bias.grad.clone()
    jitted, other = jit(model, transforms=[Affine(2)]), net()
    wrap = nn.Sequential if through_parent else lambda module: module
    assert jitted.to("cpu") is jitted and jitted[0].bias is model[0].bias
    wrap(jitted).load_state_dict(wrap(other).state_dict())
    assert_same(jitted(X), other(X))
    jitted = jit(model, transforms=[Affine(1)])
    wrap(jitted).double()
    assert_same(jitted(X.double()), copy.deepcopy(model).double()(X.double()))
    assert_same((snapshot(model), model[0].bias.grad), (before, grad))


def test_two_jitted_modules_of_one_original_are_apart():
    model = net()
    first, second = (jit(model, transforms=[Affine(1)]) for _ in range(2))
    result = model(X).detach()
    del model
    first.load_original_state_dict(net().state_dict())
    assert_same(second(X), result)


def test_an_optimizer_survives_a_load_or_is_warned_of():
    jitted = jit(model := net(), transforms=[Affine(2)])
    optimizer = torch.optim.SGD(jitted.parameters())
    with pytest.warns(UserWarning, match="make its optimizer after loading"):
        jitted.load_state_dict(net().state_dict())
    jitted = jit(model, transforms=[Affine(2)])
    optimizer = torch.optim.SGD(jitted.parameters())
    replaced = weakref.ref(model[0].weight)
    del model
    gc.collect()
    jitted.load_state_dict(net().state_dict())
    assert replaced() is None
    assert list(map(id, jitted.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))


def test_state_dict_hooks_compose_in_order_and_back():
    model, other = net(), net()
    before = snapshot(model)
    jitted = jit(model, transforms=[first := Affine(2), Affine(1, 1)])
    assert_same(jitted.state_dict()["0.weight"], model[0].weight.detach() * 2 + 1)
    assert_same(jitted.original_state_dict(), model.state_dict())
    given = other.state_dict()
    assert jitted.load_original_state_dict(given) == ([], [])
    assert first.seen == [("0", ["weight", "bias"]), ("2.0", ["weight", "bias"])]
    assert_same(jitted(X), jit(other, transforms=[Affine(2, 1)])(X))
    assert_same([jitted.original_state_dict(), given], [other.state_dict()] * 2)
    assert_same(snapshot(model), before)


class Wrap(thunderlite.Transform):
    def transform_module(self, model):
        model[0] = nn.Sequential(model[0])
        model.register_buffer("extra", torch.zeros(1))

    def transform_state_dict_for_submodule(self, model, name, state_dict):
        return {f"0.{k}": v for k, v in state_dict.items()} if name == "0" else state_dict

    def reverse_transform_state_dict_for_submodule(self, model, name, state_dict):
        return {k[2:]: v for k, v in state_dict.items()} if name == "0" else state_dict


def test_a_transform_may_wrap_submodules_and_add_entries():
    jitted, other = jit(net(), transforms=[Affine(2), Wrap()]), net()
    jitted.load_original_state_dict(other.state_dict())
    assert_same(jitted.state_dict()["0.0.weight"], other[0].weight.detach() * 2)
    saved = jitted.original_state_dict()
    assert_same(dict(saved), {"extra": torch.zeros(1), **other.state_dict()})
    jitted.load_original_state_dict({**saved, "extra": torch.ones(1)})
    assert jitted.extra == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("0.weight"), "Missing keys: '0.weight'"),
        (lambda d: d.update({"9.no.such": X}), "Unexpected keys: '9.no.such'"),
        (lambda d: d.update({"2.0.bias": X}), r"2.0.bias is .* \(3,\), and was of shape \(2,\)"),
        (lambda d: d.update({"0.weight": 1}), "0.weight is a int"),
    ],
)
def test_a_strict_load_that_fails_loads_nothing(change, message):
    before = snapshot(jitted := jit(net(), transforms=[Affine(2)]))
    change(given := net().state_dict())
    with pytest.raises(RuntimeError, match=message):
        jitted.load_original_state_dict(given)
    assert_same(snapshot(jitted), before)


@pytest.mark.parametrize("transforms", [[], [Affine(2)]])
def test_a_loose_load_reports_keys(transforms):
    jitted = jit(net(), transforms=transforms)
    result = jitted.load_original_state_dict({"0.bias": X, "what": X}, strict=False)
    assert result.missing_keys == ["0.weight", "2.0.weight", "2.0.bias"]
    assert result.unexpected_keys == ["what"]
    assert_same(jitted[0].bias.data, X)


def test_hooks_that_are_missing_or_wrong_are_named():
    def to_integers(model):
        model[0].weight = nn.Parameter(model[0].weight.to(torch.int8), requires_grad=False)

    class Forgetful(Affine):
        def reverse_transform_state_dict_for_submodule(self, model, submodule_name, state_dict):
            state_dict.clear()

    with pytest.raises(RuntimeError, match=r"After OnModule, 0.weight is a torch.float32"):
        jit(net(), transforms=[OnModule(to_integers)]).load_original_state_dict(net().state_dict())
    with pytest.raises(TypeError, match=r"Forgetful.reverse_.* returned NoneType for '0'"):
        jit(net(), transforms=[Forgetful(2)]).original_state_dict()


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded, jit])
def test_a_copy_is_not_transformed_again(duplicate):
    jitted = jit(model := net(), transforms=[Affine(2)])
    twin = duplicate(jitted)
    assert_same((twin(X), twin.original_state_dict()), (jitted(X), model.state_dict()))


def test_jitting_again_adds_transforms():
    model, swap = net(), Before(replace_symbol, torch.tanh, torch.sin)
    first = jit(model, transforms=[Affine(2), swap])
    result, second = first(X), jit(first, transforms=[Affine(1, 1)])
    assert_same(second(X), jit(model, transforms=[Affine(2, 1), swap])(X))
    assert_same((first(X), second.original_state_dict()), (result, model.state_dict()))


def test_a_jitted_child_is_copied_too():
    model = nn.Sequential(jit(nn.Linear(3, 3)), nn.Tanh())
    before = snapshot(model)
    jitted = jit(model, transforms=[Affine(0)])
    assert_same((jitted(X), snapshot(model)), (model[0].bias.tanh(), before))
