"""Stock architectures compile whole in training, and match eager."""

import copy
import pathlib
import runpy

import pytest
import torch
from torch import nn

import thunderlite
from tests.architectures import CORE, MAKERS, OTHERS
from tests.autograd.checking import saved_by
from tests.support import FULL, assert_same, jit, verify_all
from thunderlite.ir import trees, verify


@pytest.fixture(autouse=True)
def _exact_eager():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def without_dropout(model):
    for module in model.modules():
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(vars(holder).items()):
                is_rate = "drop" in name or name.startswith("mask_") or "jitter" in name
                if type(value) is float and (is_rate or isinstance(module, nn.Dropout)):
                    setattr(holder, name, 0.0)
    return model


def loss_of(output):
    values = list(output.values()) if isinstance(output, dict) else output
    tensors = [t for t in trees.leaves(values) if torch.is_tensor(t) and t.requires_grad]
    return sum(
        (t * torch.linspace(-1, 2, t.numel()).view(t.shape).to(t)).sin().mean() for t in tensors
    )


def assert_close_gradients(got, want):
    """Sums that cancel leave only rounding, so the largest gradient sets the absolute tolerance."""
    assert [g is None for g in got] == [g is None for g in want]
    scale = max(g.abs().max().item() for g in want if g is not None)
    for a, b in zip(got, want):
        if b is not None:
            assert (a - b).norm() <= 2e-3 * b.norm() + 1e-6 * scale * b.numel() ** 0.5


def compare(name, device, executors):
    model, make_inputs = MAKERS[name]()
    ours = without_dropout(model).to(device).train()
    theirs, jitted = copy.deepcopy(ours), jit(ours, executors=executors)
    for _ in range(2):
        inputs = {key: value.to(device) for key, value in make_inputs().items()}
        if "LM" in name or name == "lora_llama":
            inputs["labels"] = inputs["input_ids"]
        if "x" in inputs:
            # The last batch norms see one pixel of each image, and of two they keep only the sign.
            inputs["x"] = torch.randn(16, *inputs["x"].shape[1:]).to(device)
        losses = [loss_of(run(**inputs)) for run in (jitted, theirs)]
        assert_same(*losses, rtol=1e-4, atol=1e-4)
        for run, loss in zip((jitted, theirs), losses):
            run.zero_grad()
            loss.backward()
        assert_close_gradients(*([p.grad for p in m.parameters()] for m in (ours, theirs)))
        assert_same(list(ours.buffers()), list(theirs.buffers()), rtol=1e-3, atol=1e-4)
        verify_all(jitted)
        for trace in thunderlite.last_backward_traces(jitted):
            verify(trace)
    return jitted


@pytest.mark.parametrize("name", CORE + OTHERS * FULL)
def test_on_torch(name):
    assert thunderlite.cache_misses(compare(name, "cpu", [])) == 1


# Triton's interpreter is slow, so without a GPU most architectures wait for the full tests.
SOME = ["LlamaForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"]


@pytest.mark.parametrize("name", CORE + OTHERS if FULL or torch.cuda.is_available() else SOME)
def test_on_triton(name, device):
    assert thunderlite.last_kernels(compare(name, device, ["triton"]))


def test_experts_that_run_in_a_python_loop():
    model, make_inputs = MAKERS["MixtralForCausalLM"]()
    model.set_experts_implementation("eager")
    jitted = jit(model.train())
    for _ in range(5):
        inputs = make_inputs()
        losses = (run(**inputs, labels=inputs["input_ids"]).loss for run in (jitted, model))
        parameters = list(model.parameters())
        assert_close_gradients(*(torch.autograd.grad(loss, parameters) for loss in losses))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "lora_llama"])
def test_gradient_checkpointing(name, use_reentrant, device):
    model, make_inputs = MAKERS[name]()
    ids = make_inputs()["input_ids"].to(device)
    jitted = jit(model.to(device).train())

    def observe(run):
        model.zero_grad()
        loss, saved = saved_by(lambda: run(input_ids=ids, labels=ids, use_cache=False).loss)
        loss.backward()
        weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
        kept = sum(size for address, size in saved.items() if address not in weights)
        return [p.grad for p in model.parameters()], kept

    _, usually = observe(jitted)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    (got, kept), (want, _) = observe(jitted), observe(model)
    assert_close_gradients(got, want)
    assert kept < usually / 2


def test_bfloat16_gradients_are_as_exact_as_eagers(device):
    model, make_inputs = MAKERS["LlamaForCausalLM"]()
    ids = make_inputs()["input_ids"].to(device)
    model.to(device, torch.bfloat16)
    exact = copy.deepcopy(model).double()

    def gradients(run):
        found = torch.autograd.grad(run(ids, labels=ids).loss, list(run.parameters()))
        return torch.cat([g.double().flatten() for g in found])

    want = gradients(exact)
    ours, eager = (gradients(run) - want for run in (jit(model, executors=["triton"]), model))
    assert ours.norm() <= 2 * eager.norm()


def test_the_example_follows_eagers_loss_curve(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["finetune.py", "--no-pretrained"])
    runpy.run_path(pathlib.Path(__file__).parents[1] / "examples/finetune.py", run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[3:4] == "-"]
    assert len(rows) == 10 and float(rows[-1][2]) < 0.7 * float(rows[0][2])
