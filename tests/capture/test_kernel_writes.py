"""Which arguments a kernel's source shows to be only read. These kernels are never launched."""

import pytest
import triton
import triton.language as tl
from triton.language import load as fetch
from triton.language import store as put

from tests.capture import user_kernels as helpers
from thunderlite.capture.kernel_writes import UnknownMemory, written_parameters

WRITES = {}


def writes(*expected):
    def register(fn):
        WRITES[fn.__name__] = triton.jit(fn), set(expected)

    return register


def written_by(kernel):
    return written_parameters(kernel, {}, ["a", "b", "c"], lambda namespace, name: None)


@writes()
def only_loads(a, b, c):
    x = tl.load(a + tl.load(b), mask=c is not None)
    tl.device_print("x", tl.exp(x).to(a.dtype.element_ty))


@writes("c")
def through_loaded_offsets(a, b, c):
    tl.store(c + tl.load(b), tl.load(a))


@writes("b")
def under_other_names(a, b, c):
    put(value=fetch(a), pointer=b)


@writes("a", "b")
def either(a, b, c):
    tl.store(tl.where(tl.load(c) > 0, a, b), 1)


@writes("a", "b")
def in_a_later_turn(a, b, c):
    p, q = a, a
    for _ in range(3):
        tl.store(p, tl.load(c))
        p = q
        q = b


@writes("a", "b", "c")
def atomics(a, b, c):
    tl.atomic_cas(a, 0, 1)
    b.atomic_max(1)
    while tl.atomic_xchg(c, 1) == 1:
        pass


@writes("b")
def block_pointers(a, b, c):
    source = tl.make_block_ptr(a, (8,), (1,), (0,), (4,), (0,))
    target = tl.make_block_ptr(base=b, shape=(8,), strides=(1,), offsets=(0,), block_shape=(4,))
    tl.store(tl.advance(target, (4,)), tl.load(source.advance((4,))))


@writes("b")
def descriptors(a, b, c):
    target = tl.make_tensor_descriptor(b, [8], [1], [8])
    target.store([0], a.load([0]).to(target.dtype))


@writes("b")
def in_helpers(a, b, c):
    helpers._put(helpers._shifted(b, 1), tl.load(helpers._shifted(a, 1)))


@triton.jit
def apply(fn, target, value):
    fn(target, value)


@writes("a")
def in_a_helper_that_is_passed_on(a, b, c):
    apply(helpers._put, a, tl.load(b))


@triton.jit
def rotate(p, q, r, depth):
    if depth:
        rotate(q, r, p, depth - 1)
    tl.store(p, 0)


@writes("a", "b", "c")
def in_a_recursion(a, b, c):
    rotate(a, b, c, 2)


@writes("a")
def as_another_type(a, b, c):
    tl.store(a.to(tl.pointer_type(tl.int32)), tl.load(tl.cast(b, c.dtype)))


@writes("a")
def in_assembly(a, b, c):
    tl.inline_asm_elementwise("", "=r,l", [a.to(tl.int64), tl.load(b)], tl.int32, False, 1)


@writes("a", "b")
def in_unknown_code(a, b, c):
    load = helpers.unknown
    load(a)
    helpers.load(b)


@writes("a", "b")
def in_a_structure(a, b, c):
    for p in [x + 1 for x in (a, b)]:
        tl.store(p, 0)


@pytest.mark.parametrize("name", WRITES)
def test_writes(name):
    kernel, expected = WRITES[name]
    assert written_by(kernel) == expected


@triton.jit
def from_a_table(a, b, c):
    a = tl.load(a)
    helpers._put(a.to(tl.pointer_type(tl.float32)) + 1, 0)


@triton.jit
def from_a_number(a, b, c, address):
    tl.load(tl.cast(address, b.dtype))


@pytest.mark.parametrize("kernel", [from_a_table, from_a_number], ids=["table", "number"])
def test_memory_that_is_no_argument(kernel):
    with pytest.raises(UnknownMemory):
        written_by(kernel)
