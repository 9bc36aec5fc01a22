import pytest
import torch
import torch.nn.functional as F

import thunderlite
from tests.support import check, fusions, jit
from thunderlite.extend import FusionExecutor, OperatorExecutor, get_executor, register_executor
from thunderlite.ir import Level, Tag


class Toy(FusionExecutor):
    """Takes the symbols of some names at one level, and runs regions as they print."""

    def __init__(self, name, level, wanted=None):
        super().__init__(name)
        self.level, self.wanted = level, wanted

    def can_fuse(self, bsym):
        return bsym.sym.level is self.level and (not self.wanted or bsym.sym.name in self.wanted)

    def compile(self, region):
        return region.python_callable()


def claims(jitted):
    statements = thunderlite.last_traces(jitted)[-1].bound_symbols
    return [(b.executor, b.sym.name) for b in statements if b.sym.name != "del"]


def gelu_executor(**options):
    executor = OperatorExecutor("mine")
    executor.register_operator("my_gelu", fn=lambda x, **kwargs: F.gelu(x, **kwargs), **options)
    return executor


@pytest.mark.parametrize("replaces", [F.gelu, torch.ops.aten.gelu, torch.ops.aten.gelu.default])
def test_the_first_executor_that_wants_a_symbol_gets_it(replaces, device):
    mine, x = gelu_executor(replaces=replaces), torch.randn(2, 3, device=device)
    jitted = check(lambda x: F.gelu(x) + 1, x, executors=[mine, "triton"])
    assert [executor for executor, _ in claims(jitted)] == ["mine", "triton"]
    jitted = check(lambda x: F.gelu(x) + 1, x, executors=["torch", "triton", mine])
    assert [executor for executor, _ in claims(jitted)] == ["triton"]


def test_a_checker_can_decline():
    mine = gelu_executor(replaces=F.gelu, checker=lambda x, **kwargs: x.ndim == 2)
    assert claims(check(F.gelu, torch.randn(2, 3), executors=[mine])) == [("mine", "my_gelu")]
    assert claims(check(F.gelu, torch.randn(3), executors=[mine])) == [("torch", "gelu")]


def test_an_operator_inside_a_call_is_claimed_and_torch_runs_the_rest():
    mine = OperatorExecutor("mine")
    mine.register_operator("my_mm", fn=torch.mm, replaces=torch.ops.aten.mm.default)
    jitted = check(F.linear, torch.randn(2, 3), torch.randn(4, 3), executors=[mine])
    assert claims(jitted) == [("torch", "t"), ("mine", "my_mm")]


@pytest.mark.parametrize("level", [Level.CALL, Level.OPERATOR, Level.PRIM])
def test_a_fusion_executor_claims_at_any_level(level):
    jitted = check(
        lambda x: F.silu(x).softmax(1) * 2, torch.randn(2, 3), executors=[Toy("toy", level)]
    )
    (fusion,) = fusions(jitted)
    assert fusion.executor == "toy"
    assert len(claims(jitted)) == 1
    assert (level is Level.PRIM) == all(b.sym.level is Level.PRIM for b in fusion.subsymbols)


def test_two_fusion_executors_share_a_trace(device):
    def fn(x):
        return x.exp().sin().cos() + x.sin()

    jitted = check(
        fn, torch.randn(3, device=device), executors=[Toy("toy", Level.OPERATOR, {"sin"}), "triton"]
    )
    assert [f.executor for f in fusions(jitted)] == ["triton", "toy", "triton"]


def test_what_nobody_claims_runs_in_torch(device):
    jitted = check(
        lambda x: torch.linalg.inv(x.sort().values),
        torch.randn(3, 3, device=device),
        executors=["triton"],
    )
    assert claims(jitted) == [("torch", "sort"), ("torch", "inv")]


def test_by_default_triton_takes_only_cuda_tensors(device):
    assert not thunderlite.last_kernels(check(torch.sin, torch.ones(3)))
    assert bool(thunderlite.last_kernels(check(torch.sin, torch.ones(3, device=device)))) == (
        device == "cuda"
    )


def test_executors_are_found_by_name():
    mine = register_executor(gelu_executor(replaces=F.gelu))
    assert get_executor("mine") is mine
    assert claims(check(F.gelu, torch.randn(3), executors=["mine"])) == [("mine", "my_gelu")]


def test_bad_executors_get_clear_errors():
    class Absent(OperatorExecutor):
        def why_unavailable(self):
            return "Install it."

    with pytest.raises(ValueError, match=r"no executor named 'tritn'.*'torch', 'triton'"):
        jit(torch.sin, executors=["tritn"])
    with pytest.raises(TypeError, match="must be a list"):
        jit(torch.sin, executors="triton")
    with pytest.raises(RuntimeError, match=r"'absent' is not available\. Install it"):
        jit(torch.sin, executors=[Absent("absent")])
    with pytest.raises(TypeError, match="replaces of the operator 'my_gelu' must be callable"):
        gelu_executor(replaces="gelu")
    with pytest.raises(TypeError, match=r"replaces=MyNorm\.forward"):
        gelu_executor(replaces=torch.nn.GELU)


def test_a_tagged_call_stays_in_torch(device):
    class KeepExp(thunderlite.Transform):
        def transform_traces_pre_prologue(self, prologue, computation, epilogue, **kwargs):
            exp, sin = computation.bound_symbols
            kept = exp.tagged(Tag.DONT_DCE), sin
            return prologue, computation.replace(bound_symbols=kept), epilogue

    x, options = torch.ones(3, device=device), {"executors": ["triton"], "transforms": [KeepExp()]}
    jitted = check(lambda x: (x.exp(), x.sin())[1], x, **options)
    assert claims(jitted) == [("torch", "exp"), ("triton", "triton_sin")]


def test_all_regions_start_compiling_before_any_is_waited_for():
    events = []

    class Slow(Toy):
        def compile(self, region):
            events.append("start")
            return super().compile(region)

        def wait_for(self, compiled):
            events.append("wait")

    fuser = Slow("slow", Level.OPERATOR, {"sin", "cos", "exp"})
    check(lambda x: ((x.sin() @ x).cos() @ x).exp(), torch.eye(3), executors=[fuser])
    assert events == ["start"] * 3 + ["wait"] * 3
