"""Which pointers a Triton kernel is found to write through. No kernel runs here."""

import pytest

from sferic.frontends.recording.triton_pointers import pointer_use

triton = pytest.importorskip("triton")
tl = triton.language
put = tl.store


@triton.jit
def shifted(pointer, by):
    return pointer + by


@triton.jit
def save(value, where):
    tl.store(where, value)


@triton.jit
def save_all(*pointers):
    tl.store(pointers[1], 0)


def plain(a, b, c):
    tl.store(b + tl.arange(0, 4), tl.sum(tl.load(a + tl.arange(0, 4))).to(c.dtype.element_ty))


def loaded_index(a, b, c):
    tl.atomic_add(b + tl.load(a), tl.load(c))


def renamed_store(a, b, c):
    put(c, tl.load(a))


def local_store(a, b, c):
    store = tl.store
    store(c, tl.load(a))


def store_by_keyword(a, b, c):
    tl.store(value=tl.load(a), pointer=b)


def helpers(a, b, c):
    save(tl.load(shifted(a, 1)), where=shifted(c, 2))


def helper_with_varargs(a, b, c):
    save_all(a, b)


def either_branch(a, b, c):
    target = a if tl.load(c) > 0 else b
    tl.store(target, 0)


def swapped_in_a_loop(a, b, c):
    first, second = a, a
    for _ in range(3):
        tl.store(first, tl.load(c))
        first = second
        second = b


def block_pointers(a, b, c):
    source = tl.make_block_ptr(a, (8,), (1,), (0,), (4,), (0,))
    target = tl.advance(tl.make_block_ptr(base=b, shape=(8,), strides=(1,), offsets=(0,), block_shape=(4,)), (4,))
    tl.store(target, tl.load(source))


def descriptors(a, b, c):
    tl.make_tensor_descriptor(b, [8], [1], [4]).store([0], tl.make_tensor_descriptor(a, [8], [1], [4]).load([0]))


def assembly(a, b, c):
    tl.inline_asm_elementwise("st.global.f32 [$1], $2;", "=r,l,f", [b, tl.load(a)], tl.int32, False, 1)


def function_argument(a, b, c):
    c(b, tl.load(a))


def pointer_table(a, b, c):
    tl.store(tl.load(a).to(b.dtype), 0)


def printing(a, b, c):
    tl.device_print("a", tl.load(a))


WRITTEN = {
    plain: "b",
    loaded_index: "b",
    renamed_store: "c",
    local_store: "c",
    store_by_keyword: "b",
    helpers: "c",
    helper_with_varargs: "ab",
    either_branch: "ab",
    swapped_in_a_loop: "ab",
    block_pointers: "b",
    descriptors: "b",
    assembly: "b",
    function_argument: "bc",
}


@pytest.mark.parametrize("function", WRITTEN, ids=lambda function: function.__name__)
def test_a_pointer_that_may_be_written_counts_as_written(function):
    use = pointer_use(triton.jit(function), {})
    assert use.written == set(WRITTEN[function])
    assert all(use.addresses) and not use.has_other_effects


def test_an_address_that_is_loaded_comes_from_no_parameter():
    assert frozenset() in pointer_use(triton.jit(pointer_table), {}).addresses


def test_printing_is_an_effect():
    assert pointer_use(triton.jit(printing), {}).has_other_effects
