"""patches.py alone: the collator, numbered masks, and each kernel."""

import itertools
import sys
import types

import fake_gpu
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import patches

# A small alphabet, so that prefixes, duplicates and examples inside others all turn up.
EXAMPLE = st.builds(
    lambda n, rest: [7] * n + rest,
    st.integers(0, 9),
    st.lists(st.integers(0, 1), min_size=1, max_size=8),
)
ROWS = st.lists(st.lists(EXAMPLE, min_size=1, max_size=4), min_size=1, max_size=3)


def packable(family, **changes):
    model = tiny.model(family, **changes)
    if family == "falcon" and patches.why_not_packable(model.config):
        pytest.skip("this transformers can't pack falcon")
    return model


@given(ROWS, st.booleans())
def test_the_collator_keeps_every_example_whole_and_apart(rows, share):
    packed_rows = [
        {"input_ids": list(itertools.chain(*row)), "seq_lengths": list(map(len, row))}
        for row in rows
    ]
    batch = patches.PackingCollator(share_prefixes=share)(packed_rows)
    index = batch.get("key_index", torch.arange(batch["input_ids"].shape[1]))
    lengths = batch["cu_seq_lens_k"].diff().tolist()

    def by_example(tensor):
        return [part.tolist() for part in tensor.split(lengths)]

    ids = by_example(batch["input_ids"][0, index])
    expected = list(itertools.chain(*rows))
    assert ids == (sorted(expected) if share else expected)
    assert by_example(batch["position_ids"][0, index]) == [list(range(n)) for n in lengths]
    assert by_example(batch["labels"][0]) == [[-100, *example[1:]] for example in ids]
    bounds = batch["cu_seq_lens_q"].tolist()
    for keys, (start, stop) in zip(by_example(index), itertools.pairwise(bounds), strict=True):
        assert stop > start
        assert keys[start - stop :] == list(range(start, stop))  # its own tokens come last
    assert batch["max_length_q"] == max(np.diff(bounds))
    assert batch["max_length_k"] == max(lengths)


def test_nested_prefixes_are_each_computed_once():
    system, question = [9] * 10, [8] * 10
    examples = [[*system, *question, 1], [5] * 6, [*system, 2, 3], [*system, *question, 4]]
    batch = patches.PackingCollator(share_prefixes=True)([{"input_ids": ids} for ids in examples])
    assert batch["input_ids"].shape[1] == 6 + 10 + 2 + 10 + 1 + 1


def test_the_collator_refuses_a_row_that_contradicts_itself():
    with pytest.raises(ValueError, match="3 tokens"):
        patches.PackingCollator()([{"input_ids": [1, 2, 3], "seq_lengths": [2, 2]}])


def test_numbered_masks():
    mask = torch.tensor([[1, 1, 1, 2, 0], [1, 2, 2, 2, 2]])
    indices, cu_seqlens, longest = patches.get_unpad_data(mask)
    assert patches.get_seqlens_in_batch(mask).tolist() == [3, 1, 1, 4]
    assert indices.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9]
    assert cu_seqlens.tolist() == [0, 3, 4, 5, 9]
    assert longest == 4
    assert cu_seqlens.dtype == torch.int32


# A row's padding on the left, and its examples' lengths.
MASK_ROW = st.tuples(st.integers(0, 3), st.lists(st.integers(1, 4), max_size=4))


@given(st.lists(MASK_ROW, min_size=1, max_size=4))
def test_any_numbered_mask_gives_back_its_lengths(rows):
    mask = torch.zeros(len(rows), 20, dtype=torch.uint8)
    for row, (left, lengths) in zip(mask, rows, strict=True):
        numbers = [number for number, length in enumerate(lengths, 1) for _ in range(length)]
        row[left : left + len(numbers)] = torch.tensor(numbers)
    expected = [length for _, lengths in rows for length in lengths]
    assert patches.get_seqlens_in_batch(mask).tolist() == expected


def padded(parts):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(part) for part in parts], batch_first=True)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("form", ["collated", "numbered", "positions"])
def test_a_patched_model_equals_the_stock_one_on_separate_examples(family, form):
    changes = {"output_router_logits": False} if family == "mixtral" else {}
    stock, model = packable(family, **changes), packable(family, **changes)
    pairs = tiny.examples()
    expected = tiny.stock_loss(stock, pairs)
    assert patches.enable_packing(model) == "sdpa"
    rows = [tiny.row(pairs[:3]), tiny.row(pairs[3:])]
    batch = patches.PackingCollator()(rows)
    if form == "numbered":
        batch = {name: padded([row[name] for row in rows]) for name in ("input_ids", "labels")}
        batch["attention_mask"] = padded([np.repeat([1, 2, 3], row["seq_lengths"]) for row in rows])
    elif form == "positions":  # with the cache and the all-ones mask that make stock attention leak
        batch = {name: batch[name] for name in ("input_ids", "labels", "position_ids")}
        batch |= {"attention_mask": torch.ones_like(batch["input_ids"]), "use_cache": True}
    loss = model(**batch).loss
    (loss + expected).backward()
    assert tiny.error(loss, expected) < 1e-5
    assert tiny.error(tiny.gradient(model), tiny.gradient(stock)) < 1e-5


def test_an_encoder_attends_both_ways_within_each_example():
    stock, model = tiny.model("roberta"), tiny.model("roberta")
    pairs = tiny.examples()
    patches.enable_packing(model)
    batch = patches.PackingCollator(first_position=2)([tiny.row(pairs)])
    expected = torch.cat([stock(torch.tensor(ids)[None]).logits for ids, _ in pairs], dim=1)
    assert tiny.error(model(**batch).logits, expected) < 1e-5


def test_without_block_diagonal_attention_a_row_is_one_sequence():
    stock, model = tiny.model(), tiny.model()
    row = tiny.row(tiny.examples())
    patches.enable_packing(model)
    loss = model(**patches.PackingCollator(block_diag_attn=False)([row])).loss
    assert tiny.error(loss, tiny.stock_loss(stock, [(row["input_ids"], row["labels"])])) < 1e-5


def test_generating_needs_stock_attention_back():
    model = tiny.model()
    prompt = torch.tensor([[9, 10, 11]])
    expected = model.generate(prompt, max_new_tokens=4)
    patches.enable_packing(model)
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model.generate(prompt, max_new_tokens=4)
    model.set_attn_implementation("sdpa")
    assert torch.equal(model.generate(prompt, max_new_tokens=4), expected)


def test_what_is_not_known_to_be_exact_is_refused():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    longrope = tiny.config("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    assert patches.why_not_packable(longrope, 16) is None
    assert "longrope" in patches.why_not_packable(longrope, 17)
    assert "ALiBi" in patches.why_not_packable(tiny.config("falcon", alibi=True))
    with pytest.raises(ValueError, match="bloom"):
        patches.enable_packing(tiny.model("bloom"))


# ---------------------------------------------------------------- kernels


def contract(q, k, v, cu_q, cu_k, max_q, max_k, scale, left, right, softcap=0.0):
    """What the varlen kernels document, computed query by query.

    A query sees from `left` keys before its own to `right` keys after it. -1 is no limit.
    """
    assert cu_q.dtype == cu_k.dtype == torch.int32 and q.dtype == k.dtype == v.dtype
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    group = q.shape[1] // k.shape[1]
    query_ranges = itertools.pairwise(cu_q.tolist())
    key_ranges = itertools.pairwise(cu_k.tolist())
    outputs = []
    for (q_start, q_stop), (k_start, k_stop) in zip(query_ranges, key_ranges, strict=True):
        for i in range(q_start, q_stop):
            own = k_stop - (q_stop - i)
            start = k_start if left < 0 else max(k_start, own - left)
            stop = k_stop if right < 0 else min(k_stop, own + right + 1)
            keys = k[start:stop].repeat_interleave(group, 1)
            values = v[start:stop].repeat_interleave(group, 1)
            scores = (q[i] * keys).sum(-1) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            outputs.append((scores.softmax(0)[..., None] * values).sum(0))
    return torch.stack(outputs)


def flash_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    boundaries = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    left, right = window_size
    output = contract(q, k, v, *boundaries, softmax_scale, left, 0 if causal else right, softcap)
    return torch.nn.functional.dropout(output, dropout_p)


def flash_3(q, k, v, seqused_q=None, window_size=(-1, -1), **options):
    assert seqused_q is None and "dropout_p" not in options
    return flash_2(q, k, v, window_size=window_size, **options)


def flash_4(q, k, v, qv=None, window_size=(None, None), **options):
    assert qv is None and "dropout_p" not in options and -1 not in window_size
    window_size = [-1 if side is None else side for side in window_size]
    return flash_2(q, k, v, window_size=window_size, **options), None


STAND_INS = {"flash_attn_interface": flash_3, "flash_attn": flash_2, "flash_attn.cute": flash_4}


@pytest.fixture
def install(monkeypatch):
    """Pretend that the CPU is a GPU with these packages, each with a stand-in for its function."""

    def install(functions):
        for name in STAND_INS:
            package = None  # which makes its import fail
            if name in functions:
                package = types.SimpleNamespace(flash_attn_varlen_func=functions[name])
            monkeypatch.setitem(sys.modules, name, package)
        if "flash_attn.cute" in functions and "flash_attn" not in functions:
            monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace())

    with fake_gpu.pretending():
        yield install


def against_the_contract(kernel, causal, window, softcap, device="cpu", dtype=torch.float32):
    """The larger of the kernel's relative errors, in its output and in its gradients."""
    torch.manual_seed(0)
    q = torch.randn(39, 4, 64, device=device, requires_grad=True)
    k = torch.randn(53, 2, 64, device=device, requires_grad=True)
    v = torch.randn(53, 2, 64, device=device, requires_grad=True)
    # Two pairs of equal neighbours, and a lone token.
    cu_q = torch.tensor([0, 11, 22, 23, 31, 39], dtype=torch.int32, device=device)
    cu_k = torch.tensor([0, 11, 22, 23, 38, 53], dtype=torch.int32, device=device)
    reach = window - 1 if window else -1
    expected = contract(q, k, v, cu_q, cu_k, 11, 15, 0.2, reach, 0 if causal else reach, softcap)
    call = patches.AttentionCall(cu_q, cu_k, 11, 15, None, causal, 0.2, window, softcap, 0.0)
    got = patches._KERNELS[kernel](q.to(dtype), k.to(dtype), v.to(dtype), call).float()

    def gradient(output):
        parts = torch.autograd.grad(output.sin().sum(), (q, k, v))
        return torch.cat([part.flatten() for part in parts])

    return max(tiny.error(got, expected), tiny.error(gradient(got), gradient(expected)))


@pytest.mark.parametrize("kernel", [*STAND_INS, "varlen", "efficient", "flex", "sdpa"])
@pytest.mark.parametrize(("causal", "window"), list(itertools.product([True, False], [None, 4])))
def test_each_kernel_is_called_as_it_documents(install, kernel, causal, window):
    install(STAND_INS)
    for softcap in {"varlen": [None], "efficient": [None], "flex": [0.8]}.get(kernel, [None, 0.8]):
        assert against_the_contract(kernel, causal, window, softcap) < 1e-5


@given(
    st.lists(st.sampled_from([(3, 3), (2, 3), (5, 5), (2, 257)]), min_size=2, max_size=6),
    st.none() | st.just(2),
    st.none() | st.just(0.8),
    st.none() | st.just(torch.arange(4.0)),
)
def test_sdpa_gives_neighbours_of_one_length_what_each_gets_alone(sizes, window, softcap, sinks):
    def attend(examples):
        q, k, v = (torch.cat(parts) for parts in zip(*examples, strict=True))
        lengths = patches.Lengths(
            queries=[len(example[0]) for example in examples],
            keys=[len(example[1]) for example in examples],
        )
        call = patches.AttentionCall(
            None, None, 0, 0, lengths, True, 0.3, window, softcap, 0.0, sinks
        )
        return patches._sdpa(q, k, v, call)

    torch.manual_seed(0)
    examples = [
        (torch.randn(n_q, 4, 8), torch.randn(n_k, 2, 8), torch.randn(n_k, 2, 8))
        for n_q, n_k in sizes
    ]
    alone = torch.cat([attend([example]) for example in examples])
    assert tiny.error(attend(examples), alone) < 1e-6


@pytest.mark.parametrize(
    ("kernel", "softcap"), [("sdpa", None), ("sdpa", 0.8), ("flash_attn", None), ("varlen", None)]
)
def test_dropout_reaches_the_kernel(install, kernel, softcap):
    install(STAND_INS)
    ones = torch.ones(200, 2, 8)
    bounds = torch.arange(201, dtype=torch.int32)  # each token sees itself alone
    call = patches.AttentionCall(bounds, bounds, 1, 1, None, True, 1.0, None, softcap, 0.5)
    assert set(patches._KERNELS[kernel](ones, ones, ones, call).unique().tolist()) == {0.0, 2.0}


def test_the_sdpa_operator_draws_the_same_dropout_in_its_backward_pass():
    ones = torch.ones(200, 2, 8, requires_grad=True)
    bounds = torch.arange(201, dtype=torch.int32)
    call = patches.AttentionCall(bounds, bounds, 1, 1, None, True, 1.0, None, None, 0.5)
    output = patches._opaque("sdpa", ones.detach(), ones.detach(), ones, call)
    output.sum().backward()
    assert set(output.unique().tolist()) == {0.0, 2.0} and torch.equal(ones.grad, output)


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9)), min_size=1, max_size=6),
    st.booleans(),
    st.none() | st.integers(1, 7),
)
def test_flex_visits_the_blocks_that_its_mask_reaches_and_none_beyond(sizes, causal, window):
    queries, keys = np.array([(own, own + shared * causal) for own, shared in sizes]).T
    cu_q = torch.tensor([0, *np.cumsum(queries)], dtype=torch.int32)
    cu_k = torch.tensor([0, *np.cumsum(keys)], dtype=torch.int32)
    call = patches.AttentionCall(cu_q, cu_k, 0, 0, None, causal, 1.0, window, None, 0.0)
    reach = window - 1 if window else -1
    expected = fake_gpu.visible(cu_q, cu_k, reach, 0 if causal else reach)
    mask = patches._block_mask(*expected.shape, call, size=4)
    rows, columns = (torch.arange(n) for n in expected.shape)
    assert torch.equal(mask.mask_mod(0, 0, rows[:, None], columns), expected)
    blocks = torch.nn.functional.max_pool2d(expected[None].float(), 4, ceil_mode=True)[0]
    # A window can skip part of a prefix.
    between = (blocks.cumsum(1) > 0) & (blocks.flip(1).cumsum(1).flip(1) > 0)
    assert torch.equal(mask.to_dense()[0, 0].bool(), between)


def broken(*args, **kwargs):
    raise ImportError("undefined symbol: _ZN3c10\nand many more lines")


def top_left(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    return flash_2(q, k, v, cu_seqlens_q, cu_seqlens_q, **options)


def no_key_gradient(q, k, v, **options):
    return flash_2(q, k.detach() + 0 * k, v, **options)


DROPOUT = {"attention_dropout": 0.1}
INSTALL_ADVICE = "pip install flash-attn --no-build"
ONLY_3_BROKEN = {"flash_attn_interface": broken, "flash_attn": flash_2}


@pytest.mark.compile
@pytest.mark.parametrize(
    ("packages", "family", "changes", "kernel", "notice"),
    [
        ({"flash_attn": flash_2}, "gemma2", {}, "flash", None),
        ({"flash_attn_interface": flash_3}, "gemma2", {}, "flash", None),
        ({"flash_attn.cute": flash_4}, "mistral", {}, "varlen", None),
        (ONLY_3_BROKEN, "llama", {}, "flash", "undefined symbol"),
        ({}, "mistral", {}, "varlen", None),
        ({"flash_attn": broken}, "llama", {}, "varlen", "undefined symbol"),
        ({"flash_attn": top_left}, "llama", {}, "varlen", "differs"),
        ({"flash_attn": no_key_gradient}, "llama", {}, "varlen", "differs"),
        ({"flash_attn_interface": flash_3}, "llama", DROPOUT, "varlen", None),
        pytest.param({}, "gemma2", {}, "flex", None),
        pytest.param({}, "gemma2", DROPOUT, "sdpa", INSTALL_ADVICE),
    ],
)
def test_the_best_exact_kernel_is_chosen(
    install, logged, packages, family, changes, kernel, notice
):
    install(packages)
    stock, model = tiny.model(family, **changes).eval(), tiny.model(family, **changes).eval()
    assert patches.enable_packing(model) == kernel
    if "flash_attn.cute" in packages:  # it has to be asked for
        assert patches.enable_packing(model, "flash") == "flash"
    assert all("\n" not in message for message in logged)
    assert notice in "".join(logged) if notice else not logged
    pairs = tiny.examples(prefix=6)
    batch = patches.PackingCollator(share_prefixes=True)([tiny.row(pairs)])
    labels = batch.pop("labels")[0]
    logits = model(**batch).logits[0, batch["key_index"]]
    loss = torch.nn.functional.cross_entropy(logits[:-1], labels[1:])
    assert tiny.error(loss, tiny.stock_loss(stock, pairs)) < 1e-5


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((7, 5), torch.float16, "efficient"),
        ((9, 0), torch.float32, "efficient"),
        ((8, 0), torch.bfloat16, "varlen"),
    ],
)
def test_old_gpus_and_float32_get_the_memory_efficient_kernel(
    monkeypatch, capability, dtype, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(
        patches, "_trial", lambda name, *_: patches._NO_FLASH if name.startswith("flash") else ""
    )
    choose = patches._choose_kernel.__wrapped__
    assert choose("auto", torch.device("cuda"), dtype, 64, 64) == expected
    with_dropout = "sdpa" if expected == "efficient" else expected
    assert choose("auto", torch.device("cuda"), dtype, 64, 64, "dropout") == with_dropout


def test_a_kernel_passes_its_trial_under_inference_mode(install):
    install({})
    model = tiny.model()
    with torch.inference_mode():
        assert patches.enable_packing(model) == "varlen"


def test_a_forced_kernel_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="needs a CUDA device"):
        patches.enable_packing(tiny.model(), "flash")


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [*STAND_INS, "varlen", "efficient", "flex", "sdpa"])
@pytest.mark.parametrize(("causal", "window"), list(itertools.product([True, False], [None, 4])))
def test_the_real_kernels(kernel, causal, window):
    if kernel in STAND_INS:
        pytest.importorskip(kernel)
    for softcap in (None,) if kernel in ("varlen", "efficient") else (None, 0.8):
        assert against_the_contract(kernel, causal, window, softcap, "cuda", torch.bfloat16) < 2e-2
