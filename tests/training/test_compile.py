"""The compiled path, on a CPU that passes for a GPU. The graphs are those that a GPU would get."""

import importlib
import pkgutil
import re
import sys

import fake_gpu
import jobs
import pytest
import tiny
import torch
import torch.nn.functional as F
from compiled_nets import compiled_net
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._inductor.compile_fx import compile_fx

from packtrain import patches
from packtrain.training import compile_choice

pytestmark = pytest.mark.compile


@pytest.fixture
def flags(model_dir, chats):
    """Steps of three rows in micro-batches of two: lengths change, and some share no prefix."""
    steps = ["--max_steps", 4, "--eval_steps", 2, "--global_batch_size", 3, "--micro_batch_size", 2]
    optimizer = ["--learning_rate", 1e-3, "--adam_epsilon", 1e-5]
    return ["--model", model_dir, *chats, "--split", "8,2", *steps, *optimizer]


def same_weights(got, expected):
    torch.testing.assert_close(jobs.weights(got), jobs.weights(expected), rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("more", "kernels", "max_graphs"),
    [
        ([], True, 4),
        (["--use_lora", "--freeze_embedding", "--gradient_checkpointing"], True, 6),
        (["--compile"], False, 4),
    ],
    ids=["full", "lora checkpointed", "sdpa"],
)
def test_a_whole_run_compiles_a_few_whole_layers(
    flags, tmp_path, monkeypatch, capsys, more, kernels, max_graphs
):
    jobs.run(*flags, *more, "--compile", "false", "--output_dir", tmp_path / "eager")
    monkeypatch.setattr(compile_choice, "_SECONDS_TO_REPAY", 0)
    with fake_gpu.pretending(kernels=kernels) as gpu:
        jobs.run(*flags, *more, "--output_dir", tmp_path / "compiled")
    out, err = capsys.readouterr()
    assert "layers     compiled" in out and "failed" not in err and "wrong result" not in err
    jobs.assert_same_run(tmp_path / "compiled", tmp_path / "eager")
    same_weights(tmp_path / "compiled", tmp_path / "eager")
    assert not gpu.report()["breaks"]
    # A layer, shared and not, in training and in evaluation. LoRA's first has no input gradient.
    assert 3 <= len(gpu.layers) <= max_graphs
    assert len(gpu.graphs) == len(gpu.layers) + 2  # the loss, twice
    assert {"index_select" in graph.code for graph in gpu.layers} == {True, False}
    assert all(("varlen_attn" in graph.code) == kernels for graph in gpu.layers)


def loss_of(net, batcher, pairs):
    step = batcher([tiny.row(pairs)])
    net.step_weights.begin_step()
    with batcher.world.autocast():
        loss = sum(net(batch) for batch in step.batches) / step.targets
    loss.backward()
    assert not net.compiler.failed
    return loss


def test_inductor_gives_stock_loss_and_gradients_with_a_forks_token_loss():
    def z_loss(logits, targets):
        return F.cross_entropy(logits, targets, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2

    with fake_gpu.pretending(backend=compile_fx) as gpu:
        net, batcher = compiled_net(tiny.model("mistral"), token_loss=z_loss)
        for pairs in (tiny.examples(prefix=7), tiny.examples((30, 4, 11), prefix=9, seed=1)):
            net.zero_grad()
            stock = tiny.model("mistral")
            logits = [
                stock(torch.tensor(ids)[None]).logits[0, :-1][labels[1:] != -100]
                for ids, labels in pairs
            ]
            targets = [torch.tensor(labels[1:][labels[1:] != -100]) for _, labels in pairs]
            expected = z_loss(torch.cat(logits), torch.cat(targets)).mean()
            expected.backward()
            assert tiny.error(loss_of(net, batcher, pairs), expected) < 1e-5
            assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 1e-5
    assert len(gpu.graphs) == 2 and not gpu.report()["breaks"]


@pytest.mark.parametrize(
    ("family", "changes", "dtype", "attention", "operator", "tolerance"),
    [
        (
            "gemma2",
            {"layer_types": ["sliding_attention"] * 2},
            torch.float32,
            "auto",
            "flex_attention",
            1e-5,
        ),
        # Its router's logits must still come out.
        ("mixtral", {}, torch.float32, "flex", "flex_attention", 1e-5),
        # Near ties flip experts.
        ("mixtral", {}, torch.bfloat16, "auto", "torch._grouped_mm", 0.15),
    ],
)
def test_softcaps_and_experts_are_inside_the_layers_graph(
    family, changes, dtype, attention, operator, tolerance
):
    stock, pairs = tiny.model(family, **changes), tiny.examples(prefix=7)
    expected = tiny.stock_loss(stock, pairs)
    expected.backward()
    with fake_gpu.pretending() as gpu:
        net, batcher = compiled_net(tiny.model(family, **changes), dtype, attention=attention)
        gpu.graphs.clear()  # flex's trial
        assert tiny.error(loss_of(net, batcher, pairs), expected) < tolerance
    assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < tolerance
    # It ends the graph at a router that follows flex.
    if attention == "flex" and torch.__version__ < "2.13":
        assert operator in gpu.layers[0].code and gpu.report()["breaks"] == [
            "Unsupported method call"
        ]
        return
    assert not gpu.report()["breaks"] and len(gpu.graphs) == len(gpu.layers) + 1
    assert operator in gpu.layers[0].code
    # With flex, the first graph changes a global of the `kernels` package, and so is made twice.
    assert len(gpu.layers) <= (2 if operator == "flex_attention" else 1)


def test_on_an_old_gpu_the_memory_efficient_kernel_is_inside_the_graph():
    """The window is longer than the examples at first, and then cuts some."""
    with fake_gpu.pretending(old=True) as gpu:
        net, batcher = compiled_net(tiny.model("mistral", sliding_window=40, num_hidden_layers=1))
        for lengths, graphs in [((17, 3, 26), 1), ((9, 20, 4, 4), 1), ((50, 6, 7), 1)]:
            stock = tiny.model("mistral", sliding_window=40, num_hidden_layers=1)
            pairs = tiny.examples(lengths, 7)
            net.zero_grad()
            tiny.stock_loss(stock, pairs).backward()
            loss_of(net, batcher, pairs)
            assert tiny.error(tiny.gradient(net), tiny.gradient(stock)) < 1e-5
            assert len(gpu.layers) == graphs
    assert "'efficient'" in gpu.layers[0].code and not gpu.report()["breaks"]


def test_attention_dropout_is_inside_the_graph_and_checkpointing_draws_it_again():
    gradients = []
    with fake_gpu.pretending() as gpu:
        net, batcher = compiled_net(
            tiny.model("gpt2", attn_pdrop=0.5, scale_attn_by_inverse_layer_idx=False)
        )
        for seed, net.layer_options.checkpointing in [(0, False), (0, True), (1, False)]:
            torch.manual_seed(seed)
            net.zero_grad()
            loss_of(net, batcher, tiny.examples())
            gradients.append(tiny.gradient(net))
    assert tiny.error(gradients[1], gradients[0]) < 1e-6
    assert tiny.error(gradients[2], gradients[0]) > 0.1
    assert not gpu.report()["breaks"] and len(gpu.graphs) == 2
    assert "_flash_attention_forward" in gpu.layers[0].code


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2e-2)])
def test_diffusion_compiles_its_layers_loss_and_noise(chats, tmp_path, precision, tolerance):
    flags = ["--model", tiny.save(tmp_path / "model", "roberta"), *chats, "--max_steps", 4]
    flags += ["--max_target_length", 16, "--global_batch_size", 3, "--learning_rate", 1e-3]
    flags += ["--self_condition", "logits_mean", "--log_generated_texts", "false"]
    jobs.run(*flags, "--output_dir", tmp_path / "eager", script="train_diffusion")
    flags += ["--compile", "--precision", precision]
    with fake_gpu.pretending() as gpu:
        jobs.run(*flags, "--output_dir", tmp_path / "fast", script="train_diffusion")
    jobs.assert_same_run(tmp_path / "fast", tmp_path / "eager", tolerance)
    noising = [graph for graph in gpu.graphs if "l_noise_" in graph.code]
    # With a prediction, and without.
    assert len(noising) == 2 and all("softmax" in graph.code for graph in noising)
    assert not gpu.report()["breaks"]
    assert len(gpu.layers) <= 3 and len(gpu.graphs) == len(gpu.layers) + 3


def failing_from(number):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        if len(graphs) >= number:
            raise RuntimeError("no compiler\nhere")
        return graph

    return backend


@pytest.mark.parametrize(
    "backend",
    [
        failing_from(1),
        failing_from(3),
        aot_autograd(fw_compiler=boxed_nop, bw_compiler=failing_from(1)),
    ],
    ids=["at once", "later", "in the backward graph"],
)
def test_a_compiler_failure_is_reported_and_leaves_the_same_weights(
    flags, tmp_path, capsys, backend
):
    flags += ["--gradient_checkpointing"]
    jobs.run(*flags, "--output_dir", tmp_path / "eager")
    with fake_gpu.pretending(backend=backend):
        jobs.run(*flags, "--compile", "--output_dir", tmp_path / "failed")
    (note,) = (
        line
        for line in capsys.readouterr().err.splitlines()
        if "compiling the layers failed" in line
    )
    assert "no compiler here" in note
    same_weights(tmp_path / "failed", tmp_path / "eager")


@pytest.mark.parametrize(
    ("fault", "more"),
    [
        ("gradient", []),
        ("gradient", ["--precision", "bf16", "--use_lora", "--lora_dropout", 0.1]),
        ("loss", []),
    ],
    ids=["gradient", "gradient in bf16 with dropout", "loss"],
)
def test_compiled_code_that_is_silently_wrong_is_caught_before_the_first_step(
    flags, tmp_path, monkeypatch, capsys, fault, more
):
    """The compiler loses attention's gradient, as torch 2.11 could, or adds a tenth to values."""
    run_kernel = patches.run_kernel

    def faulty(*args):
        output = run_kernel(*args)
        if not torch.compiler.is_compiling():
            return output
        return output.detach() + 0 * output if fault == "gradient" else 1.1 * output

    flags += [*more, "--max_steps", 2]
    monkeypatch.setattr(patches, "run_kernel", faulty)
    with fake_gpu.pretending(backend=lambda graph, inputs: graph):
        jobs.run(*flags, "--compile", "false", "--output_dir", tmp_path / "eager")
        jobs.run(*flags, "--compile", "--output_dir", tmp_path / "caught")
    out, err = capsys.readouterr()
    assert re.search(r"compiled code gave a wrong result here \(.* is off by", err)
    assert "eager (compiled code" in out
    same_weights(tmp_path / "caught", tmp_path / "eager")


def run_without_private_names(*flags):
    """Import the project anew, as if each private name that it looks up had been renamed."""
    jobs.forget_the_project()
    find = pkgutil.resolve_name
    pkgutil.resolve_name = lambda path: find(
        path + "_gone" * ("compiling" in sys._getframe(1).f_code.co_filename)
    )
    importlib.import_module("packtrain.model.compiling").Compiler().enable()
    importlib.import_module("packtrain.training.reporting")._plot = lambda records, path: None
    jobs.run(*flags)


def test_no_private_name_of_torch_or_transformers_can_stop_a_run(flags, tmp_path):
    flags += ["--model", tiny.save(tmp_path / "mixtral", "mixtral"), "--max_steps", 2]
    flags += ["--gradient_checkpointing", "--precision", "bf16", "--max_grad_norm", 0.01]
    jobs.run(*flags, "--output_dir", tmp_path / "known")
    process = jobs.start(
        tmp_path / "log", run_without_private_names, *flags, "--output_dir", tmp_path / "renamed"
    )
    process.join(300)
    said = (tmp_path / "log").read_text()
    assert process.exitcode == 0 and said.count("this version lacks") == 12, said
    jobs.assert_same_run(tmp_path / "renamed", tmp_path / "known", 2e-2)


def test_an_error_that_is_not_the_compilers_is_raised(capsys):
    with fake_gpu.pretending():
        net, _ = compiled_net(tiny.model())
        with pytest.raises(RuntimeError, match="size"):
            net.compiler.run("a sum", lambda a, b: a + b, torch.ones(2), torch.ones(3))
    assert not net.compiler.failed and "compiling" not in capsys.readouterr().err
