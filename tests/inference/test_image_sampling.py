"""Sampling after prompts with images, against the stock processor and model on one at a time."""

import copy
import functools
import io
import math
from unittest import mock

import emulated_gpu
import fake_gpu
import pytest
import torch
import torch.nn.functional as F
import vision_models
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import console, patches
from packtrain.data import image_files, images
from packtrain.inference.sampler import (
    fast_steps,
    kv_cache,
    paged_attention,
    paged_engine,
    prompt_images,
    stock_engine,
)
from packtrain.inference.sampler.findings import findings_of
from packtrain.inference.sampling import Options, Request, keep_image_features, open_engine, sample
from packtrain.model import vision

SIZES = [(24, 40), (24, 40), (48, 16)]
PROMPTS = [  # each with its images
    ("Look at {} What colour?", [0]),
    ("Look at {} How many?", [0]),
    ("Look at {} What colour?", [1]),  # the first, with another image
    ("Look at no image.", []),
    ("Is {} like {}?", [2, 0]),
    ("{} or {}", [2, 2]),  # in most families, it ends in an image's token
]
DRAWN = Options(temperature=1.0)


def image_file(seed):
    buffer = io.BytesIO()
    vision_models.picture(seed, *SIZES[seed]).save(buffer, "PNG")
    return image_files.ImageFile.from_bytes(buffer.getvalue())


class Case:
    """A stock model, and the prompts both in keyed ids and as its own processor gives them."""

    def __init__(self, kind):
        config, self.stock_processor = vision_models.build(kind)
        self.stock = vision_models.random_model(config).eval()
        self.processor = vision_models.wrapped(self.stock_processor)
        self.banned = vision.of(copy.deepcopy(self.stock)).banned_ids
        self.held = []
        self.inputs = {}
        self.prompts = [self.prompt(text, map(image_file, used)) for text, used in PROMPTS]

    def prompt(self, text, files):
        files = list(files)
        text = text.replace("{}", self.processor.placeholder)
        pictures = [[file.open() for file in files]] if files else None
        options = {"return_tensors": "pt", "add_special_tokens": False}
        inputs = self.stock_processor(text=[text], images=pictures, **options)
        shown = self.processor.images(files)
        self.held += shown
        ids = images.keyed_ids(inputs["input_ids"][0].numpy(), shown).tolist()
        self.inputs[tuple(ids)] = dict(inputs)
        return ids

    def model(self, passed=("engine", "images")):
        """A copy for the engine, which is spared the trials that it has `passed`."""
        model = copy.deepcopy(self.stock)
        findings_of(model).problems |= dict.fromkeys(passed)
        return model

    @torch.no_grad()
    def logits(self, prompt, more):
        """Stock code's, after each token of the prompt and of those that follow it."""
        inputs = dict(self.inputs[tuple(prompt)])
        for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = F.pad(inputs[name], (0, len(more)), value=int(name == "attention_mask"))
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([more]).long()], 1)
        return self.stock(**inputs, use_cache=False).logits[0]

    def error(self, prompt, reply, between=()):
        logits = self.logits(prompt, [*between, *reply.ids[:-1]])[-len(reply.ids) :]
        if images.first_ids(prompt):
            logits[:, self.banned] = -math.inf
        expected = logits.log_softmax(-1)[range(len(reply.ids)), reply.ids]
        return float((expected - torch.tensor(reply.log_probs)).abs().max())

    def worst_error(self, model, count=4, options=DRAWN, prompts=None):
        prompts = prompts or self.prompts
        replies = sample(model, prompts, count, [[place] for place in range(len(prompts))], options)
        assert all(len(reply.ids) == count for reply in replies)
        return max(map(self.error, prompts, replies))


case_of = functools.cache(Case)


def answer(engine, *requests):
    futures = [engine.submit(request) for request in requests]
    while not engine.is_idle:
        engine.step()
    return futures


@pytest.fixture
def engine_only(monkeypatch):
    monkeypatch.delattr(stock_engine.StockEngine, "_generate")


@pytest.fixture
def decoded(monkeypatch):
    """Each image, as often as it is decoded."""
    found = []
    decode = images.Image._decode
    monkeypatch.setattr(images.Image, "_decode", lambda image: found.append(image) or decode(image))
    return found


def in_small_pieces():
    return (
        mock.patch.object(kv_cache, "page_size", lambda device: 4),
        mock.patch.object(paged_attention, "TILE", 2),
        mock.patch.dict(paged_engine._PREFILL_TOKENS, cpu=12),
    )


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_a_mixed_batch_gets_stock_log_probabilities(kind, engine_only):
    case = case_of(kind)
    assert case.worst_error(case.model(), options=Options(temperature=1.0, batch_size=4)) < 1e-4


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_5"])
@settings(max_examples=4)
@given(
    asked=st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=3, max_size=5),
    max_pages=st.sampled_from([20, 200]),
)
def test_pieces_kept_keys_and_scores_change_nothing(kind, asked, max_pages):
    case = case_of(kind)
    requests = [
        Request(case.prompts[number], 3, [place], Options(temperature=1.0, score_prompt=is_scored))
        for place, (number, is_scored) in enumerate(asked)
    ]
    pages, tile, prefill = in_small_pieces()
    with pages, tile, prefill, open_engine(case.model(), 3) as engine:
        engine.pages.max_pages = max_pages
        futures = answer(engine, *requests)
    for request, future in zip(requests, futures, strict=True):
        reply = future.result()
        assert case.error(request.prompt, reply) < 1e-4
        if request.options.score_prompt:
            targets = torch.tensor(images.plain_ids(request.prompt)[1:])
            logits = case.logits(request.prompt, [])[:-1]
            expected = -F.cross_entropy(logits, targets, reduction="none")
            found = [score.log_prob for score in reply.prompt_scores]
            assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_a_request_that_is_pushed_out_computes_its_image_and_reply_again(kind):
    case = case_of(kind)
    prompt = case.prompts[4]
    pages, tile, prefill = in_small_pieces()
    with pages, tile, prefill, open_engine(case.model()) as engine:
        future = engine.submit(Request(prompt, 6, [0], DRAWN))
        while not (engine.decoding and len(engine.decoding[0].reply.ids) == 3):
            engine.step()
        engine._send_back(engine.decoding[0])
        engine.pages.clear()
        answer(engine)
    assert engine.positions_computed > 2 * len(prompt)
    assert case.error(prompt, future.result()) < 1e-4


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "idefics3"])
def test_kept_keys_serve_only_the_same_image_which_is_not_decoded_again(kind, decoded):
    case = case_of(kind)
    first, same_image, other_image = case.prompts[:3]
    with open_engine(case.model()) as engine:
        answer(engine, *(Request(first, 2, [seed], DRAWN) for seed in range(3)))
        [same] = answer(engine, Request(same_image, 2, [0], DRAWN))
        assert len(decoded) == 1
        [other] = answer(engine, Request(other_image, 2, [0], DRAWN))
        history = [*same.result().ids, 9, 10]
        [next_turn] = answer(engine, Request(same_image + history, 2, [0], DRAWN))
    assert len(decoded) == 2
    assert same.result().reused == len(first) - len("What colour?")
    assert other.result().reused == images.is_image(torch.tensor(first)).int().argmax()
    assert case.error(same_image, next_turn.result(), history) < 1e-4


def test_kept_features_spare_the_tower_where_the_keys_differ(decoded):
    case = case_of("llava")
    model = case.model()
    keep_image_features(model)
    for prompt in (case.prompts[0], case.prompt("See {}.", [image_file(0)])):
        [reply] = sample(model, [prompt], 2, [[0]], DRAWN)
        assert case.error(prompt, reply) < 1e-4
    assert len(decoded) == 1


def test_images_are_decoded_in_workers_before_they_have_a_slot():
    case = case_of("llava")
    with open_engine(case.model(), 1) as engine:
        engine.submit(Request(case.prompts[3], 2, [0]))
        engine.submit(Request(case.prompts[2], 2, [0]))
        with mock.patch.object(images.Image, "decode_ahead", autospec=True) as decode_ahead:
            engine.step()
    [[[image], _]] = decode_ahead.call_args_list
    assert [image.first_id] == images.first_ids(case.prompts[2])


def test_a_reply_never_has_an_image_token_and_penalties_see_the_plain_one():
    case = case_of("qwen2_vl")
    prompts = [case.prompts[0], case.prompts[3]]
    options = Options(repetition_penalty=1.5, logit_bias=dict.fromkeys(case.banned, 100))
    with_image, text_only = sample(case.model(), prompts, 3, [[0], [0]], options)
    assert len(case.banned) == 2 and set(text_only.ids) <= set(case.banned)
    inputs = case.inputs[tuple(prompts[0])]
    settings = {"repetition_penalty": 1.5, "suppress_tokens": case.banned, "eos_token_id": None}
    assert (
        with_image.ids
        == case.stock.generate(**inputs, **settings, max_new_tokens=3)[0, -3:].tolist()
    )


@pytest.mark.parametrize("is_exact", [True, False])
def test_an_image_that_cannot_be_read_fails_its_request_alone(is_exact, tmp_path):
    case = case_of("llava")
    vision_models.picture(7).save(tmp_path / "gone.png")
    broken = case.prompt("See {}.", [image_files.ImageFile.from_path(tmp_path / "gone.png")])
    (tmp_path / "gone.png").write_bytes(b"something else")
    model = case.model()
    findings_of(model).problems["images"] = None if is_exact else "it is made to fail"
    prompts = [case.prompts[0], broken, case.prompts[3]]
    with open_engine(model) as engine:
        first, failed, last = answer(engine, *(Request(one, 2, [0], DRAWN) for one in prompts))
    with pytest.raises(console.UserError, match=r"gone\.png has changed"):
        failed.result()
    assert case.error(prompts[0], first.result()) < 1e-4
    assert case.error(prompts[2], last.result()) < 1e-4


def test_a_processors_error_fails_one_request_and_a_lack_of_memory_the_step():
    case = case_of("llava")
    with open_engine(case.model()) as engine:
        with mock.patch.object(images.Processor, "process", side_effect=IndexError):
            failed, other = answer(engine, *(Request(case.prompts[i], 2, [0]) for i in (2, 3)))
        assert isinstance(failed.exception(), IndexError) and len(other.result().ids) == 2
        with (
            mock.patch.object(images.Processor, "process", side_effect=MemoryError),
            pytest.raises(MemoryError),
        ):
            answer(engine, Request(case.prompts[2], 2, [0]))


def test_part_of_an_image_and_an_unknown_one_are_refused():
    case = case_of("llava")
    with open_engine(case.model()) as engine:
        with pytest.raises(ValueError, match="all the tokens of"):
            engine.submit(Request(case.prompts[0][:12], 1, [0]))
        with pytest.raises(ValueError, match="no longer held"):
            engine.submit(Request([7, images.FIRST_ID], 1, [0]))


# ---------------------------------------------------------------- the trial, and stock code


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("qwen3_5", mock.patch.object(prompt_images.PromptImages, "shift", 0)),
        ("gemma3", mock.patch.object(patches, "two_way_spans", lambda *_: ())),
    ],
)
def test_the_trial_finds_a_fault_and_only_images_then_go_through_generate(kind, fault, capsys):
    case = case_of(kind)
    worst_error = functools.partial(case.worst_error, count=2, prompts=case.prompts[2:5])
    assert worst_error(case.model(passed=["engine"])) < 1e-4
    assert "generate" not in capsys.readouterr().err
    with fault:
        assert worst_error(case.model()) > 1e-2
        with mock.patch.object(stock_engine, "_pad_left", wraps=stock_engine._pad_left) as stock:
            assert worst_error(case.model(passed=["engine"])) < 1e-4
    assert capsys.readouterr().err.count("images are sampled by transformers' generate") == 1
    by_generate = [prompt for call in stock.call_args_list for prompt in call.args[0]]
    assert sorted(by_generate) == sorted([case.prompts[2], case.prompts[4]])


def test_beams_are_those_of_stock_generate():
    case = case_of("llava_next")
    prompts = [case.prompts[4], case.prompts[3]]
    replies = sample(case.model(), prompts, 3, [[0], [0]], Options(num_beams=2))
    settings = {"num_beams": 2, "max_new_tokens": 3, "eos_token_id": None}
    for prompt, reply in zip(prompts, replies, strict=True):
        stock = copy.deepcopy(case.stock)
        assert (
            reply.ids == stock.generate(**case.inputs[tuple(prompt)], **settings)[0, -3:].tolist()
        )


# ---------------------------------------------------------------- CUDA


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "gemma3"])
def test_graphs_replay_each_replys_own_positions(kind, engine_only, monkeypatch):
    monkeypatch.setattr(fast_steps, "_STEPS_TO_CAPTURE", 1)
    case = case_of(kind)
    seeds = [[place] for place in range(len(case.prompts))]
    with emulated_gpu.h100() as gpu:
        model = emulated_gpu.moved(case.model())
        replies = sample(model, case.prompts, 4, seeds, Options(temperature=1.0, batch_size=3))
    assert gpu.captures and findings_of(model).graphs
    assert max(map(case.error, case.prompts, replies)) < 1e-4


@pytest.mark.compile
def test_compiled_layers_take_the_shifted_positions(monkeypatch, capsys):
    monkeypatch.setattr(fast_steps, "has_static_shapes", lambda device: True)
    monkeypatch.setattr(paged_attention, "_reduce_by_row", paged_attention._reduce_segments)
    case = case_of("qwen3_vl")
    model = case.model()
    findings_of(model).flash = True
    with fake_gpu.cuda_kernels(), fake_gpu.pretending(kernels=False) as gpu:
        assert case.worst_error(model, options=Options(compile=True)) < 1e-4
    assert gpu.graphs and not gpu.report()["breaks"]
    assert "note" not in capsys.readouterr().err
