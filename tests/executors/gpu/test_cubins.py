"""What the real compilers make of the kernels for an H100. `make gpu-cubins` runs the slow tests too."""

import ast
import collections
import concurrent.futures
import threading
import time

import attrs
import pytest
import torch
import torch.nn.functional as F

import sferic
import sferic.testing
from benchmarks.gpu.workloads import WORKLOADS, Setting
from sferic.executors.cupy import CupyExecutor
from sferic.executors.triton import TritonExecutor
from sferic.executors.triton.attention import AttentionStage
from sferic.ir.types import size_hint
from tests.support.gpu import decoding
from tests.support.gpu.cases import ALL_CASES
from tests.support.gpu.evaluator import compile_for_h100
from tests.support.gpu.planning import blank, planner, sources_of, sources_of_model
from tests.support.gpu.targets import on_host

pytest.importorskip("triton")  # its wheel brings the disassembler

from tests.support.gpu import cubins

slow = pytest.mark.slow
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@pytest.fixture(params=["triton", "cupy"])
def toolchain(request):
    pytest.importorskip(request.param)
    return {"triton": (TritonExecutor, cubins.through_triton), "cupy": (CupyExecutor, cubins.through_nvrtc)}[
        request.param
    ]


def build_without_spills(build, sources):
    built = list(map(build, sources))
    assert built
    assert [source.text for source, cubin in zip(sources, built, strict=True) if cubin.spills] == []
    print(f" {len(built)} kernels, at most {max(cubin.registers for cubin in built)} registers", end="")
    return built


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[slow] * (n != "masked_softmax_infer")) for n, (_, moves) in WORKLOADS.items() if moves],
)
def test_a_kernel_workload_moves_its_large_tensors_128_bits_at_a_time(toolchain, name):
    kind, build = toolchain
    workload = WORKLOADS[name][0](Setting("meta"))
    executor = planner(kind, "meta")
    sources = sources_of(executor, workload.target, *workload.args)
    stages = {source: stage for (stage, _), source in executor._sources.items()}
    for source, cubin in zip(sources, build_without_spills(build, sources), strict=True):
        large = [
            a for a in stages[source].accesses if size_hint(a.index.largest) > 10**7 and not a.index.indirect_steps
        ]
        counts = collections.Counter(type(access).__name__ for access in large)
        vectors = source.tile.rows * source.tile.columns // (source.tile.warps * 32 * 8)
        assert cubin.loads.count(128) >= counts["Load"] * vectors, source.text
        assert cubin.stores.count(128) >= counts["Store"] * vectors, source.text


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_contiguous_elementwise_and_row_kernels_use_nothing_but_128_bit_accesses(toolchain, dtype):
    kind, build = toolchain
    x, bias = blank(4096, 768, dtype=dtype), blank(768, dtype=dtype)
    sources = sources_of(planner(kind, "meta"), lambda x, bias: (x + bias).tanh(), x, bias)
    sources += sources_of(planner(kind, "meta"), lambda x: x.softmax(1), x)
    for cubin in build_without_spills(build, sources):
        assert set(cubin.loads) == set(cubin.stores) == {128}


@slow
def test_symbolic_sizes_get_128_bit_loads_only_where_they_divide(toolchain):
    kind, build = toolchain
    executor = planner(kind)
    compiled = sferic.compile(lambda x, w: x * w, executors=[executor], dynamic=True)
    for columns in (8, 40, 41):
        compiled(torch.empty(5, columns, dtype=torch.bfloat16), torch.empty(columns, dtype=torch.bfloat16))
    assert [set(build(source).loads) for source in executor.launched] == [{128}, {128, 16}]


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        pytest.param(lambda x: x * 2, (3, 50257), marks=slow, id="elementwise"),
        pytest.param(lambda x: x.softmax(1), (640, 197), marks=slow, id="row"),
        pytest.param(lambda x: x.softmax(1), (640, 50257), id="looped row"),
    ],
)
def test_an_odd_length_takes_narrow_stores_only_at_its_edges(toolchain, function, shape):
    kind, build = toolchain
    (cubin,) = build_without_spills(build, sources_of(planner(kind, "meta"), function, blank(*shape)))
    assert set(cubin.loads) == {128}
    assert cubin.stores.count(16) == 8 * cubin.stores.count(128) > 0


@slow
def test_an_unaligned_argument_leaves_the_others_their_vectors(toolchain):
    kind, build = toolchain
    executor = planner(kind)
    compiled = sferic.compile(lambda x, y: x * y, executors=[executor])
    for _ in range(2):
        compiled(torch.empty(4096, dtype=torch.bfloat16), torch.empty(4097, dtype=torch.bfloat16)[1:])
    cubin = build(*executor.launched)
    assert (sorted(cubin.loads), cubin.stores) == ([16] * 8 + [128], [128])


@slow
@pytest.mark.parametrize(
    ("name", "most"),
    [("bias_gelu_train", {"triton": 78, "cupy": 90}), ("cross_entropy_train", {"triton": 70, "cupy": 85})],
)
def test_the_instructions_for_each_element_of_a_tanh_workload(toolchain, name, most):
    """They count all of a kernel's code, though what stands outside its loop runs only once."""
    kind, build = toolchain
    workload = WORKLOADS[name][0](Setting("meta"))
    executor = planner(kind, "meta")
    sources_of(executor, workload.target, *workload.args)
    large = [
        source
        for (stage, _), source in executor._sources.items()
        if stage.extent(stage.rows + stage.columns) == workload.args[0].numel()
    ]
    counts = sorted(len(build(s).instructions) * s.tile.warps * 32 / (s.tile.rows * s.tile.columns) for s in large)
    print(counts, end="")
    assert len(counts) == 2 and sum(counts) <= most[kind.name]


@slow
def test_a_spill_would_be_seen():
    (source,) = sources_of(planner(TritonExecutor, "meta"), lambda x: x.softmax(1), blank(64, 16384))
    assert cubins.through_triton(attrs.evolve(source, tile=attrs.evolve(source.tile, warps=2))).spills


@slow
def test_kernels_build_side_by_side(toolchain, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kind, _ = toolchain
    executor = planner(kind, "meta")
    executor.compile = kind().compile
    sources_of(executor, lambda *xs: [x.softmax(1) for x in xs], *(blank(4096, 2**n) for n in range(9, 13)))
    assert len(executor._binaries) == 4


def test_threads_that_build_triton_kernels_never_parse_at_once(monkeypatch, tmp_path):
    """Python 3.11.7 raises SystemError if they do."""
    parse, parsing, overlaps = ast.parse, threading.Lock(), []

    def slow_parse(*args, **kwargs):
        overlaps.append(parsing.locked())
        with parsing:
            time.sleep(0.02)
            return parse(*args, **kwargs)

    x = blank(64, 64)
    sources = [s for f in (torch.neg, torch.abs, torch.relu) for s in sources_of(planner(TritonExecutor, "meta"), f, x)]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    executor = TritonExecutor()
    executor.compile(sources[0], 90)
    monkeypatch.setattr(ast, "parse", slow_parse)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert all(binary.asm["cubin"] for binary in pool.map(executor.compile, sources[1:], [90, 90]))
    assert overlaps
    assert not any(overlaps)


def linear_of(rows, count, depth, dtype=torch.bfloat16):
    return F.linear, blank(rows, depth, dtype=dtype), blank(count, depth, dtype=dtype)


def projections_of(batch):
    weights = [blank(count, 2048) for count in (2048, 512, 512)]
    caches = [blank(batch, 32, 1024, 16) for _ in range(2)]
    return (
        decoding.projections,
        blank(batch, 1, 2048),
        *weights,
        blank(16),
        blank(16),
        *caches,
        blank(1, dtype=torch.long),
    )


def attention_of(features, dtype=torch.bfloat16):
    cache = [blank(1, 8, 2048, features, dtype=dtype) for _ in range(2)]
    return decoding.grouped, blank(1, 32, 1, features, dtype=dtype), *cache, blank(1, 1, 1, 2048, dtype=torch.bool)


GATE, INT8 = (decoding.PRODUCTS[name].function for name in ("norm_and_gate", "int8_scaled_after"))
INT4 = blank(1, 4096), blank(4096, 2048, dtype=torch.uint8), blank(4096, 32, 1), blank(4096, 32, 1)
DECODING = {
    "norm and gate": (GATE, blank(1, 2048), blank(2048), blank(8192, 2048), blank(8192, 2048)),
    "norm and gate of 4 rows": (GATE, blank(4, 4096), blank(4096), blank(14336, 4096), blank(14336, 4096)),
    "rotary and cache": projections_of(1),
    "rotary and cache of 4 rows": projections_of(4),
    "long sum": linear_of(1, 4096, 11008),
    "float16": linear_of(2, 896, 4864, torch.float16),
    "float32": linear_of(1, 50257, 768, torch.float32),
    "along the results": (torch.mm, blank(1, 3072), blank(3072, 768)),
    "along the results of 4 rows": (torch.mm, blank(4, 4096), blank(4096, 11008)),
    "int8": (INT8, blank(1, 4096), blank(4096, 4096, dtype=torch.int8), blank(4096)),
    "int8 of 8 rows": (INT8, blank(8, 4096), blank(4096, 4096, dtype=torch.int8), blank(4096)),
    "int4": (decoding.int4(interleaved=True), *INT4),
    "attention": attention_of(64),
    "attention of 256 features": attention_of(256, torch.float16),
    "attention of float32": attention_of(64, torch.float32),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "norm and gate")) for name in DECODING])
def test_a_kernel_of_decoding_has_no_spills_and_loads_its_weights_128_bits_at_a_time(name):
    executor = planner(TritonExecutor, "meta")
    sources_of(executor, *DECODING[name])
    built = build_without_spills(cubins.through_triton, list(executor._sources.values()))
    (stage, tile), cubin = next(iter(executor._sources)), built[0]
    if isinstance(stage, AttentionStage):
        weight_bytes = 2 * tile.columns * stage.width * stage.key.dtype.itemsize
    else:
        parts = getattr(stage, "parts", [(stage, tile)])
        weight_bytes = sum(t.rows * t.columns * s.steps[at].dtype.itemsize for s, t in parts for at in s.weights)
    vectors = weight_bytes // (16 * 32 * tile.warps)
    assert cubin.loads.count(128) >= vectors >= 2
    # The narrow loads are too few to be the weights. With int4 they are the even and the odd inputs.
    assert sum(bits for bits in cubin.loads if bits < 128) < 128 * vectors * (1.25 if name == "int4" else 1)


def model(name):
    transformers = pytest.importorskip("transformers")
    if name == "vit":
        sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": 32, "mlp_dim": 64, "num_classes": 10}
        return pytest.importorskip("torchvision").models.VisionTransformer(32, 8, **sizes), {
            "x": torch.randn(2, 3, 32, 32)
        }
    ids, mask = torch.randint(3, 99, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, -3:] = 0
    inputs = {"input_ids": ids, "labels": ids.clone(), "attention_mask": mask}
    if name == "llama":
        config = transformers.LlamaConfig(vocab_size=100, num_key_value_heads=2, **SMALL)
        return transformers.LlamaForCausalLM(config), inputs
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2)
    return transformers.GPT2LMHeadModel(config), inputs


@slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_every_kernel_of_a_model_builds_without_spills(toolchain, name):
    kind, build = toolchain
    assert len(build_without_spills(build, sources_of_model(planner(kind), *model(name)))) > 20


@slow
def test_every_kernel_of_the_suite_builds_without_spills(toolchain):
    kind, build = toolchain
    executor = planner(kind)
    for case in ALL_CASES.values():
        compiled = sferic.compile(case.function, executors=[executor], strict=True, dynamic=case.dynamic)
        for turn in range(2):
            compiled(*case.inputs(sferic.testing.Draw(turn, torch.device("cpu"))))
    build_without_spills(build, executor.built)


@slow
@pytest.mark.parametrize(
    "name",
    ["rotary", "masked_softmax", "crosswise", "symbolic_cat", "symbolic_reshape", "positions", "transposed_copy"],
)
def test_nvfuser_schedules_and_compiles(name, capfd):
    executor = on_host("nvfuser") or pytest.skip("nvFuser is not installed")
    executor.launched.clear()
    sferic.testing.check(executor, ALL_CASES[name])
    needs_kernel = []
    for fusion, inputs in dict(executor.launched).items():
        needs_kernel.append(compile_for_h100(fusion, inputs))
        assert ("sm_90" in "".join(capfd.readouterr())) == needs_kernel[-1], fusion.definition
    assert any(needs_kernel)
