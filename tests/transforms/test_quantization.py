"""`Int8WeightOnly`. The oracle is an eager model that has been given the rounded weights."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import thunderlite
from tests.support import assert_same, fusions, jit
from thunderlite.transforms import Int8WeightOnly, NaNFinder


def rounded(model, *skip):
    model = copy.deepcopy(model)
    layers = (m for n, m in model.named_modules() if isinstance(m, nn.Linear) and n not in skip)
    for weight in {layer.weight for layer in layers}:
        scale = weight.data.abs().amax(1, keepdim=True) / 127
        weight.data = (weight.data / scale).round() * scale
    return model


def quantized(model, *skip, **options):
    return jit(model, transforms=[Int8WeightOnly(skip=skip)], **options)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4, bias=False))


def int8_names(model):
    return [name for name, p in model.named_parameters() if p.dtype == torch.int8]


def test_results_and_gradients_with_fused_dequantization(device):
    model = mlp().to(device)
    jitted, expected = quantized(model, executors=["triton"]), rounded(model)
    found = []
    for run in (jitted, expected):
        x = torch.linspace(-1, 1, 24, device=device).view(3, 8).requires_grad_()
        (result := run(x)).square().sum().backward()
        found.append((result, x.grad, run[0].bias.grad))
    assert_same(*found)
    assert not torch.equal(result, model(x))
    assert int8_names(jitted) == ["0.weight_int8", "2.weight_int8"] and not int8_names(model)
    trace = thunderlite.last_traces(jitted)[-1]
    fused = {p for s in fusions(jitted) for p in s.inputs}
    assert fused >= {p for p in trace.inputs if p.dtype == torch.int8}
    # The backward makes the floats again.
    assert not any(p.shape in [(16, 8), (8, 16)] and p.dtype != torch.int8 for p in trace.output[1])


@pytest.mark.parametrize("is_tied", [False, True])
def test_llama(is_tied):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 32}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=is_tied)
    model, other = (hf.LlamaForCausalLM(config).eval() for _ in range(2))
    before, ids = copy.deepcopy(model.state_dict()), torch.tensor([[3, 9, 4]])
    jitted = quantized(model)
    assert len(int8_names(jitted)) == 8
    head, table = jitted.lm_head, jitted.model.embed_tokens
    assert (getattr(table, "weight_int8", None) is head.weight_int8) == is_tied
    assert_same(jitted.original_state_dict(), rounded(model).state_dict())
    jitted.load_original_state_dict(other.state_dict())
    expected = rounded(other)
    if is_tied:
        options = {"max_new_tokens": 2, "do_sample": False}
        assert_same(jitted.generate(ids, **options), expected.generate(ids, **options))
        assert thunderlite.last_traces(jitted)
    else:
        found = []
        for run in (jitted, expected):
            embeds = other.model.embed_tokens(ids).detach().requires_grad_()
            (loss := run(inputs_embeds=embeds, labels=ids).loss).backward()
            found.append((loss, embeds.grad))
        assert_same(*found)
    assert_same(model.state_dict(), before)


def test_shared_layers_and_tied_weights_are_kept_once():
    layer, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = layer.weight
    model, x = nn.Sequential(layer, tied, layer), torch.randn(4)
    jitted = quantized(model).double()
    assert int8_names(jitted) == ["0.weight_int8"] and layer.bias.dtype == torch.float32
    assert_same(jitted(x.double()).float(), rounded(model)(x))
    jitted.load_original_state_dict(jitted.original_state_dict())
    assert_same(jitted(x.double()).float(), rounded(model)(x))


def test_code_that_reads_the_weight_itself_gets_floats():
    model, x = nn.MultiheadAttention(8, 2), torch.randn(3, 8)
    jitted = quantized(model)
    assert int8_names(jitted) == ["out_proj.weight_int8"]
    assert_same(jitted(x, x, x), rounded(model)(x, x, x))


def test_what_can_not_be_quantized_stays():
    renormalizing, head = nn.Embedding(4, 4, max_norm=1), nn.Linear(4, 4)
    head.weight = renormalizing.weight
    normalized = parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.Sequential(renormalizing, head, normalized, nn.Sequential(nn.Linear(4, 4)), mlp())
    assert int8_names(quantized(model, "3", "4.0")) == ["4.2.weight_int8"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_error_is_half_a_step_in_every_dtype(dtype):
    layer = nn.Linear(32, 4)
    layer.weight.data *= torch.tensor([[1.0], [0], [1e-5], [1e4]])
    jitted = quantized(layer.to(dtype))
    values, scale = jitted.weight_int8.double(), jitted.weight_scale.double()
    assert ((values * scale - layer.weight.double()).abs() <= scale * 0.5001).all()
    assert values[0].abs().max() >= 126 and not values[1].any()
    assert jitted(torch.ones(32, dtype=dtype)).dtype == dtype


def test_it_runs_eagerly_inside_a_step_and_beside_another_transform():
    class Uncapturable(nn.Sequential):
        def forward(self, x):
            return super().forward(torch.from_numpy(x.numpy()))

    model, x = mlp(), torch.randn(8)
    expected = rounded(model)(x)
    with pytest.warns(thunderlite.FallbackWarning):
        assert_same(quantized(Uncapturable(*model), fullgraph=False)(x), expected)
    inner = quantized(model)
    assert_same(jit(lambda x: inner(x) + 1)(x), expected + 1)
    assert_same(jit(model, transforms=[Int8WeightOnly(), NaNFinder()])(x), expected)
    assert_same(pickle.loads(pickle.dumps(inner))(x), expected)


def test_checkpoints_of_either_form_and_a_model_without_memory():
    model, x = mlp(), torch.randn(8)
    jitted = quantized(mlp())
    jitted.load_state_dict(quantized(model).state_dict())
    assert_same(jitted(x), rounded(model)(x))
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_int8"):
        jitted.load_state_dict(model.state_dict())
    with torch.device("meta"):
        empty = mlp()
    (jitted := quantized(empty)).load_original_state_dict(model.state_dict(), assign=True)
    assert_same(jitted(x), rounded(model)(x))
    assert empty[0].bias.is_meta


def test_bad_input():
    with pytest.warns(UserWarning, match="Tanh has no nn.Linear"):
        quantized(nn.Tanh())
    with pytest.raises(ValueError, match="'head', which is no submodule"):
        quantized(mlp(), "head")
    with pytest.raises(TypeError, match="a list of names"):
        Int8WeightOnly(skip="0")
    (model := mlp())[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="The weight of 2 holds a NaN"):
        quantized(model)
