"""The CPU's tuned path against the plain one. It is forced, so every CPU without AMX tests it."""

import contextlib
import re
from types import SimpleNamespace

import jobs
import psutil
import pytest
import tiny
import torch
import torch.nn.functional as F
from exactness import check, fast, with_prefixes
from hypothesis import given
from hypothesis import strategies as st
from stock_sampling import ENDS, PROMPTS, SEEDS, assert_as_stock, lively

from packtrain import patches
from packtrain.inference.sampler import cpu_weights
from packtrain.inference.sampling import Options, sample
from packtrain.model import families, products

CPU = torch.device("cpu")
rounds_float32 = pytest.mark.skipif(
    products.cpu_has("amx_bf16") or not products.cpu_has("avx2"),
    reason="oneDNN may round float32 on this CPU",
)


@pytest.fixture
def as_on_an_amd(monkeypatch):
    """Make every product large enough for oneDNN, and attention blocks fit tiny examples."""
    if not products.cpu_has("amx_bf16") and products.cpu_has("avx2"):
        monkeypatch.setattr(products, "_SMALLEST", 0)
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(patches, "_BLOCK", 8)
    monkeypatch.setattr(patches, "_KEYS_FOR_BLOCKS", range(4097))


@pytest.fixture
def prefers_onednn(monkeypatch):
    """The uncached choice of a library, on a CPU with the given features."""

    def on_a_cpu_with(*features):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
        return products.prefers_onednn.__wrapped__()

    return on_a_cpu_with


@rounds_float32
def test_the_library_follows_the_cpu(prefers_onednn):
    assert prefers_onednn("sse4a", "avx2", "avx512_f")
    assert not prefers_onednn("sse4a", "avx2")
    assert not prefers_onednn("avx2", "avx512_f", "amx_bf16")


@pytest.mark.parametrize(
    ("features", "width", "tokens"),
    [
        (["sse4a", "avx512_vp2intersect"], 2000, 1536),
        (["sse4a", "avx512_vp2intersect"], 2500, 640),
        (["sse4a", "avx512_f"], 2000, 640),
        (["avx512_vp2intersect"], 2000, 640),  # an Intel
    ],
)
def test_only_narrow_layers_on_a_zen_5_get_long_micro_batches(monkeypatch, features, width, tokens):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    layers = torch.nn.ModuleList(torch.nn.Linear(width, width, device="meta") for _ in range(3))
    assert products.enough_tokens(layers) == tokens


def test_a_library_that_rounds_or_is_missing_is_not_used(prefers_onednn, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "__matmul__", lambda a, b: torch.mm(a.bfloat16().float(), b))
        assert not prefers_onednn("sse4a", "avx512_f")
        assert "rounds" in capsys.readouterr().err
    monkeypatch.delattr(torch.library, "get_kernel")
    assert not prefers_onednn("sse4a", "avx512_f")
    assert "get_kernel" in capsys.readouterr().err


@rounds_float32
@pytest.mark.skipif(
    not products.cpu_has("avx512_f"), reason="torch offers oneDNN float32 only with AVX-512"
)
def test_large_products_reach_onednn_and_the_process_is_left_as_it_was(monkeypatch, capfd):
    def sizes_in_onednn(context):
        x = torch.ones(200, 160, requires_grad=True)
        weight = torch.ones(192, 160, requires_grad=True)
        with context, torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            F.linear(x, weight, torch.ones(192)).square().sum().backward()
            x[:8] @ weight.T
        return set(re.findall(r"matmul.*,(\d+x\d+:\d+x\d+),", capfd.readouterr().out))

    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    assert len(sizes_in_onednn(products.at_full_rate(CPU))) == 3  # forward, and both gradients
    assert not sizes_in_onednn(contextlib.nullcontext())
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mixtral"])
def test_loss_and_gradients_equal_stock(family, as_on_an_amd):
    stock = tiny.model(family)
    tiny.stock_loss(stock, with_prefixes()).backward()  # outside the block, on torch's own library
    net, batcher = fast(tiny.model(family), size=3)
    with products.at_full_rate(CPU):
        check(tiny.model(family), net, batcher, with_prefixes())
    assert "blocks" in net.attention.kernel
    assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 1e-5


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(0, 200)), min_size=1, max_size=3),
    st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    st.booleans(),
)
def test_attention_in_blocks_equals_sdpa(examples, heads, causal):
    """Each example has some queries, and some keys before them."""
    query_lengths = [queries for queries, _ in examples]
    key_lengths = [queries + earlier_keys for queries, earlier_keys in examples]
    lengths = patches.Lengths(query_lengths, key_lengths)
    cu_q = patches.cu_seqlens_of(torch.tensor(query_lengths))
    cu_k = patches.cu_seqlens_of(torch.tensor(key_lengths))
    call = patches.AttentionCall(
        cu_q, cu_k, max(lengths.queries), max(lengths.keys), lengths, causal, 0.4, None, None, 0.0
    )
    torch.manual_seed(0)
    shapes = [(cu_q[-1], heads[0], 8), (cu_k[-1], heads[1], 8), (cu_k[-1], heads[1], 8)]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def with_gradients(output):
        return [output, *torch.autograd.grad(output.sin().sum(), leaves)]

    got = with_gradients(patches._Blocks.apply(*leaves, call))
    expected = with_gradients(patches._sdpa(*leaves, call))
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.lengthy
@pytest.mark.parametrize("flags", [[], ["--use_lora"], ["--precision", "bf16"]], ids=str)
def test_a_resumed_run_gives_the_same_bits(flags, as_on_an_amd, model_dir, chats, tmp_path):
    flags = ["--model", model_dir, *chats, *flags]
    flags += ["--max_steps", 4, "--save_steps", 2, "--micro_batch_size", 3]
    jobs.run(*flags, "--output_dir", tmp_path / "whole")
    with jobs.stopping_after(2), pytest.raises(jobs.Stopped):
        jobs.run(*flags, "--output_dir", tmp_path / "resumed")
    jobs.run(*flags, "--output_dir", tmp_path / "resumed")
    torch.testing.assert_close(
        jobs.weights(tmp_path / "resumed"), jobs.weights(tmp_path / "whole"), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("has_bf16", "flags", "says"),
    [(True, [], True), (False, [], False), (True, ["--precision", "bf16"], False)],
)
def test_the_plan_says_when_bf16_would_be_faster(
    has_bf16, flags, says, model_dir, chats, monkeypatch, capsys
):
    monkeypatch.setattr(products, "has_fast_bf16", lambda: has_bf16)
    jobs.run("--model", model_dir, *chats, *flags, "--dry_run")
    line = re.search("^precision.*", capsys.readouterr().out, re.M)[0]
    assert ("--precision bf16" in line) == says


# ---------------------------------------------------------------- sampling


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gpt2", "phi3", "mixtral"])
@pytest.mark.parametrize(
    ("slots", "packs"), [(1, True), (2, True), (7, True), (1, False), (7, False)]
)
def test_replies_are_stock_codes_with_the_weights_packed_or_in_place(
    family, slots, packs, monkeypatch
):
    monkeypatch.setattr(cpu_weights, "_STEPS_TO_COPY", 0 if packs else 1000)
    model = lively(family)
    kinds = set()

    def classes_and_attributes():
        return [(type(module), set(vars(module))) for module in families.layers(model).modules()]

    def note_projections(*_):
        for module in model.modules():
            if "projection" in vars(module):
                kinds.add(type(module.projection).__name__)

    before = classes_and_attributes()
    options = Options(ENDS, temperature=1.0, batch_size=slots, on_reply=note_projections)
    replies = sample(model, PROMPTS, 5, SEEDS, options)
    assert kinds
    assert packs or slots == 1 or kinds == {"_Transposed"}
    assert classes_and_attributes() == before
    assert_as_stock(replies, model, 5)


def test_weights_are_not_copied_without_memory_or_packed_without_the_operators(monkeypatch):
    def kinds():
        with cpu_weights.for_few_rows(model, rows=8, steps=100):
            block = model.model.layers[0].mlp
            modules = (block, block.up_proj, block.down_proj)
            return [type(getattr(module, "projection", None)).__name__ for module in modules]

    model = lively().requires_grad_(False)
    fastest = "_OneDnn" if products.cpu_has("avx2") else "_Transposed"
    assert kinds() == [fastest, "NoneType", fastest]
    monkeypatch.setattr(cpu_weights, "onednn_operators", lambda: None)
    assert kinds() == ["_Transposed", "NoneType", "_Transposed"]
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**5))
    assert kinds() == ["NoneType", "_Transposed", "_Transposed"]
