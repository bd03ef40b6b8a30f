"""Packed examples with images, against stock eager attention on one example at a time."""

import copy
import functools
import io
from unittest import mock

import emulated_gpu
import fake_gpu
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import vision_models
from hypothesis import given
from hypothesis import strategies as st

from packtrain import distributed, patches
from packtrain.console import UserError
from packtrain.data import batches, image_files, images
from packtrain.flags.run import RunArguments
from packtrain.model import (
    families,
    losses,
    nets,
    packed_layers,
    packing_check,
    products,
    quantization,
    vision,
)
from packtrain.training import speedups

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

EXECUTION = RunArguments(model="unused", dry_run=True).execution
CPU = torch.device("cpu")
SIZES = [(24, 40), (24, 40), (48, 16), (32, 32)]
RECORDS = [  # the prompt, the answer and the images
    ("Look at {} What colour?", " Red.", [0]),
    ("Look at {} How many?", " Three.", [0]),
    ("Look at {} What colour?", " Red.", [1]),  # the first, with another image
    ("Look at no image.", " I can't.", []),
    ("Is {} like {}?", " Taller.", [2, 0]),
    ("Is {} like {}?", " No.", [2, 3]),
    ("Twice: {} and {}.", " The same.", [3, 3]),
]


def image_file(seed, height=24, width=40):
    buffer = io.BytesIO()
    vision_models.picture(seed, height, width).save(buffer, "PNG")
    return image_files.ImageFile.from_bytes(buffer.getvalue())


class Case:
    """A model, the records as rows, and what the stock processor and model make of them."""

    def __init__(self, kind):
        config, stock = vision_models.build(kind)
        self.model = vision_models.random_model(config)
        self.processor = vision_models.wrapped(stock)
        self.rows, self.stock_inputs, self.held = [], [], []
        for prompt, answer, used in RECORDS:
            files = [image_file([index, *kind.encode()], *SIZES[index]) for index in used]
            text = prompt.replace("{}", self.processor.placeholder) + answer
            pictures = [[file.open() for file in files]] if files else None
            inputs = stock(
                text=[text], images=pictures, return_tensors="pt", add_special_tokens=False
            )
            shown = self.processor.images(files)
            ids = images.keyed_ids(inputs["input_ids"][0].numpy(), shown)
            labels = np.where(np.arange(len(ids)) < len(ids) - len(answer), -100, ids)
            self.rows.append(batches.example(ids, labels, example_ids=len(self.rows)))
            self.stock_inputs.append(inputs)
            self.held += shown

    def stock_losses(self, model):
        each = []
        for row, inputs in zip(self.rows, self.stock_inputs, strict=True):
            logits = model(**inputs, use_cache=False).logits[0, :-1]
            each.append(F.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum"))
        return torch.stack(each)

    @functools.cached_property
    def expected(self):
        model = copy.deepcopy(self.model)
        return results(model, self.stock_losses(model).sum())

    def net(self, kernel="sdpa"):
        model = copy.deepcopy(self.model)
        packed_layers.pack(model, packed_layers.Packing(), kernel, CPU, torch.float32)
        return losses.CausalLoss(model)

    def batch(self, share=True, rows=None):
        collator = patches.PackingCollator(share_prefixes=share)
        return batches.Batcher(distributed.World(), collator, 1).collate(rows or self.rows)

    def error(self, net, batch):
        return worst_error(results(net.bare, net(batch)), self.expected)


case_of = functools.cache(Case)


def results(model, loss):
    model.zero_grad()
    loss.backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
    return [loss.detach(), *gradients]


def worst_error(found, expected):
    """The largest relative error of the loss and of any one gradient."""
    floor = 1e-4 * torch.stack([each.norm() for each in expected[1:]]).norm()
    pairs = zip(found, expected, strict=True)
    return max(float((one - other).norm() / (other.norm() + floor)) for one, other in pairs)


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_the_loss_and_all_gradients_are_the_stock_ones(kind):
    case = case_of(kind)
    net = case.net()
    assert case.error(net, case.batch(share=False)) < 2e-4
    tower, projector = vision.parts(net.model)
    for part in (tower, projector):
        assert any(weight.grad is not None and weight.grad.any() for weight in part.values())

    args = RunArguments(model="unused", dry_run=True, gradient_checkpointing=True)
    speedups.wrap_layers(net, args.execution, distributed.World())
    shared = case.batch()
    assert "key_index" in shared.inputs
    assert case.error(net, shared) < 2e-4


def test_the_same_text_with_another_image_shares_nothing_from_the_image_on():
    case = case_of("llava")
    first, same_image, other_image = case.rows[:3]
    before_image = int(np.argmax(images.is_image(first["input_ids"])))

    def shared(rows):
        lengths = case.batch(rows=rows).inputs["host_lengths"]
        return sum(lengths.keys) - sum(lengths.queries)

    assert shared([first, other_image]) == before_image
    assert shared([first, same_image]) > before_image + case.held[0].rows


@pytest.mark.parametrize("packed", [True, False])
def test_each_method_of_the_loss_takes_images(packed):
    case = case_of("qwen3_vl")
    net = case.net()
    if not packed:
        net = losses.CausalLoss(copy.deepcopy(case.model))
        net.attention = nets.AttentionMode(why_not_packed="it is a test")
    batch = case.batch(share=packed)
    with torch.no_grad():
        expected = case.stock_losses(case.model)[batch.example_ids]
        logits = net.bare.lm_head(net.hidden_states(batch))
        hidden, tokens, weights, _ = net.head_inputs(batch)
        by_head = F.cross_entropy(net.bare.lm_head(hidden), tokens, reduction="none") @ weights
        for found in (
            -net.log_probs(batch),
            -batch.sum_by_example(net.token_log_probs(batch)),
            batch.sum_by_example(net.eval_losses(batch)),
            batch.sum_by_example(F.cross_entropy(logits, batch.targets, reduction="none")),
        ):
            torch.testing.assert_close(found, expected)
        torch.testing.assert_close(by_head, expected.sum())


def test_a_forks_own_call_of_the_model_has_the_images():
    case = case_of("gemma3")
    net = checked(copy.deepcopy(case.model), case.processor)
    logits = net.model(**case.batch(rows=case.rows[:1]).inputs).logits
    torch.testing.assert_close(logits, case.model(**case.stock_inputs[0]).logits)


def test_a_plain_image_token_in_a_reply_is_text():
    case = case_of("llava")
    ids = [9, 10, case.processor.image_token_id, 11]
    rows = [case.rows[0], batches.example(ids, ids, example_ids=1)]
    found = -case.net().log_probs(case.batch(share=False, rows=rows))
    logits = case.model(input_ids=torch.tensor([ids])).logits[0, :-1]
    as_text = F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
    torch.testing.assert_close(found, torch.stack([case.stock_losses(case.model)[0], as_text]))


@pytest.mark.parametrize("in_4_bits", [False, True])
def test_an_adapter_gets_the_stock_gradients_also_under_autocast(in_4_bits):
    case = case_of("qwen3_vl")
    lora = peft.LoraConfig(target_modules=["q_proj", "qkv"], init_lora_weights=False)

    def adapted():
        model = copy.deepcopy(case.model)
        if in_4_bits:
            pytest.importorskip("bitsandbytes")
            quantization.mark(model, quantization.NF4, spared=set(model.model.visual.parameters()))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, copy.deepcopy(lora))
        quantization.place(model, CPU, torch.float32)
        return model

    stock, net = adapted(), checked(adapted(), case.processor)
    assert not net.why_not_packed
    expected = results(stock, case.stock_losses(stock).sum())
    assert worst_error(results(net.model, net(case.batch())), expected) < 2e-4
    vision.of(net.model).dtype = torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        loss = net(case.batch())
    assert 0 < worst_error(results(net.model, loss), expected) < 0.3


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_a_model_in_bf16_is_lent_the_features_of_its_stock_inputs(kind):
    case = case_of(kind)
    model = copy.deepcopy(case.model).bfloat16()
    ids = case.rows[4]["input_ids"]
    seen = []
    families.layers(model)[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.no_grad():
        model(**vision.of(model).lent_inputs(ids))
        model(**vision.of(model).stock_inputs(ids))
    torch.testing.assert_close(*seen, rtol=0.05, atol=0.2)


def test_the_tower_attends_by_blocks_where_those_are_faster(monkeypatch):
    monkeypatch.setattr(products, "best_attention", lambda device: "blocks")
    monkeypatch.setattr(patches, "_KEYS_FOR_BLOCKS", range(1, 4097))
    for kind in ("idefics3", "qwen2_5_vl", "gemma4"):
        case = case_of(kind)
        net = case.net("blocks")
        net.bare.config.vision_config._attn_implementation_internal = "sdpa"
        assert case.error(net, case.batch()) < 2e-4
        assert net.bare.config.vision_config._attn_implementation == "tower"


@pytest.mark.compile
def test_compiled_layers_have_the_two_way_blocks_in_few_graphs():
    case = case_of("gemma3")
    net = case.net()
    with fake_gpu.pretending(kernels=False) as gpu:
        net.compiler.enable()
        speedups.wrap_layers(net, EXECUTION, distributed.World())
        assert case.error(net, case.batch()) < 2e-4
        graphs = len(gpu.layers)
        net(case.batch(rows=case.rows[1:]))
    assert not net.compiler.failed and not gpu.report()["breaks"]
    assert 0 < graphs == len(gpu.layers)


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"),
    [("gemma4", torch.float32, 1e-4), ("qwen3_vl", torch.bfloat16, 2e-2)],
)
def test_a_gpu_is_lent_kept_features_without_a_wait(kind, dtype, tolerance):
    case = case_of(kind)
    expected = float(case.expected[0])
    with emulated_gpu.h100() as gpu:
        model = emulated_gpu.moved(copy.deepcopy(case.model))
        packed_layers.pack(model, packed_layers.Packing(), "auto", emulated_gpu.GPU, dtype)
        net = losses.CausalLoss(model)
        vision.of(model).kept_bytes = 2**24
        world = distributed.World(device=emulated_gpu.GPU, dtype=dtype)
        batch = batches.to_device(case.batch(), world.device)
        for _ in range(2):
            gpu.waits = []
            with world.autocast():
                loss = net(batch)
            loss.backward()
        assert not gpu.waits
        assert loss.item() == pytest.approx(expected, rel=tolerance)


# ---------------------------------------------------------------- ids, and two-way blocks

FIRST = images.FIRST_ID
# The length of a shared prefix, and which of the tokens after it are in blocks.
EXAMPLES = st.tuples(st.integers(0, 6), st.lists(st.booleans(), min_size=1, max_size=14))


def test_ids_that_differ_only_in_their_high_bits_are_sorted_together():
    assert patches.FIRST_IMAGE_ID == FIRST
    sequences = [np.array([FIRST + (key << 40), 1, 2, 3, 4, 5]) for key in (2, 1, 2)]
    assert patches.sort_by_prefix(sequences) == ([1, 0, 2], [0, 0, 5])


@given(st.lists(st.lists(st.sampled_from([7, FIRST, FIRST + 1]), max_size=5), min_size=2))
def test_a_shared_prefix_never_ends_inside_a_run_of_image_tokens(endings):
    sequences = [np.array([1, 2, 3, 4, FIRST, *ending]) for ending in endings]
    order, shared = patches.sort_by_prefix(sequences)
    for previous, index, length in zip(order, order[1:], shared[1:], strict=False):
        assert length >= 4
        for ids in (sequences[previous], sequences[index]):
            assert images.is_image(ids[length - 1 : length + 1]).sum() < 2


@pytest.mark.parametrize("kernel", ["sdpa", "blocks", "varlen", "efficient"])
@given(st.lists(EXAMPLES, min_size=1, max_size=3), st.sampled_from([None, 1, 2, 3, 7]))
def test_each_kernel_lets_blocks_see_ahead_past_any_window(kernel, examples, window):
    lengths = patches.Lengths([], [])
    masks = []
    for shared, own in examples:
        lengths.queries.append(len(own))
        lengths.keys.append(shared + len(own))
        in_block = torch.tensor([False] * shared + own)
        block = (~in_block).cumsum(0)
        together = (block[:, None] == block) & in_block[:, None] & in_block
        distance = torch.arange(len(block))[:, None] - torch.arange(len(block))
        masks.append((((distance >= 0) | together) & (distance < (window or 99)))[shared:])

    random = torch.Generator().manual_seed(0)
    q = torch.randn(sum(lengths.queries), 2, 8, generator=random)
    k, v = torch.randn(2, sum(lengths.keys), 2, 8, generator=random)
    heads_first = [each.transpose(0, 1) for each in (q, k, v)]
    expected = F.scaled_dot_product_attention(*heads_first, torch.block_diag(*masks))

    in_block = np.concatenate([own for _, own in examples])
    cu_q, cu_k = (patches.cu_seqlens_of(torch.tensor(each)) for each in vars(lengths).values())
    sizes = (cu_q, cu_k, max(lengths.queries), max(lengths.keys), lengths)
    two_way = patches.two_way_spans(in_block, lengths, window)
    call = patches.AttentionCall(*sizes, True, 8**-0.5, window, None, 0.0, two_way=two_way)
    with fake_gpu.cuda_kernels(), mock.patch.object(patches, "_KEYS_FOR_BLOCKS", range(99)):
        found = patches.run_kernel(kernel, q, k, v, call)
    torch.testing.assert_close(found, expected.transpose(0, 1))


def test_an_images_tokens_are_neither_targets_nor_cut():
    case = case_of("qwen2_vl")
    ids = case.rows[4]["input_ids"]
    row = batches.example(ids, ids)
    in_text = ids[~images.is_image(ids)]
    assert case.batch(rows=[row]).targets.tolist() == in_text[1:].tolist()
    assert batches.supervised(row, separate=True).sum() == len(in_text) - 1
    short = batches.shortened(row, start=2, end=2)["input_ids"]
    assert len(short) < len(ids)
    assert short[images.is_image(short)].tolist() == ids[images.is_image(ids)].tolist()


# ---------------------------------------------------------------- encoding once


def counting(net):
    """A list that gets the number of images in each call of a LLaVA's tower."""
    calls = []
    tower = net.bare.model.vision_tower
    tower.register_forward_pre_hook(lambda _, args: calls.append(len(args[0])))
    return calls


def frozen(case, kept_bytes):
    net = case.net()
    for part in vision.parts(net.model):
        for weight in part.values():
            weight.requires_grad_(False)
    vision.of(net.model).kept_bytes = kept_bytes
    return net


def batcher_of(net):
    return speedups.causal_batcher(net, distributed.World(), EXECUTION, True, True)


def test_each_distinct_image_is_encoded_once_in_calls_of_a_bounded_size(monkeypatch):
    case = case_of("llava")
    net = case.net()
    calls = counting(net)
    values = case.held[0].tensors()["pixel_values"].numel()
    monkeypatch.setattr(vision, "_VALUES_IN_A_CPU_CALL", 3 * values)
    assert case.error(net, case.batch(share=False)) < 2e-4
    assert calls == [3, 1]


def test_features_from_sampling_serve_the_update_and_are_not_decoded_again():
    case = case_of("llava")
    net = frozen(case, 2**24)
    vision.of(net.model).dtype = torch.float32
    calls = counting(net)
    patches.use_attention(net.bare, "eager")
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        for row in case.rows:
            net.model(**vision.of(net.model).lent_inputs(row["input_ids"]))
    patches.use_attention(net.bare, "packed")

    with mock.patch.object(images.Image, "decode_ahead") as decode_ahead:
        loss = net(batcher_of(net).collate(case.rows))
        assert not decode_ahead.called
        batcher_of(case.net()).collate(case.rows)
        assert decode_ahead.call_count == len(SIZES)
    loss.backward()
    assert sum(calls) == len(SIZES)
    torch.testing.assert_close(loss, case.expected[0])


@pytest.mark.parametrize("reason", ["no budget", "dropout", "an adapter is off"])
def test_features_that_may_change_are_not_kept(reason):
    case = case_of("llava")
    net = case.net()
    attention = net.bare.model.vision_tower.encoder.layers[0].self_attn
    attention.dropout = 0.5 if reason == "dropout" else 0.0
    attention.q_proj.disable_adapters = reason == "an adapter is off"
    vision.of(net.model).kept_bytes = 0 if reason == "no budget" else 2**24
    calls = counting(net)
    for _ in range(2):
        net(case.batch())
    assert sum(calls) == 2 * len(SIZES)


def test_a_budget_for_half_the_images_saves_over_a_third_of_a_shuffled_epoch():
    kept, features = vision._Kept(), torch.zeros(25)
    budget = 100 * features.nbytes
    for epoch in range(3):
        hits = 0
        for key in np.random.RandomState(epoch).permutation(200).tolist():
            if kept.get(key) is None:
                kept.add(key, features, budget)
            else:
                hits += 1
            assert key in kept  # for the rest of its step
            assert len(kept.latest) + len(kept.settled) <= 100
    assert hits >= 75


def test_a_frozen_tower_under_a_trained_projector_saves_no_activations():
    case = case_of("llava")
    net = frozen(case, 0)
    net.bare.model.multi_modal_projector.requires_grad_(True)
    outputs = []
    last_layer = net.bare.model.vision_tower.encoder.layers[-1]
    last_layer.register_forward_hook(lambda _, args, output: outputs.append(output))
    net(case.batch()).backward()
    assert outputs and not any(output.requires_grad for output in outputs)
    assert all(weight.grad.any() for weight in vision.parts(net.model).projector.values())


@pytest.mark.parametrize(
    ("kind", "projector"),
    [
        ("qwen3_vl", {"merger", "deepstack_merger_list"}),
        ("llava_next", {"multi_modal_projector", "image_newline"}),
        ("gemma4", {"embed_vision"}),
        ("idefics3", {"connector"}),
    ],
)
def test_the_projector_is_told_from_the_tower(kind, projector):
    names = vision.parts(case_of(kind).model).projector
    assert {name.replace("visual.", "").split(".")[1] for name in names} == projector


# ---------------------------------------------------------------- the checks at the start


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_the_checks_at_the_start_pass_each_known_family(kind):
    case = case_of(kind)
    net = checked(copy.deepcopy(case.model), case.processor)
    assert not net.why_not_packed and not speedups.why_not_shared(net)


def checked(model, processor):
    net, world = losses.CausalLoss(model), distributed.World()
    speedups.pack_attention(net, EXECUTION, world, 256, processor)
    speedups.check_packing(net, world, EXECUTION, processor=processor)
    return net


FAULTS = {
    "1-D positions": ("qwen2_5_vl", vision.Vision, "_packed_positions", lambda *_: None),
    "causal blocks": ("gemma3", vision, "_two_way_layers", lambda _: {}),
    "blocks in all layers": ("gemma4", vision, "_two_way_layers", lambda config: {
        "sliding_attention": config.text_config.sliding_window, "full_attention": None,
    }),
    "no DeepStack": ("qwen3_vl", vision, "_add_level", lambda stock, hidden, where, level: (
        stock(hidden, where, level) if where.dtype == torch.bool else hidden
    )),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_each_check_catches_a_fault_and_the_model_trains_on_stock_code(fault, monkeypatch):
    kind, *patch = FAULTS[fault]
    case = case_of(kind)
    monkeypatch.setattr(*patch)
    assert "not exact on a tiny copy" in packing_check.how_to_pack(case.model, 256, case.processor)

    monkeypatch.setattr(packing_check, "how_to_pack", lambda *_: packed_layers.Packing())
    net = checked(copy.deepcopy(case.model), case.processor)
    assert "different losses" in net.why_not_packed
    assert case.error(net, case.batch(share=False)) < 2e-4


def test_a_tower_that_cant_be_run_apart_trains_on_stock_code():
    case = case_of("llava")
    model = copy.deepcopy(case.model)
    stock = model.model.get_image_features
    model.model.get_image_features = lambda *args, **kwargs: stock(*args, **kwargs)  # no names
    net = checked(model, case.processor)
    assert net.why_not_packed
    assert case.error(net, batcher_of(net).collate(case.rows)) < 2e-4


@pytest.mark.parametrize("kind", ["idefics3", "gemma4", "llava_next", "llava_onevision", "glm4v"])
def test_an_unknown_family_trains_on_stock_code(kind, monkeypatch):
    monkeypatch.setattr(vision, "KNOWN_FAMILIES", frozenset())
    case = case_of(kind)
    net = checked(copy.deepcopy(case.model), case.processor)
    assert "not among the families" in net.why_not_packed
    batcher = batcher_of(net)
    step = batcher(case.rows)
    assert len(step.batches) == len(case.rows)
    assert worst_error(results(net.bare, sum(map(net, step.batches))), case.expected) < 2e-4


def test_an_unknown_family_with_token_types_of_its_own_is_refused(monkeypatch):
    monkeypatch.setattr(vision, "KNOWN_FAMILIES", frozenset())
    case = case_of("gemma3")
    processor = copy.copy(case.processor)

    def two_way_prompt(**arguments):
        found = case.processor.stock(**arguments)
        return {**found, "token_type_ids": torch.ones_like(found["input_ids"])}

    processor.stock = two_way_prompt
    with pytest.raises(UserError, match="needs a token_type_ids"):
        checked(copy.deepcopy(case.model), processor)


@pytest.mark.parametrize(
    ("family", "reason"),
    [("paligemma", "both ways"), ("mllama", "cross-attention"), ("llama", "no vision tower")],
)
def test_a_model_that_cant_take_images_is_refused(family, reason):
    with pytest.raises(UserError, match=reason):
        vision.check_takes_images(transformers.AutoConfig.for_model(family))


def test_a_run_on_text_alone_gets_no_vision(monkeypatch):
    monkeypatch.setattr(vision, "of", None)
    case = case_of("qwen3_vl")
    net = checked(copy.deepcopy(case.model), None)
    batcher = batcher_of(net)
    loss = net(batcher.collate(case.rows[3:4]))
    torch.testing.assert_close(loss, case.stock_losses(case.model)[3])
