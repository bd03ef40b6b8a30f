"""4-bit weights and 8-bit moments, against stock transformers, peft and bitsandbytes."""

import json
import re
import shutil
import sys
from unittest import mock

import fake_gpu
import jobs
import model_types
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from exactness import check, fast, with_prefixes

from packtrain import distributed, train
from packtrain.console import UserError
from packtrain.flags.run import ModelArguments
from packtrain.model import configs, families, loading, losses, quantization
from packtrain.model.nets import Net
from packtrain.parallel import fsdp
from packtrain.training import costs, optimization, speedups

bnb = quantization.bitsandbytes()
IDS = model_types.IDS
QLORA = ["--use_lora", "--load_in_4bit", "--lora_rank", 4]
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def stock_4bit(folder, auto_class=transformers.AutoModelForCausalLM, **settings):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **(settings or NF4))
    model = auto_class.from_pretrained(
        folder, quantization_config=config, attn_implementation="eager"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or in evaluation mode it would compute in bf16
    return model


def placed(folder, dtype=torch.float32, **flags):
    """The model as train.py holds it, with an adapter that is not zero."""
    args = train.Args(model=str(folder), output_dir="-", use_lora=True, **flags)
    config = configs.load_config(args.source)
    model = loading.load_model(
        args.source, args.tuning, config, tiny.tokenizer(), with_weights=True
    )
    net = Net(model)
    size = costs.Size.of(net)
    fsdp.shard(net, distributed.World(dtype=dtype), initial=None)
    for parameter in net.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return net.model, size


def with_adapter_of(ours, base):
    stock = peft.get_peft_model(base, ours.peft_config["default"])
    peft.set_peft_model_state_dict(
        stock, peft.get_peft_model_state_dict(ours, save_embedding_layers=False)
    )
    assert any(isinstance(module, bnb.nn.Linear4bit) for module in stock.modules())
    return stock.train()


def opened(folder, **flags):
    source = ModelArguments(model=str(folder), **flags).source
    return loading.load_for_inference(source, "cpu", torch.float32)


# Plain; with transposed weights; with biases.
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi"])
def test_loss_and_gradients_equal_stock_pefts(family, tmp_path):
    ours, _ = placed(tiny.save(tmp_path, family), load_in_4bit=True)
    step = check(with_adapter_of(ours, stock_4bit(tmp_path)), *fast(ours), with_prefixes())
    assert step.shared


def test_a_model_that_reads_its_weights_without_calling_them_runs_in_4_bits(tmp_path):
    """Jamba's Mamba layers multiply by dt_proj.weight."""
    sizes = {
        "intermediate_size": 48,
        "num_key_value_heads": 2,
        "num_experts": 1,
        "num_experts_per_tok": 1,
    }
    args = ModelArguments(
        model=tiny.save(tmp_path, "jamba", **sizes, mamba_dt_rank=4), load_in_4bit=True
    )
    dequantized, _ = loading.open_as_stored(args.source)
    quantization.dequantize(dequantized, torch.float32)
    expected = dequantized(IDS, use_cache=False).logits
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 5e-2)):
        logits = loading.load_for_inference(args.source, "cpu", dtype)(IDS, use_cache=False).logits
        assert tiny.error(logits.float(), expected) < tolerance


def with_4_bit_values(folder, auto_class):
    """A plain model whose linear layers and experts have been through bitsandbytes and back."""
    model = auto_class.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    for name, module in stock_4bit(folder, auto_class).named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            model.get_submodule(name).weight.data = bnb.functional.dequantize_4bit(
                module.weight, module.quant_state
            )
    for name, weight in model.named_parameters():
        if weight.dim() != 3 or ".experts." not in name:
            continue
        codes = bnb.functional.quantize_4bit(
            weight.flatten(0, 1), blocksize=64, compress_statistics=True, quant_type="nf4"
        )
        weight.data = bnb.functional.dequantize_4bit(*codes).view_as(weight)
    return model


@pytest.mark.parametrize(
    ("family", "adapted"),
    [
        ("qwen3_moe", []),
        ("gpt_oss", []),
        ("llama4", []),
        ("qwen3_moe", ["experts.gate_up_proj", "experts.down_proj"]),
    ],
    ids=str,
)
def test_experts_in_4_bits_train_and_merge_as_their_dequantized_values(family, adapted, tmp_path):
    folder = model_types.save(tmp_path, family)
    auto_class = model_types.auto_class(family)
    ours, size = placed(folder, load_in_4bit=True, lora_target_parameters=adapted)
    stock = peft.get_peft_model(with_4_bit_values(folder, auto_class), ours.peft_config["default"])
    peft.set_peft_model_state_dict(
        stock, peft.get_peft_model_state_dict(ours, save_embedding_layers=False)
    )
    assert size.experts_in_4_bits == sum(
        p.numel() for n, p in stock.named_parameters() if p.dim() == 3 and "experts" in n
    )
    net, batcher = fast(ours)
    for checkpointing in (False, True):
        net.layer_options.checkpointing = checkpointing
        check(stock.train(), net, batcher, with_prefixes(), 1e-4)
    assert not any(
        x.dim() == 3
        for x in [*families.layers(ours).parameters(), *families.layers(ours).buffers()]
    )

    marked, _ = loading.open_as_stored(ModelArguments(model=str(folder), load_in_4bit=True).source)
    quantization.dequantize(marked, torch.float32)
    expected = families.layers(with_4_bit_values(folder, auto_class))
    torch.testing.assert_close(families.layers(marked).state_dict(), expected.state_dict())


@pytest.mark.compile
def test_layers_with_4_bit_experts_share_one_compiled_graph(tmp_path):
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        ours, _ = placed(
            tiny.save(tmp_path, "mixtral", num_hidden_layers=3), torch.bfloat16, load_in_4bit=True
        )
        with fake_gpu.pretending(backend=lambda graph, inputs: graph) as gpu:
            args = train.Args(model="-", dry_run=True, gradient_checkpointing=True)
            net, batcher = fast(ours, distributed.World(dtype=torch.bfloat16), args=args)
            if compiled:
                net.compiler.enable()
            with batcher.world.autocast():
                net(batcher([tiny.row(tiny.examples())]).batches[0]).backward()
        assert not any(x.dim() == 3 for x in families.layers(ours).buffers())
        results.append(tiny.gradient(net))
    assert tiny.error(*results) < 1e-2 and not net.compiler.failed and not gpu.report()["breaks"]
    assert len(gpu.layers) == 2  # the first has no input gradient
    assert all("decode_4bit" in graph.code for graph in gpu.layers)


def test_qwen3_30b_a3b_is_planned_to_fit_24_gb(tmp_path, chats, capsys):
    sizes = {
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    }
    sizes |= {
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    transformers.Qwen3MoeConfig(vocab_size=151936, **sizes).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    flags = ["--model", tmp_path, *chats, "--max_seq_length", 2048, "--use_lora", "--load_in_4bit"]
    flags += ["--dry_run"]
    with fake_gpu.pretending(free=[23.5e9]):
        jobs.run(*flags, "--precision", "bf16", "--compile", "--global_batch_size", 1)
    out, err = capsys.readouterr()
    assert "29,897.0M in 4 bits" in out and "checkpointed to fit" in out and "can't fit" not in err
    assert 17 < float(re.search(r"about ([\d.]+) GB a process", out)[1]) < 23


def saved_shapes(node):
    """Of what the compiled graphs behind an autograd node keep for the backward pass."""
    earlier = [saved_shapes(parent) for parent, _ in node.next_functions if parent]
    return {tuple(x.shape) for x in getattr(node, "saved_tensors", ())}.union(*earlier)


@pytest.mark.compile
def test_compiled_and_checkpointed_layers_are_exact_and_keep_no_dequantized_weight(tmp_path):
    folder = tiny.save(tmp_path, num_hidden_layers=1)
    ours, _ = placed(
        folder, load_in_4bit=True, lora_rank=4, lora_target_modules=["v_proj", "down_proj"]
    )
    stock = with_adapter_of(ours, stock_4bit(folder))
    args = train.Args(model="-", dry_run=True, compile=True)
    with fake_gpu.pretending() as pretended:
        net = losses.CausalLoss(ours, train.token_loss)
        world = distributed.World()
        speedups.pack_attention(net, args.execution, world, 256)
        net.compiler.enable()
        speedups.wrap_layers(net, args.execution, world)
        batcher = speedups.causal_batcher(net, world, args.execution, True, True)
        batcher.size = 3
        for checkpointing in (False, True):
            net.layer_options.checkpointing = checkpointing
            step = check(stock, net, batcher, with_prefixes())
        net.layer_options.checkpointing = False
        kept = saved_shapes(net.hidden_states(step.batches[0]).grad_fn)
        assert step.shared and not net.compiler.failed and not pretended.report()["breaks"]
    assert pretended.layers and all("product_4bit" in graph.code for graph in pretended.layers)
    assert (48 * 32 // 2,) in kept and not kept & {(48, 32), (32, 48), (32, 32)}


def test_the_layers_take_under_three_tenths_of_bf16_as_estimated(tmp_path):
    tiny.save(tmp_path, hidden_size=256, intermediate_size=512)
    model, size = placed(tmp_path, torch.bfloat16, load_in_4bit=True)
    stack = families.layers(model)
    held = sum(x.nbytes for x in [*stack.parameters(), *stack.buffers()] if not x.requires_grad)
    assert size.in_4_bits / 2 < held < 0.3 * 2 * size.in_4_bits
    whole = sum(x.nbytes * (1 + x.requires_grad) for x in [*model.parameters(), *model.buffers()])
    memory = costs.Memory.of(
        Net(model), size, distributed.World(dtype=torch.bfloat16), "adamw", False
    )
    assert memory.weights == pytest.approx(whole, rel=0.02)


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["qwen3_5", "gpt2"])
def test_an_adapter_remembers_opens_in_peft_and_merges_into_the_dequantized_weights(
    family, chats, tmp_path
):
    base = tmp_path / "base"
    auto_class = transformers.AutoModelForCausalLM
    if family == "gpt2":
        tiny.save(base, family)
    else:
        auto_class = model_types.auto_class(family)
        model_types.save(base, family)
    run, trained = model_types.stopped_and_resumed(tmp_path, "--model", base, *chats, *QLORA)
    stock = peft.PeftModel.from_pretrained(stock_4bit(base, auto_class), run)
    expected = stock(input_ids=IDS).logits
    jobs.run("--model", run, "--merge_lora", "--output_dir", tmp_path / "merged", script="export")
    merged = auto_class.from_pretrained(tmp_path / "merged")
    assert not hasattr(merged.config, "quantization_config")
    for logits in (trained, opened(run)(IDS).logits, merged(IDS).logits):
        assert (logits - expected).abs().max() < 1e-4
    assert tiny.error(opened(run, load_in_4bit=False)(IDS).logits, expected) > 1e-2
    assert model_types.generated(run) == model_types.generated_by_stock(merged)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", NF4),
        ("gpt2", {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["c_fc", "lm_head"]}),
    ],
)
def test_a_checkpoint_in_4_bits_opens_as_it_is(family, settings, chats, tmp_path):
    stored = tmp_path / "stored"
    stock = stock_4bit(tiny.save(tmp_path / "plain", family), **settings)
    stock.save_pretrained(stored)
    tiny.tokenizer().save_pretrained(stored)
    expected = stock(IDS).logits
    for model in (opened(stored), opened(stored, load_in_4bit=False)):
        assert tiny.error(model(IDS).logits, expected) < 1e-5
    ours, size = placed(stored)
    assert size.in_4_bits == sum(
        2 * p.numel() for p in stock.parameters() if p.dtype == torch.uint8
    )
    check(with_adapter_of(ours, stock), *fast(ours), with_prefixes())

    flags = ["--model", stored, *chats, "--max_steps", 1, "--learning_rate", 0]
    with pytest.raises(
        UserError, match="Add --use_lora, or dequantize them with --load_in_4bit false"
    ):
        jobs.run(*flags, "--output_dir", tmp_path / "refused")
    for name, more in {
        "merged": ["--use_lora", "--merge_lora"],
        "full": ["--load_in_4bit", "false"],
    }.items():
        jobs.run(*flags, *more, "--output_dir", tmp_path / name)
        result = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert tiny.error(result(IDS).logits, expected) < 1e-5


def in_fp8(weights):
    """The file's tensors, and the values that they stand for."""
    stored = dict(weights)
    values = dict(weights)
    for name, weight in weights.items():
        if name.endswith("_proj.weight"):
            scale = torch.full([size // 16 for size in weight.shape], 2.0**-6)
            stored[name] = (weight * 64).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scale
            values[name] = stored[name].float() / 64
    return stored, values


def in_mxfp4(weights):
    """Random codes: two to a byte, in blocks of 32 along the inputs that share an exponent."""
    stored = dict(weights)
    values = dict(weights)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in weights:
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            continue
        experts, inputs, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
        values[name] = (torch.cat([levels, -levels])[codes] / 32).flatten(2).mT.contiguous()
    return stored, values


def store_as(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("family", "encode", "settings"),
    [
        ("qwen3", in_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_format_that_cannot_be_trained_is_dequantized(
    family, encode, settings, chats, tmp_path, capsys
):
    base = model_types.save(tmp_path / "base", family)
    stored, values = encode(jobs.weights(base))
    safetensors.torch.save_file(stored, base / "model.safetensors", {"format": "pt"})
    store_as(base, settings)
    for name, more in {"full": [], "merged": ["--use_lora", "--merge_lora"]}.items():
        flags = ["--max_steps", 1, "--global_batch_size", 1, "--learning_rate", 0]
        flags += ["--output_dir", tmp_path / name]
        jobs.run("--model", base, *chats, *flags, *more)
        assert f"stored as {settings['quant_method']}" in capsys.readouterr().err
        torch.testing.assert_close(jobs.weights(tmp_path / name), values)
        assert "quantization_config" not in (tmp_path / name / "config.json").read_text()


@pytest.mark.parametrize("method", ["gptq", "awq", "gguf"])
def test_other_formats_are_refused_with_what_to_use(method, model_dir, chats, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    store_as(folder, {"quant_method": method, "bits": 4})
    if method == "gguf":
        (folder / "config.json").rename(folder / "model-Q4_K_M.gguf")
    with pytest.raises(UserError, match=f"{method.upper()}.*made from; --use_lora --load_in_4bit"):
        jobs.run("--model", folder, *chats, "--use_lora", "--dry_run")


def test_the_flag_is_refused_where_it_would_do_nothing_or_change_a_run(
    model_dir, chats, tmp_path, monkeypatch
):
    flags = ["--model", model_dir, "--load_in_4bit", "--output_dir", tmp_path / "new"]
    for script, more, message in [
        ("train", chats, "Add --use_lora"),
        ("train", [*chats, "--from_scratch"], "pretrained weights"),
        ("pack_data", chats, "reads no weights"),
        ("export", ["--output_dir", tmp_path / "other"], "writes no 4-bit weights"),
    ]:
        with pytest.raises(UserError, match=message):
            jobs.run(*flags, *more, script=script)
    monkeypatch.setattr(
        bnb.functional, "quantize_4bit", mock.Mock(side_effect=RuntimeError("no kernel image"))
    )
    with pytest.raises(UserError, match="can't quantize on cpu: no kernel image"):
        jobs.run(*flags, *chats, "--use_lora")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UserError, match=r'pip install -e "\.\[bnb\]"'):
        jobs.run(*flags, *chats, "--use_lora")


def test_importing_bitsandbytes_fetches_no_kernel(tmp_path):
    """A stand-in for it asks for `kernels`, as the real one does on a CPU with AVX512-bf16."""
    (tmp_path / "kernels.py").write_text("")
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.delitem(sys.modules, "bitsandbytes")
        before = sys.modules.get("kernels")
        assert quantization.bitsandbytes().kernels is None and sys.modules.get("kernels") is before


def test_a_diffusion_adapter_trains_and_samples_as_on_the_dequantized_model(chats, tmp_path):
    base = tiny.save(tmp_path / "base")
    dequantized = tmp_path / "dequantized"
    model = tiny.model()
    for name, module in stock_4bit(base).named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            model.get_submodule(name).weight.data = bnb.functional.dequantize_4bit(
                module.weight, module.quant_state
            )
    model.save_pretrained(tiny.save(dequantized))
    texts = []
    for name, more in {"4 bits": [base, "--load_in_4bit"], "plain": [dequantized]}.items():
        flags = ["--model", *more, *chats, "--use_lora", "--max_target_length", 8, "--max_steps", 2]
        jobs.run(
            *flags, "--optim", "adamw_8bit", "--output_dir", tmp_path / name,
            script="train_diffusion",
        )  # fmt: skip
        texts.append(model_types.generated(tmp_path / name))
    jobs.assert_same_run(tmp_path / "4 bits", tmp_path / "plain")
    assert texts[0] == texts[1]


def test_adamw_8bit_is_bitsandbytes_own_with_exact_embeddings():
    args = train.Args(
        model="-",
        dry_run=True,
        optim="adamw_8bit",
        adam_beta2=0.9,
        learning_rate=1e-2,
        weight_decay=0.1,
    )
    nets = [Net(tiny.model(hidden_size=64, intermediate_size=96)) for _ in range(2)]
    for net in nets:
        net.weights = net.named_weights()
    ours = optimization.build_optimizer(nets[0], args)
    stock = bnb.optim.AdamW8bit(optimization.parameter_groups(nets[1], 1e-2, 0.1), betas=(0.9, 0.9))
    table = nets[1].model.get_input_embeddings().weight
    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.override_config(table, "optim_bits", 32)
    for net, optimizer in zip(nets, (ours, stock), strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            net.model(IDS, labels=IDS).loss.backward()
            optimizer.step()
    manager.initialize()
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict(), rtol=0, atol=0)
    kinds = {name: ours.state[weight]["state1"].dtype for name, weight in nets[0].weights.items()}
    assert kinds["model.layers.0.mlp.up_proj.weight"] == torch.uint8
    assert kinds["model.embed_tokens.weight"] == torch.float32


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(
    model_dir, chats, tmp_path, capsys
):
    """Its folder has no weights at all, so reading them would be another error."""
    folder = shutil.copytree(
        model_dir, tmp_path / "large", ignore=shutil.ignore_patterns("*.safetensors")
    )
    sizes = "hidden_size=1024,intermediate_size=4096,num_hidden_layers=8"  # 126M weights
    flags = ["--model", folder, *chats, "--config_overrides", sizes, "--precision", "bf16"]
    flags += ["--compile", "false"]
    flags += ["--output_dir", tmp_path / "run"]

    def advice(free):
        with (
            fake_gpu.pretending(free=[free]),
            pytest.raises(UserError, match=r"take 2\.02 GB on each device") as refusal,
        ):
            jobs.run(*flags)
        return re.findall(r"with (--.*?) \(", str(refusal.value))

    assert advice(2e9)[:3] == ["--optim adamw_8bit", "--use_lora", "--use_lora --load_in_4bit"]
    assert advice(0.4e9)[0] == "--use_lora --load_in_4bit"
    with fake_gpu.pretending(free=[0.4e9]):
        jobs.run(*flags, "--dry_run")
        assert "can't fit" in capsys.readouterr().err
        jobs.run(*flags, "--dry_run", "--use_lora", "--load_in_4bit")
    plan = capsys.readouterr()
    assert "125.8M in 4 bits" in plan.out
    assert "0.1 for weights" in plan.out
    assert "can't fit" not in plan.err

    # The weights and a row fit here. The rest of the estimate does not, and refuses nothing.
    with fake_gpu.pretending(free=[2.1e9]), pytest.raises(UserError, match="no safetensors"):
        jobs.run(*flags)
