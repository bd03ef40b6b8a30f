"""Every script's CUDA branches, on an emulated GPU. A new branch adds its case here."""

import collections
import contextlib
import json
import math
from unittest import mock

import emulated_gpu
import gpu_report
import jobs
import pytest
import tiny
import torch
from emulated_gpu import GPU, h100, moved
from stock_sampling import ENDS, OTHERS, PROMPTS, SEEDS, assert_as_stock, lively, plain

from packtrain import patches, serve
from packtrain.inference.sampler import (
    draws,
    fast_steps,
    kv_cache,
    paged_attention,
    paged_model,
    workspace,
)
from packtrain.inference.sampler.findings import findings_of
from packtrain.inference.sampling import Options, Request, open_engine, sample
from packtrain.model import families, products
from packtrain.training import runs

T4 = (7, 5)

# ---------------------------------------------------------------- the emulation itself


def test_mixing_devices_raises():
    with h100():
        on_gpu = torch.ones(3, device=GPU)
        assert (on_gpu * torch.tensor(2.0)).device == GPU and on_gpu.cpu().device.type == "cpu"
        for mixed in (
            lambda: on_gpu + torch.ones(3),
            lambda: torch.cat([torch.ones(3), on_gpu.exp()]),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mixed()


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: torch.tensor([1.0], device=GPU), 1),
        (lambda x: x.copy_(torch.ones(3), non_blocking=True), 1),
        (lambda x: x.copy_(torch.ones(3).pin_memory(), non_blocking=True), 0),
        (lambda x: torch.where(x > 0, x, 0).softmax(0), 0),
    ],
)
def test_waits_are_counted(work, waits):
    with h100() as gpu:
        work(torch.ones(3, device=GPU))
    assert len(gpu.waits) == waits


def test_a_graph_keeps_the_numbers_that_it_saw():
    with h100():
        x, step = torch.zeros(1, device=GPU), 1
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x += step
        step = 5
        graph.replay()
        graph.replay()
        assert x.item() == 2


# ---------------------------------------------------------------- training

TOKEN_ROWS = ["--use_lora", "--added_tokens", "<extra>"]
RUNS = gpu_report.PATHS | {
    "plain": ("train", "llama", "chats", []),
    "accumulation": (
        "train",
        "llama",
        "chats",
        ["--micro_batch_size", 1, "--gradient_checkpointing"],
    ),
    "LoRA": ("train", "llama", "chats", ["--use_lora"]),
    "Muon": ("train", "llama", "chats", ["--optim", "muon"]),
    "GRPO with token rows": ("train_grpo", "llama", "prompts", [*gpu_report.SAMPLES, *TOKEN_ROWS]),
}


@contextlib.contextmanager
def during_step(gpu, step, stop):
    """Yield what the GPU did from that step's start to the next's, where `stop` ends the run."""
    timing = runs.Run.timing
    seen = emulated_gpu.Gpu()

    def watching(run, starting):
        if starting == step:
            gpu.waits = []
            gpu.operators = []
            gpu.bytes_moved = 0
            gpu.records = True
        elif starting == step + 1:
            seen.waits = list(gpu.waits)
            seen.operators = gpu.operators
            seen.bytes_moved = gpu.bytes_moved
            seen.replays = gpu.replays
            gpu.records = False
            if stop:
                raise jobs.Stopped
        return timing(run, starting)

    with mock.patch.object(runs.Run, "timing", watching), contextlib.suppress(jobs.Stopped):
        yield seen


def second_step(folder, script, family, data, flags, stop=True):
    """What the GPU did in the second step of a run of three, which logs only the last."""
    gpu_report.make_small(folder, family, data)
    flags = [*flags, "--logging_steps", 3, "--output_dir", folder / "fast"]
    with (
        mock.patch.object(fast_steps, "_STEPS_TO_CAPTURE", 3),
        h100() as gpu,
        during_step(gpu, 2, stop) as seen,
    ):
        gpu_report.run_small(folder, script, *flags)
    return seen


def assert_no_table_is_copied(step):
    of_tables = {name for name, shapes in step.operators if (100, 32) in shapes}
    assert "embedding" in of_tables
    assert not of_tables & {"index_copy", "embedding_dense_backward", "clone"}


@pytest.mark.lengthy
@pytest.mark.parametrize("name", RUNS)
def test_a_training_step_waits_for_the_device_once(name, tmp_path, capsys):
    script, family, data, flags = RUNS[name]
    if data == "prompts":  # long enough, since second_step() has a graph captured early
        flags = [*flags, "--max_completion_length", 8]
    step = second_step(tmp_path, script, family, data, flags, stop=False)
    # It has to read its replies.
    waits = [wait for wait in step.waits if "engine.step" not in wait.stack]
    if "adamw_8bit" in flags:  # bitsandbytes waits after each weight, when nothing else is queued
        waits = [wait for wait in waits if wait.stack[0] != "optimization.step"]
    if data == "images":  # a stock tower reads the sizes of its images
        waits = [wait for wait in waits if "vision._encode" not in wait.stack]
    updates = 2 if "--num_iterations" in flags else 1
    assert len(waits) == updates, waits
    assert all("optimization.clip_gradients" in wait.stack for wait in waits), waits
    assert bool(step.replays) == (data == "prompts")
    assert "graph" not in capsys.readouterr().err
    (last,) = jobs.records(tmp_path / "fast")
    assert math.isfinite(last["loss"]) and last.get("sampler_mismatch", 0) < 0.05
    if name == "GRPO with token rows":
        assert_no_table_is_copied(step)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("flags", "capability", "tolerance"),
    [
        (["--precision", "fp32"], (9, 0), 1e-5),
        ([], (9, 0), 2e-2),
        ([], T4, 2e-2),
        (TOKEN_ROWS, (9, 0), 2e-2),
    ],
    ids=["float32", "bf16", "fp16 on a T4", "token rows"],
)
def test_a_run_follows_stock_code_on_the_cpu(
    model_dir, chats, tmp_path, flags, capability, tolerance
):
    common = ["--model", model_dir, *chats, "--max_steps", 3, "--learning_rate", 3e-3]
    common += ["--global_batch_size", 3, *flags]
    jobs.run(*common, "--attention", "stock", "--output_dir", tmp_path / "cpu")
    with h100(capability):
        jobs.run(*common, "--micro_batch_size", 1, "--output_dir", tmp_path / "gpu")
    jobs.assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance)


def test_a_step_casts_each_weight_once_and_writes_no_gradient_twice(tmp_path):
    step = second_step(
        tmp_path, "train", "llama", "chats", ["--micro_batch_size", 1, "--max_grad_norm", 1e-3]
    )
    counts = collections.Counter(name for name, _ in step.operators)
    micro_batches, layers = counts["embedding"], 2

    def on_shape(shape):
        return collections.Counter(name for name, shapes in step.operators if shape in shapes)

    assert micro_batches > 1
    # Gate and up are made, cast, added to by each micro-batch's product, and read by the norm and
    # the optimizer.
    of_gate_and_up = on_shape((48, 32))
    assert of_gate_and_up["copy_"] == 2 * layers
    assert of_gate_and_up["addmm"] == 2 * layers * micro_batches
    rewrites = {"_to_copy", "add_", "mul_", "zero_", "zeros_like", "_foreach_mul_"}
    assert not of_gate_and_up.keys() & rewrites
    # q, k and v are one product, forward and backward.
    assert on_shape((32, 32 + 16 + 16))["mm"] == layers * micro_batches
    assert on_shape((32 + 16 + 16, 32))["mm"] == layers * micro_batches
    # The embeddings and the head.
    of_tables = on_shape((99, 32))
    assert of_tables["zeros_like"] == of_tables["mul_"] == 1
    assert of_tables["addcmul_"] == micro_batches - 1
    assert not of_tables.keys() & {"embedding_dense_backward", "add_", "add"}


def test_the_reference_of_grpo_crosses_to_the_device_once_a_step(tmp_path):
    step = second_step(
        tmp_path, "train_grpo", "llama", "prompts", ["--max_completion_length", 2, "--beta", 0.1]
    )
    weights = sum(4 * x.numel() for x in jobs.weights(tmp_path / "model").values())
    assert weights <= step.bytes_moved < 1.1 * weights


def test_a_gpu_whose_products_can_not_widen_adds_them_afterwards(monkeypatch, capsys):
    def ignores_beta(total, a, b, *, beta, out_dtype, out):
        return out.copy_(a @ b)

    with h100():
        monkeypatch.setattr(torch, "addmm", ignores_beta)
        total = torch.ones(8, 8, device=GPU)
        factor = torch.ones(8, 8, device=GPU, dtype=torch.bfloat16)
        products.add_product(total, factor, factor)
        assert total.unique().tolist() == [9]
    assert gpu_report.FALLBACK.search(capsys.readouterr().err)


# ---------------------------------------------------------------- attention kernels


@pytest.mark.parametrize(
    ("capability", "tried"), [((8, 0), True), ((9, 0), True), ((10, 0), False), ((12, 0), False)]
)
def test_flash_attn_3_is_tried_only_where_it_runs(capability, tried):
    with h100(capability):
        assert patches._runs_on("flash_attn_interface", GPU, torch.bfloat16) == tried
        assert patches._runs_on("varlen", GPU, torch.bfloat16)


def test_flash_attn_4_is_used_only_if_it_is_asked_for(monkeypatch):
    installed = ("flash_attn.cute", "varlen")
    monkeypatch.setattr(
        patches, "_trial", lambda name, *_: "" if name in installed else patches._NO_FLASH
    )
    with h100((10, 0)):
        for asked, chosen in [("auto", "varlen"), ("flash", "flash")]:
            model = tiny.model()
            assert patches.enable_packing(model, asked, device=GPU, dtype=torch.bfloat16) == chosen
            assert model.attention_breaks_graphs == (asked == "flash")


# ---------------------------------------------------------------- sampling

DRAWN = {"ends": ENDS, "temperature": 1.0, "batch_size": 2}


def on_the_gpu(family="llama", **changes):
    return moved(lively(family, **changes))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "phi3", "gpt_neox"])
def test_a_decoding_step_is_captured_and_replays_to_stock_codes_replies(family, capsys):
    with h100() as gpu:
        replies = sample(on_the_gpu(family), PROMPTS, 20, SEEDS, Options(**DRAWN))
    assert_as_stock(replies, lively(family), 20)
    assert gpu.replays > 10 and "sampler" not in capsys.readouterr().err.replace(
        "Comparing the sampler", ""
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}),
        ("mistral", {}),
        ("mixtral", {}),
        ("gpt_oss", {}),
    ],
)
def test_in_bf16_a_graph_gives_the_eager_steps_replies(family, options):
    results = []
    for graphs in (False, True):
        with h100() as gpu, torch.autocast("cuda", torch.bfloat16):
            model = on_the_gpu(family, **OTHERS.get(family, {}))
            known = findings_of(model)
            known.graphs = graphs
            results.append(
                sample(model, PROMPTS[:3], 24, SEEDS[:3], Options(temperature=1.0, **options))
            )
        assert known.flash and known.graphs == graphs == bool(gpu.replays)
    assert results[0] == results[1]


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_flash_attention_merges_pages_into_stock_codes_replies(family, monkeypatch):
    monkeypatch.setattr(kv_cache, "page_size", lambda device: 4)
    monkeypatch.setattr(paged_attention, "TILE", 2)
    with h100() as gpu:
        model = on_the_gpu(family, **OTHERS.get(family, {}))
        findings_of(model).flash = True  # in float32, so that the tokens can be compared
        gpu.records = True
        replies = sample(model, PROMPTS, 20, SEEDS, Options(ENDS, temperature=1.0))
    assert "_flash_attention_forward" in {name for name, _ in gpu.operators}
    assert_as_stock(replies, lively(family, **OTHERS.get(family, {})), 20)


def test_ended_replies_leave_the_step_and_the_host_waits_once_in_sixteen():
    budgets = [17] * 30 + [65] * 2
    seeds = [[place] for place in range(32)]
    with h100() as gpu:
        model = on_the_gpu()
        sample(model, [[7]], 1, [[0]], Options())  # its trial is not counted
        gpu.waits = []
        replays = []
        replay = emulated_gpu.Graph.replay

        def counting(graph):
            replays.append(graph.operators[-1][-1].numel() // tiny.VOCAB)  # the rows of its logits
            replay(graph)

        with mock.patch.object(emulated_gpu.Graph, "replay", counting):
            replies = sample(model, [PROMPTS[0]] * 32, budgets, seeds, Options(temperature=1.0))
    assert [len(reply.ids) for reply in replies] == budgets
    assert replays == [32] * 16 + [16] * 33
    waits = [wait.stack[0] for wait in gpu.waits if wait.stack[0] != "fast_steps._agree"]
    assert waits == ["paged_engine._run_pieces"] + ["drawer.results"] * 5


def test_graphs_follow_a_cache_that_grows_and_serve_any_options(monkeypatch):
    monkeypatch.setattr(workspace, "_FIRST_TOKENS", 0)
    with h100() as gpu, open_engine(on_the_gpu()) as engine:
        replies = []
        for prompt, seed in zip(PROMPTS, SEEDS, strict=True):
            future = engine.submit(Request(prompt, 20, seed, Options(ENDS, temperature=1.0)))
            engine.submit(Request(prompt, 3, seed, Options(presence_penalty=1, top_log_probs=1)))
            while not engine.is_idle:
                engine.step()
            replies.append(future.result())
    assert_as_stock(replies, lively(), 20)
    assert 1 < gpu.captures <= 3


def answered(engine, requests):
    futures = [engine.submit(request) for request in requests]
    while not engine.is_idle:
        engine.step()
    return [future.result() for future in futures]


def drawn_requests(budget):
    options = Options(ENDS, temperature=1.0)
    pairs = zip(PROMPTS, SEEDS, strict=True)
    return [Request(prompt, budget, seed, options) for prompt, seed in pairs]


def test_no_graph_outlives_a_cache_that_failed_halfway_through_growing():
    with h100(), open_engine(on_the_gpu(), 8) as engine:
        answered(engine, drawn_requests(20))
        cache = engine.pages.cache
        larger = cache._empty(2 * cache.capacity, 2, 8, are_keys=True)
        failing = mock.patch.object(cache, "_empty", side_effect=[larger, torch.OutOfMemoryError])
        with failing, pytest.raises(torch.OutOfMemoryError):
            cache.grow(2 * cache.capacity)
        larger.zero_()
        engine.pages.clear()
        requests = drawn_requests(20)
        replies = answered(engine, requests[::-1])[::-1]
    assert_as_stock(replies, lively(), 20)


def test_requests_that_are_sent_back_between_looks_carry_on(monkeypatch):
    monkeypatch.setattr(kv_cache, "page_size", lambda device: 4)
    monkeypatch.setattr(paged_attention, "TILE", 2)
    monkeypatch.setattr(workspace, "_FIRST_TOKENS", 0)
    with h100(), open_engine(on_the_gpu(), 4) as engine:
        engine.pages.max_pages = 16
        with mock.patch.object(engine, "_send_back", wraps=engine._send_back) as send_back:
            replies = answered(engine, drawn_requests(20))
    assert send_back.called
    assert_as_stock(replies, lively(), 20)


def test_a_reply_that_ends_past_its_first_chunk_reads_no_negative_count_of_keys():
    one = torch.tensor([1])
    ended = paged_attention.Decode(
        tokens=one,
        positions=torch.tensor([9]),
        lengths=one,
        first_reads=torch.tensor([0, 1]),
        read_rows=torch.tensor([0]),
        read_pages=torch.tensor([2]),
        page_size=16,
        flash=True,
        shifts=torch.tensor([0]),
    )
    assert ended.for_layers(window=None, chunk=8).counts.tolist() == [0]


def test_a_server_has_compiled_and_captured_before_its_first_client(monkeypatch):
    compiled = set()

    def compile(function):
        def noting(*args):
            compiled.add(args[-1] if function is draws.next_tokens else function)
            return function(*args)

        return noting

    monkeypatch.setattr(torch, "compile", compile)
    args = serve.Args(model="tiny", batch_size=8)
    with h100() as gpu, serve.open_engine(args, on_the_gpu()) as engine:
        at_first = set(compiled)
        assert paged_model._layer_forward in at_first and gpu.captures == 1
        options = [Options(), Options(temperature=2, top_p=0.5), Options(temperature=1, top_k=5)]
        others = [Request([0, 0], 2, [0], each) for each in options]
        assert not any(reply.reused for reply in answered(engine, others[:1]))
        answered(engine, others * 2)
        replies = answered(engine, drawn_requests(8))
    assert compiled == at_first
    assert_as_stock(replies, lively())


@pytest.mark.lengthy
@pytest.mark.parametrize("flags", [[], ["--use_lora"]])
def test_one_graph_serves_a_whole_run_as_its_weights_change(flags, tmp_path):
    gpu_report.make_small(tmp_path, "llama", "prompts")
    flags = [*flags, "--max_completion_length", 8, "--learning_rate", 0.03, "--logging_steps", 1]
    with mock.patch.object(fast_steps, "_STEPS_TO_CAPTURE", 3), h100() as gpu:
        gpu_report.run_small(tmp_path, "train_grpo", *flags, "--output_dir", tmp_path / "fast")
    assert gpu.captures == 1 and gpu.replays >= 16
    assert max(line["sampler_mismatch"] for line in jobs.records(tmp_path / "fast")) < 0.05


def test_a_step_that_waits_for_the_device_runs_as_it_is(capsys):
    with h100():
        model = on_the_gpu()
        model.lm_head.register_forward_hook(lambda _, __, logits: logits + 0 * logits.max().item())
        replies = sample(model, PROMPTS, 20, SEEDS, Options(**DRAWN))
    assert_as_stock(replies, lively(), 20)
    notes = capsys.readouterr().err
    assert notes.count("can't be replayed") == 1 and gpu_report.FALLBACK.search(notes)


@pytest.mark.parametrize("lost", ["index_put_", "_softmax", "segment_reduce", "everything"])
def test_a_graph_that_is_silently_wrong_is_caught_before_it_is_used(lost, monkeypatch, capsys):
    replay = emulated_gpu.Graph.replay

    def without_some_operators(graph):
        graph.operators = [x for x in graph.operators if lost not in (x[0]._opname, "everything")]
        replay(graph)

    monkeypatch.setattr(emulated_gpu.Graph, "replay", without_some_operators)
    with h100() as gpu:
        replies = sample(on_the_gpu(), PROMPTS, 20, SEEDS, Options(**DRAWN))
    assert_as_stock(replies, lively(), 20)
    assert gpu.replays == 1 and "its result was wrong" in capsys.readouterr().err


@pytest.mark.parametrize("wrong", [None, "the sampler's layers", "the draws"])
def test_compiled_code_that_is_silently_wrong_is_caught_before_it_is_used(
    wrong, monkeypatch, capsys
):
    def compile(function):
        if function is paged_model._layer_forward and wrong == "the sampler's layers":
            return lambda *args: function(*args).roll(1, -1)
        if function is draws.next_tokens and wrong == "the draws":
            return lambda logits, uniforms, *rest: function(logits, 1 - uniforms, *rest)
        return function

    monkeypatch.setattr(torch, "compile", compile)
    with h100():
        model = on_the_gpu()
        replies = sample(model, PROMPTS, 20, SEEDS, Options(**DRAWN, compile=True))
    assert_as_stock(replies, lively(), 20)
    assert findings_of(model).compiler.failed == {wrong} - {None}
    assert bool(gpu_report.FALLBACK.search(capsys.readouterr().err)) == bool(wrong)


def test_a_stop_is_found_however_late_the_host_looks():
    whole = plain(lively().eval(), PROMPTS[0], 24, ends=())[0]
    with h100():
        model = on_the_gpu()
        for length in (1, 5, 16, 17, 24):
            [reply] = sample(
                model,
                PROMPTS[:1],
                24,
                SEEDS[:1],
                Options(stop=lambda _, ids, n=length: len(ids) >= n),
            )
            assert (reply.ids, reply.finish_reason) == (whole[:length], "stop")


def test_flash_attention_is_used_only_if_it_passes_its_trial(monkeypatch, capsys):
    flash = torch.ops.aten._flash_attention_forward

    def ignores_lengths(*operands, seqused_k=None, **options):
        output, *rest = flash(*operands, **options)
        return (output if seqused_k is None else -output), *rest

    with h100(), torch.autocast("cuda", torch.bfloat16):
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", ignores_lengths)
        model = on_the_gpu()
        sample(model, PROMPTS, 2, SEEDS, Options())
    notes = capsys.readouterr().err
    assert "without flash attention" in notes and gpu_report.FALLBACK.search(notes)
    assert not findings_of(model).flash


@pytest.mark.parametrize(
    ("attention", "has_flash"), [("auto", True), ("efficient", False), ("stock", False)]
)
def test_the_sampler_follows_the_flag_for_attention(attention, has_flash, tmp_path):
    flags = ["--max_completion_length", 2, "--attention", attention]
    step = second_step(tmp_path, "train_grpo", "llama", "prompts", flags)
    names = {name for name, _ in step.operators}
    assert ("_flash_attention_forward" in names) == has_flash


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])  # on SDPA; by hand, for its sinks
def test_scores_past_the_range_of_fp16_do_not_overflow(family):
    """As in Qwen2, whose biases make q and k large. Stock SDPA keeps such scores in float32."""
    stock = lively(family, **OTHERS.get(family, {}))
    with torch.no_grad():
        for layer in families.layers(stock):
            layer.self_attn.q_proj.bias[3::8] = 300
            layer.self_attn.k_proj.bias[3::8] = 300
    with h100(T4), torch.autocast("cuda", torch.float16):
        model = moved(stock)
        # Eager attention itself overflows.
        findings_of(model).problems["engine"] = None
        replies = sample(model, PROMPTS, 3, SEEDS, Options())
    assert all(math.isfinite(value) for reply in replies for value in reply.log_probs)


@pytest.mark.parametrize("script", ["train", "train_masked", "train_diffusion"])
def test_generate_writes_what_it_does_on_the_cpu(script, model_dir, chats, tmp_path):
    if script == "train":
        training, decoding = [], ["--max_new_tokens", 20]
    else:
        training, decoding = ["--max_target_length", 8], ["--num_inference_diffusion_steps", 2]
    training += ["--max_steps", 1, "--output_dir", tmp_path / "run"]
    jobs.run("--model", model_dir, *chats, *training, script=script)
    flags = ["--model", tmp_path / "run", "--prompt", "1 + 1?", "--precision", "fp32", *decoding]
    jobs.run(*flags, "--output_file", tmp_path / "cpu", script="generate")
    with h100() as gpu:
        jobs.run(*flags, "--output_file", tmp_path / "gpu", script="generate")
    assert gpu.waits
    assert json.loads((tmp_path / "gpu").read_text()) == json.loads((tmp_path / "cpu").read_text())
