"""Families beyond patches.py's own list: each mechanism against stock eager attention, and the twin that vouches."""

import dataclasses
import functools
import itertools
import sys

import fake_gpu
import jobs
import peft
import pytest
import tiny
import torch
import transformers
from exactness import ARGS, fast, with_prefixes
from family_configs import CONFIGS, build

from packtrain import census, distributed, patches
from packtrain.console import UserError
from packtrain.model import families, lm_head, losses, packed_layers, packing_check, tiny_copy
from packtrain.parallel import parallelize
from packtrain.training import costs, speedups


def assert_as_stock(stock, net, batcher, pairs, tolerance=2e-4, passes=1):
    """The loss and each gradient. Every pass runs forward before any runs backward, as in a pipeline."""
    stock.zero_grad(), net.zero_grad()
    steps = [batcher([tiny.row(pairs[start::passes])]) for start in range(passes)]
    with batcher.world.autocast():
        parts = [
            net.summed_loss(batch) / sum(step.targets for step in steps)
            for step in steps
            for batch in step.batches
        ]
    for part in parts:
        part.backward()
    expected = tiny.stock_loss(stock, pairs)
    expected.backward()
    assert tiny.error(sum(parts), expected) < tolerance / 10
    floor = 1e-3 * tiny.gradient(stock).norm()
    for (name, theirs), ours in zip(stock.named_parameters(), net.model.parameters(), strict=True):
        got, wanted = (torch.zeros_like(p) if p.grad is None else p.grad for p in (ours, theirs))
        assert (got - wanted).norm() < tolerance * (wanted.norm() + floor), name
    return steps[0]


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_the_loss_and_each_gradient_equal_stock(family):
    stock, (net, batcher) = build(family), fast(build(family))
    net.model.train(stock.training)
    assert not net.why_not_packed
    assert len(assert_as_stock(stock, net, batcher, tiny.examples()).batches) == 1
    pairs = with_prefixes()
    pairs[-1][0][4] = 1  # the padding token, which RoBERTa does not count
    assert assert_as_stock(stock, net, batcher, pairs).shared > 60 or family == "deepseek_v32"

    batch = batcher([tiny.row(pairs)]).batches[0]
    by_hand = -lm_head.cross_entropy(
        lm_head.logits(net.bare, net.hidden_states(batch)), batch.targets
    )
    logits = [
        stock(input_ids=torch.tensor(ids)[None], use_cache=False).logits[0, :-1] for ids, _ in pairs
    ]
    each = [
        -torch.nn.functional.cross_entropy(x, torch.tensor(labels[1:]), reduction="sum")
        for x, (_, labels) in zip(logits, pairs, strict=True)
    ]
    for got in (net.log_probs(batch), batch.sum_by_example(by_hand)):
        assert tiny.error(got, torch.stack(each)[batch.example_ids]) < 1e-5

    memory = costs.Memory.of(net, costs.Size.of(net), batcher.world, "adamw", offload=False)
    assert costs.Flops.of(net.model)(batch) > 0 and 0 < memory.layer < 1e5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoehybrid", "gemma4", "llama4", "nemotron"])
def test_a_recomputed_layer_finds_its_own_pass_under_lora(family):
    def adapted():
        names = r"(.*language_model.*|model)\.layers.*(q_proj|v_proj|in_proj)"
        return peft.get_peft_model(
            build(family), peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
        )

    net, batcher = fast(adapted())
    speedups.wrap_layers(
        net, dataclasses.replace(ARGS, gradient_checkpointing=True).execution, batcher.world
    )
    assert assert_as_stock(adapted(), net, batcher, with_prefixes(), passes=2).shared


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "operator", "kinds"),
    [
        ("falcon", "varlen_attn", 1),
        ("gpt_oss", "autograd_function_apply", 2),
        ("granitemoehybrid", "varlen_attn", 1),
    ],
)
def test_compiled_and_checkpointed_attention_is_one_graph_for_each_kind_of_layer(
    family, operator, kinds
):
    stock, model = ((tiny.model if family == "falcon" else build)(family) for _ in range(2))
    if patches.inexact_settings(model.config, 256):
        pytest.skip("this transformers can't pack falcon")
    with fake_gpu.pretending() as gpu:
        world, net = distributed.World(), losses.CausalLoss(model, lm_head.cross_entropy)
        speedups.pack_attention(net, ARGS.execution, world, 256)
        net.compiler.enable()
        speedups.wrap_layers(
            net, dataclasses.replace(ARGS, gradient_checkpointing=True).execution, world
        )
        # As in half precision, where no loop runs over the experts.
        for block in families.expert_blocks(model):
            block.config._experts_implementation = "batched_mm"
        batcher = speedups.causal_batcher(
            net, world, ARGS.execution, block_diag_attn=True, share_prefixes=True
        )
        assert_as_stock(stock, net, batcher, tiny.examples(prefix=11), passes=2)
        count = len(gpu.graphs)
        assert_as_stock(stock, net, batcher, tiny.examples((30, 4, 11, 8, 9), prefix=9, seed=1))
    assert not net.compiler.failed and len(gpu.graphs) == count
    assert sum(operator in graph.code for graph in gpu.graphs) == kinds
    assert bool(gpu.report()["breaks"]) == packed_layers.runs_apart(net)


@pytest.mark.parametrize("family", ["olmo3", "gemma3", "llama4", "nemotron", "roberta", "lfm2"])
def test_a_pass_reads_nothing_back_from_the_device(family, monkeypatch):
    net, batcher = fast(build(family))
    batch = batcher([tiny.row(with_prefixes())]).batches[0]
    for name in ("item", "tolist", "__bool__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, None)
    hidden = net.hidden_states(batch)
    monkeypatch.undo()
    assert len(hidden) == len(batch.targets)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4", "gemma4"])
def test_unequal_head_sizes_chunks_and_shared_keys_reach_the_fused_kernel(family):
    with fake_gpu.pretending():
        net, batcher = fast(build(family))
        assert net.attention.kernel == "torch varlen_attn"
        assert_as_stock(build(family), net, batcher, with_prefixes())


def test_the_sdpa_operator_differentiates_sinks():
    x, sinks, bounds = (
        torch.randn(9, 2, 8),
        torch.randn(2, requires_grad=True),
        torch.tensor([0, 4, 9]).int(),
    )
    call = patches.AttentionCall(bounds, bounds, 5, 5, None, True, 1.0, None, None, 0.0, sinks)
    got, expected = patches._opaque("sdpa", x, x, x, call), patches._sdpa(x, x, x, call)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.sum(), sinks) for output in (got, expected))
    )


@pytest.mark.slow
def test_sinks_fall_back_when_the_fused_kernel_gets_them_wrong(monkeypatch, caplog):
    backward = patches._Sinks.backward
    with fake_gpu.pretending():
        assert fast(build("gpt_oss"))[0].attention == "torch varlen_attn"
    monkeypatch.setattr(
        patches._Sinks, "backward", lambda *args: (torch.ones(4), *backward(*args)[1:])
    )
    with fake_gpu.pretending():
        net, batcher = fast(build("gpt_oss"))
        assert net.attention.kernel.startswith("SDPA") and "differs from SDPA's" in caplog.text
        assert_as_stock(build("gpt_oss"), net, batcher, with_prefixes())


def install_kernels(
    monkeypatch, model, obedient=("causal_conv1d_fn", "torch_chunk_gated_delta_rule")
):
    """Stand-ins for causal-conv1d and flash-linear-attention, which read the boundaries. Returns their calls."""
    home, calls = sys.modules[type(model).__module__], []

    def stand_in(name, stock):
        @functools.wraps(stock)
        def kernel(*args, seq_idx=None, cu_seqlens=None, **options):
            edges, dim = cu_seqlens, 1
            if name == "causal_conv1d_fn":
                assert seq_idx is None or (
                    seq_idx.dtype == torch.int32 and seq_idx.shape == (1, args[0].shape[2])
                )
                edges, dim = seq_idx is None or [0, *seq_idx[0].bincount().cumsum(0)], 2
            calls.append(name)
            if edges is None or edges is True or name not in obedient:
                return stock(*args, **options)

            def part(x, start, stop):
                whole = torch.is_tensor(x) and x.dim() > 2 and x.shape[dim] == edges[-1]
                return x.narrow(dim, start, stop - start) if whole else x

            cuts = [functools.partial(part, start=a, stop=b) for a, b in itertools.pairwise(edges)]
            each = [
                stock(*map(cut, args), **{key: cut(x) for key, x in options.items()})
                for cut in cuts
            ]
            return torch.cat(each, 2) if dim == 2 else (torch.cat([x[0] for x in each], 1), None)

        return kernel

    for name in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"):
        monkeypatch.setattr(home, name, stand_in(name, getattr(home, name)))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    "obedient",
    [
        ("causal_conv1d_fn", "torch_chunk_gated_delta_rule"),
        ("causal_conv1d_fn",),
        ("torch_chunk_gated_delta_rule",),
    ],
    ids=["both", "the state leaks", "the convolution leaks"],
)
def test_a_hybrids_mixers_run_packed_if_their_kernels_obey_the_boundaries(
    obedient, monkeypatch, capsys
):
    stock, packed = build("qwen3_5"), len(obedient) == 2
    calls = install_kernels(monkeypatch, stock, obedient)
    net, batcher = fast(build("qwen3_5"), size=3)
    assert net.attention.kernel.endswith("packed" if packed else "example by example")
    assert ("pip install flash-linear-attention causal-conv1d" in capsys.readouterr().err) != packed
    for pairs in (tiny.examples(), with_prefixes()):
        batch = assert_as_stock(stock, net, batcher, pairs).batches[0]
        calls.clear()
        net(batch)
        mixers = sum(map(families.is_mixer, net.modules()))
        assert len(calls) == 2 * mixers * (1 if packed else len(pairs))


# ---------------------------------------------------------------- the twin


def real_size(family, **changes):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family, **changes)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "owner", "name", "fault"),
    [
        ("phimoe", {"sliding_window": 4096}, patches, "replace", lambda bounds, window: bounds),
        ("llama4_text", {}, packed_layers, "_in_chunks", lambda bounds, size: bounds),
        (
            "llama4_text",
            {},
            packed_layers._Temperature,
            "__call__",
            lambda self, query, positions: query,
        ),
        ("qwen3_moe", {"output_router_logits": True}, families, "router_weight", lambda model: 0.0),
        (
            "lfm2",
            {"layer_types": ["full_attention"] * 31 + ["conv"]},
            families,
            "is_mixer",
            lambda module: False,
        ),
    ],
    ids=["window", "chunks", "temperature", "router loss", "the last layer"],
)
def test_the_twin_sees_what_a_short_probe_would_miss(
    family, changes, owner, name, fault, monkeypatch
):
    model, state = real_size(family, **changes), torch.get_rng_state()
    assert packing_check.how_to_pack(model, 2048) == packed_layers.Packing()
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(owner, name, fault)
    assert packing_check.how_to_pack(model, 2048) != packed_layers.Packing()


@pytest.mark.slow
def test_what_the_twin_cannot_vouch_for_is_not_packed(monkeypatch):
    assert (
        packing_check.how_to_pack(real_size("gpt_oss", initial_context_length=4096), 2048)
        == packed_layers.Packing()
    )  # unread
    assert "rel_extent may be a length" in packing_check.how_to_pack(
        real_size("inkling_text"), 2048
    )
    assert "not exact" in packing_check.how_to_pack(real_size("mbart"), 1024)
    monkeypatch.setattr(tiny_copy, "_MAX_ELEMENTS", 1000)
    assert "too large" in packing_check.how_to_pack(real_size("olmo2"), 2048)


@pytest.mark.parametrize("size", [5, 12, 47])
def test_a_vocabulary_of_a_few_letters_is_packed(size):
    assert (
        packing_check.how_to_pack(real_size("olmo2", vocab_size=size, eos_token_id=2), 2048)
        == packed_layers.Packing()
    )


def test_a_head_that_is_followed_by_something_else_is_not_packed():
    model = real_size("olmo2")

    class Shifted(type(model)):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits.abs()
            return output

    model.__class__ = Shifted
    with pytest.raises(ValueError, match="scale or a softcap"):
        lm_head.after_head(model)


def test_on_stock_code_the_router_loss_has_the_familys_own_coefficient():
    world, net = distributed.World(), losses.CausalLoss(build("jetmoe"), lm_head.cross_entropy)
    speedups.pack_attention(net, dataclasses.replace(ARGS, attention="stock").execution, world, 256)
    assert_as_stock(
        build("jetmoe"),
        net,
        speedups.causal_batcher(net, world, ARGS.execution, True, True),
        tiny.examples(),
    )


@pytest.mark.slow
def test_a_layout_that_a_family_cannot_take_is_refused_by_name(chats, tmp_path):
    net = fast(build("gemma4"))[0]
    for flag, world in [
        ("tensor", distributed.World(tensor=2, mesh=object())),
        ("pipeline", distributed.World(pipeline=2)),
    ]:
        with pytest.raises(UserError, match=f"--{flag}_parallel .* gemma4 is not"):
            parallelize.split(net, world)
    build("lfm2").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"Diffusion .* lfm2 is not"):
        jobs.run("--model", tmp_path, *chats, "--dry_run", script="train_diffusion")


@pytest.mark.slow
def test_the_census_writes_its_list_and_replaces_nothing_else(tmp_path):
    jobs.run(
        "--model_types",
        "olmo2",
        "deepseek_v32",
        "bloom",
        "--output_file",
        tmp_path / "census.md",
        script="census",
    )
    text = (tmp_path / "census.md").read_text()
    assert "2 of 3 model types" in text and "## Packed: 1\n\nolmo2" in text and "| bloom | " in text
    (tmp_path / "notes.md").write_text("mine")
    with pytest.raises(UserError, match="is not a census"):
        census.main(census.Args(model_types=["olmo2"], output_file=str(tmp_path / "notes.md")))
    with pytest.raises(UserError, match="Did you mean olmo2"):
        census.main(census.Args(model_types=["olmo22"]))
