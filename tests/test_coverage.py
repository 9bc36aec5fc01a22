"""The share of the test models' operators that generated kernels run. `-s` prints the figures."""

import collections
import pathlib

import pytest
import torch
import torch.nn.functional as F

from tests import operator_coverage as coverage
from tests.architectures import CORE, MAKERS, OTHERS
from tests.support import FULL, jit
from tests.test_training import loss_of

DOCS = pathlib.Path(__file__).parents[1] / "docs/operators.md"


def training_step(name, device):
    model, make_inputs = MAKERS[name]()
    # Speech models mask their inputs with NumPy's random numbers, which can't be captured.
    if getattr(getattr(model, "config", None), "apply_spec_augment", False):
        model.config.apply_spec_augment = False
    if hasattr(getattr(model, "config", None), "layerdrop"):
        model.config.layerdrop = 0.0
    inputs = {key: value.to(device) for key, value in make_inputs().items()}
    if "LM" in name or name == "lora_llama":
        inputs["labels"] = inputs["input_ids"]
    jitted = jit(model.to(device).train(), executors=[coverage.Unlaunched()])
    loss_of(jitted(**inputs)).backward()
    return coverage.count(jitted, device)


def test_kernels_run_95_percent_and_the_docs_list_the_rest(device):
    counts = collections.Counter()
    for name in CORE + OTHERS * (FULL or device == "cuda"):
        counts += training_step(name, device)
    for family in coverage.FAMILIES:
        print(family, *coverage.fused_and_total(counts, [family]))
    fused, total = coverage.fused_and_total(counts)
    print("all", fused, total, coverage.left_to_torch(counts))
    assert fused >= 0.95 * total > 0
    listed = DOCS.read_text().split("## Coverage of the test models")[1].split("\n## ")[0]
    assert [name for name in coverage.left_to_torch(counts) if f"`{name}`" not in listed] == []


@pytest.mark.parametrize("executors", [[], ["triton"]], ids=str)
def test_families_do_not_depend_on_lowerings(executors, device):
    def fn(x, i):
        return F.layer_norm(x[i].digamma(), [4]).cumsum(0).sum() * (x @ x.t())

    x = torch.rand(3, 4, device=device, requires_grad=True)
    jitted = jit(fn, executors=executors)
    jitted(x, torch.tensor([2, 0], device=device)).sum().backward()
    counts = coverage.count(jitted)
    families = {name: family for family, name, _ in counts}
    assert families["digamma"] == families["polygamma"] == "pointwise"
    assert families["cumsum"] == families["sum"] == "reduction"
    assert families["native_layer_norm"] == families["native_layer_norm_backward"] == "norm"
    assert (families["index"], families["index_put"], families["mm"]) == ("gather", "scatter", None)
    assert coverage.left_to_torch(counts).keys() >= {"digamma", "polygamma", "cumsum"}
    assert bool(coverage.fused_and_total(counts)[0]) == bool(executors)
