"""Stock architectures compile whole and match eager."""

import pytest
import torch

import thunderlite
from tests.architectures import CORE, MAKERS, OTHERS
from tests.support import FULL, assert_same, fusions, jit, verify_all

TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _exact_eager():
    """Eager's reference is full float32, and has no fused path for `nn.TransformerEncoder`."""
    torch.backends.mha.set_fastpath_enabled(False)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.backends.mha.set_fastpath_enabled(True)


def compare(name, device, executors):
    model, make_inputs = MAKERS[name]()
    model.to(device).eval()
    jitted = jit(model, executors=executors)
    for _ in range(2):
        inputs = {key: value.to(device) for key, value in make_inputs().items()}
        assert_same(jitted(**inputs), model(**inputs), **TOLERANCES)
        verify_all(jitted)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return jitted


@pytest.mark.parametrize("name", CORE + OTHERS)
def test_on_torch(name):
    assert thunderlite.cache_misses(compare(name, "cpu", [])) == 1


# Triton's interpreter is slow, so without a GPU the other architectures wait for the full tests.
@pytest.mark.parametrize("name", CORE + OTHERS * (FULL or torch.cuda.is_available()))
def test_on_triton(name, device):
    jitted = compare(name, device, ["triton"])
    assert thunderlite.cache_misses(jitted) == 1
    assert thunderlite.last_kernels(jitted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_llama_leaves_only_library_calls_to_torch(dtype, device):
    model, make_inputs = MAKERS["LlamaForCausalLM"]()
    model.to(device, dtype).eval()
    ids = make_inputs()["input_ids"].to(device)
    jitted = jit(model, executors=["triton"])
    tolerances = TOLERANCES if dtype is torch.float32 else {"rtol": 2e-2, "atol": 1e-2}
    assert_same(jitted(ids).logits, model(ids).logits, **tolerances)
    fused = [op.sym.name for fusion in fusions(jitted) for op in fusion.operators()]
    layers = model.config.num_hidden_layers
    assert fused.count("rsqrt") == 2 * layers + 1
    assert fused.count("neg") == 2 * layers
    assert fused.count("silu") == layers


def test_decoding_with_a_cache_follows_eager():
    model, make_inputs = MAKERS["LlamaForCausalLM"]()
    jitted = jit(model.eval())
    ids = make_inputs()["input_ids"]
    got, want = jitted(ids), model(ids)
    for _ in range(2):
        token = want.logits[:, -1:].argmax(-1)
        got = jitted(token, past_key_values=got.past_key_values)
        want = model(token, past_key_values=want.past_key_values)
        assert_same(got, want, **TOLERANCES)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_calls_the_compiled_forward(cache):
    model, make_inputs = MAKERS["LlamaForCausalLM"]()
    jitted = jit(model.eval())
    options = {
        **make_inputs(),
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    assert torch.equal(jitted.generate(**options), model.generate(**options))
    assert thunderlite.cache_hits(jitted) + thunderlite.cache_misses(jitted) == 4


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_hidden_states_and_loss(name):
    model, make_inputs = MAKERS[name]()
    jitted = jit(model.eval())
    for _ in range(3):
        inputs = make_inputs()
        inputs.update(labels=inputs["input_ids"], output_hidden_states=True)
        assert_same(jitted(**inputs), model(**inputs), **TOLERANCES)


def test_experts_that_run_in_a_python_loop():
    model, make_inputs = MAKERS["MixtralForCausalLM"]()
    model.eval().set_experts_implementation("eager")
    jitted = jit(model)
    for _ in range(6):
        inputs = make_inputs()
        assert_same(jitted(**inputs), model(**inputs), **TOLERANCES)
