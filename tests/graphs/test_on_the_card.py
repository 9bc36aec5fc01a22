"""What only real graphs can show."""

import gc
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import thunderlite
from tests.architectures import CORE, MAKERS
from tests.graphs.checking import CALLS, graphed, layers, replays_like_plain_launches
from tests.support import assert_same, jit
from tests.test_cases import CASES, assert_equal, observe
from tests.test_training import loss_of
from thunderlite.runtime.graphs import cuda, runner, threads

pytestmark = pytest.mark.gpu


def batch(width=8):
    return torch.randn(4, width, device="cuda")


def test_streams_work_side_by_side():
    model = layers("cuda", 512).requires_grad_(False)
    jitted, kept = graphed(model), []
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for i in range(6 * CALLS):
        with torch.cuda.stream(streams[i % 3]):
            torch.cuda._sleep(100_000 * (i % 4))
            kept.append((x := batch(512), jitted(x)))
    torch.cuda.synchronize()
    assert_same([y for _, y in kept], [model(x) for x, _ in kept])
    assert thunderlite.graph_replays(jitted) >= 4 * CALLS


def test_the_programs_own_graph_holds_plain_launches():
    model, x = layers("cuda").requires_grad_(False), batch()
    jitted, graph = graphed(model), torch.cuda.CUDAGraph()
    for _ in range(CALLS):
        jitted(x)
    replays = thunderlite.graph_replays(jitted)
    with torch.cuda.graph(graph):
        y = jitted(x)
        assert replays and thunderlite.graph_replays(jitted) == replays
        del jitted
        gc.collect()
    for _ in range(CALLS):
        x.copy_(batch())
        graph.replay()
        assert_same(y, model(x))


def test_the_programs_own_graph_holds_the_backward_of_a_large_tied_embedding():
    def loss(table):
        return F.linear(F.embedding(ids, table).tanh(), table).float().square().mean()

    def gradient(fn):
        leaf = table.detach().requires_grad_()
        return torch.autograd.grad(fn(leaf), leaf)[0]

    ids = torch.randint(100, (4096,), device="cuda")
    table = torch.randn(1 << 16, 512, device="cuda", dtype=torch.bfloat16)
    look_up, graph = jit(F.embedding), torch.cuda.CUDAGraph()
    head = jit(lambda x, table: F.linear(x.tanh(), table).float().square().mean())
    gradient(compiled := lambda table: head(look_up(ids, table), table))
    with torch.cuda.graph(graph):
        got = gradient(compiled)
    assert "gradient_rows" in str(thunderlite.last_backward_traces(look_up)[-1])
    for _ in range(3):
        ids.random_(100)
        graph.replay()
        want = gradient(loss)
        assert (got - want).float().norm() < 0.01 * want.float().norm()


def test_another_thread_reads_a_result_during_a_capture():
    def logger():
        begun.wait()
        seen.append(float(x))

    def work():
        begun.set()
        thread.join()
        return x + 1

    x, seen, begun = torch.ones((), device="cuda"), [], threading.Event()
    (thread := threading.Thread(target=logger)).start()
    graph, y = cuda.Memory(x.device, cuda.stream_for(x.device)).capture(work, uses_blas=False)
    graph.replay()
    assert (seen, y.item()) == ([1], 2)


def test_all_goes_on_after_cuda_has_called_a_capture_off(monkeypatch):
    monkeypatch.setattr(threads, "others_may_read_tensors", lambda: True)
    torch.manual_seed(0)
    x = torch.rand(4, device="cuda")
    torch.manual_seed(0)
    with pytest.raises(RuntimeError):
        cuda.Memory(x.device, cuda.stream_for(x.device)).capture(lambda: x.sum().item(), False)
    assert_same(torch.rand(4, device="cuda"), x)
    torch.cuda.empty_cache()
    replays_like_plain_launches(lambda jitted: [jitted(x) for _ in range(CALLS)], F.dropout)


def test_a_change_of_the_libraries_settings_takes_effect(monkeypatch):
    jitted, x = graphed(lambda x: (x @ x) @ x), torch.randn(256, 256, device="cuda")
    results = []
    for is_allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", is_allowed)
        results.append((x @ x) @ x)
        assert_same([jitted(x) for _ in range(CALLS)], results[-1:] * CALLS, rtol=0, atol=0)
    assert not torch.equal(*results[:2])
    assert thunderlite.graph_replays(jitted) >= 2 * CALLS


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_with_a_plain_backward_now_and_then(kernel, dropout):
    def fn(x):
        return F.scaled_dot_product_attention(x.sin(), x.cos(), x * 2, dropout_p=dropout).tanh()

    def program(jitted):
        for i in range(CALLS):
            x = torch.randn(2, 2, 64, 64, device="cuda", dtype=torch.half, requires_grad=True)
            with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
                y = jitted(x)
            # Other strides give the backward a trace that has not been captured yet.
            cotangent = torch.ones_like(y).mT if i % 5 == 4 else torch.ones_like(y)
            yield y, torch.autograd.grad(y, x, cotangent)

    replays_like_plain_launches(program, fn)


@pytest.mark.parametrize("dtype", [torch.uint64, torch.complex64, torch.float8_e4m3fn, torch.int16])
def test_rare_dtypes_are_copied_in_and_out(dtype):
    def program(jitted):
        pairs = [torch.randint(9, (2, 2, 8), device="cuda").to(dtype) for _ in range(CALLS)]
        return ([t.to(torch.complex64) for t in jitted(*pair)] for pair in pairs)

    replays_like_plain_launches(program, lambda a, b: (b.clone(), a.clone()))


def _memory():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


def test_memory_stays_flat_and_goes_with_the_function():
    def train(jitted, steps):
        for _ in range(steps):
            model.zero_grad()
            jitted(torch.randn(1024, 512, device="cuda")).sum().backward()
        model.zero_grad()

    model, levels = layers("cuda", 512, 8), []
    # The first round leaves the workspaces of cuBLAS, which last.
    for _ in range(2):
        jitted = jit(model)
        # An emptied cache may move the input, which takes another capture.
        for _ in range(2):
            _memory()
            train(jitted, CALLS)
        early = _memory()
        train(jitted, 500)
        assert thunderlite.graph_replays(jitted) >= 1000
        assert _memory() == early
        del jitted
        levels.append(_memory())
    assert levels[0] == levels[1] and levels[1][1] < early[1]


def _resident_bytes():
    with open("/proc/self/statm") as counts:
        return int(counts.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@torch.no_grad()
def test_ten_thousand_decode_steps_take_no_more_memory():
    from transformers import StaticCache

    model = MAKERS["LlamaForCausalLM"]()[0].cuda().eval()
    jitted, cache = jit(model), StaticCache(model.config, max_cache_len=101)
    token, levels = torch.ones(1, 1, dtype=torch.long, device="cuda"), []
    for lap in range(102):
        cache.reset()
        for _ in range(100):
            token = jitted(input_ids=token, past_key_values=cache).logits.argmax(-1)
        if lap in (1, 101):
            levels.append((_memory(), _resident_bytes()))
    assert thunderlite.graph_replays(jitted) >= 10_000
    assert levels[0][0] == levels[1][0]
    assert levels[1][1] - levels[0][1] < 4 << 20


@pytest.mark.parametrize("name", [name for name in CORE if name != "nn.LSTM"])
def test_stock_models_train_as_with_plain_launches(name):
    model, make_inputs = MAKERS[name]()

    def program(jitted):
        for _ in range(CALLS):
            loss = loss_of(jitted(**{key: x.cuda() for key, x in make_inputs().items()}))
            jitted.zero_grad()
            loss.backward()
            yield loss.detach(), [p.grad for p in jitted.parameters()]
        yield list(jitted.buffers())

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        replays_like_plain_launches(program, model.cuda().train(), cudagraphs=None)


@pytest.mark.parametrize("name", CASES)
def test_case_with_a_graph_from_its_second_call(name, monkeypatch):
    monkeypatch.setattr(runner, "_REPEATS", 0)
    want = observe(CASES[name], lambda fn: fn, "cuda")
    got = observe(CASES[name], thunderlite.jit(cudagraphs=True, fullgraph=True), "cuda")
    assert_equal(got, want, getattr(CASES[name], "tolerance", None))


def grouped(x):
    rows = x.repeat(8, 2).bfloat16()
    weights = torch.stack([rows[:16], rows[16:]]).mT
    ends = torch.histc(torch.arange(32, device="cuda").int() // 16, 2, 0, 1).cumsum(0).int()
    return torch._grouped_mm(rows, weights, ends).float()


LAUNCHING = {
    "grouped_mm": grouped,
    "histc": lambda x: x.histc(5, -1, 1),
    "searchsorted": lambda x: torch.searchsorted(x.sort().values, x),
    "bucketize": lambda x: torch.bucketize(x, torch.linspace(-1, 1, 5, device="cuda")),
    "scans": lambda x: x.cummax(1).values + x.cummin(0).values + x.logcumsumexp(1),
    "moves": lambda x: x.roll(1, 1).flip(0).repeat(1, 2),
    "patches": lambda x: F.fold(F.unfold(x[None, None], 2), (4, 8), 2),
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1].contiguous()),
    "glu": lambda x: F.glu(x) + torch.eye(4, device="cuda"),
    "pixels": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x.view(4, 2, 4), 2), 2),
    "layer_drop": lambda x: x if torch.rand([]) < 0.0 else x + 1,
}


@pytest.mark.parametrize("name", LAUNCHING)
def test_an_operator_that_only_launches_cuts_no_stretch(name):
    if name == "grouped_mm" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("this card has no kernel for it")

    def fn(x):
        return LAUNCHING[name](x.sin().cos()).sin().cos()

    jitted = graphed(fn, executors=[])
    for i in range(CALLS):
        x, replays = batch(), thunderlite.graph_replays(jitted)
        torch.manual_seed(i)
        got = jitted(x), torch.rand(2)
        torch.manual_seed(i)
        assert_same(got, (fn(x), torch.rand(2)))
    assert thunderlite.graph_replays(jitted) == replays + 1
