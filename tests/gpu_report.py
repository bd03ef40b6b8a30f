"""`make gpu`: run every GPU path, and print one table. It needs no network, and survives failures.

    python tests/gpu_report.py              # on one GPU with 16 cores, within nine minutes
    python tests/gpu_report.py --only 8B    # the rows whose names have these words
    python tests/gpu_report.py --rehearse   # the same rows on the CPU, with tiny shapes

First, all that is not timed runs at once. That includes two-layer copies of the timed models, which
fill the compiler's cache, since layers share their graphs. Then each timed run has the GPU alone.
"""

import argparse
import contextlib
import dataclasses
import io
import json
import multiprocessing.connection
import os
import re
import shutil
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).resolve().parent
sys.path[1:1] = [str(TESTS.parent), str(TESTS / "support")]

import filelock
import gpu_inference
import jobs
import pytest
import shortcuts
import torch
import vision_models

from packtrain.bench import bench_dpo, bench_grpo, bench_train, harness
from packtrain.model import tokenization
from packtrain.training import costs

GOALS = {
    "llama-1b": 1.25,
    "llama-1b-text": 1.25,
    "qwen3-0.6b": 1.6,
    "llama-8b-lora": 1.4,
    "llama-1b-tools": 4,
    "DPO": 2,
}
SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "vocab_size": 32000}
SMALL |= {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 99}
TINY |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
}
MODELS = {
    "llama": {},
    "roberta": {"is_decoder": False, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gemma2": {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 5.0, "sliding_window": 64},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default"},
    },
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]}
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}
QLORA, REPLY = ["--use_lora", "--load_in_4bit"], ["--max_target_length", 16]
SAMPLES = ["--max_completion_length", 24]  # the sampler replays a graph only after 16 tokens
DIFFUSION = [*REPLY, "--self_condition", "logits_mean", "--log_generated_texts", "false"]

# name -> (the script, the model, the data, flags).
# Each runs compiled and fused, beside the eager loop over examples.
PATHS = {
    "a mixture": ("train", "qwen3_moe", "chats", []),
    "a mixture in 4 bits": ("train", "qwen3_moe", "chats", QLORA),
    "a softcap and a window": ("train", "gemma2", "chats", []),
    "sinks": ("train", "gpt_oss", "chats", []),
    "a hybrid": ("train", "qwen3_5_text", "chats", []),
    "token rows": ("train", "llama", "chats", ["--use_lora", "--added_tokens", "<extra>"]),
    "float32": ("train", "llama", "chats", ["--precision", "fp32"]),
    "fp16 on the kernel of a T4": (
        "train",
        "llama",
        "chats",
        ["--precision", "fp16", "--attention", "efficient"],
    ),
    "8-bit moments": ("train", "llama", "chats", ["--optim", "adamw_8bit"]),
    "distillation": ("train_distill", "gemma2", "chats", ["--beta", 0.5, "--sft_weight", 0.1]),
    "distillation on its own samples": (
        "train_distill",
        "llama",
        "prompts",
        ["--on_policy", *SAMPLES],
    ),
    "GRPO": ("train_grpo", "llama", "prompts", [*SAMPLES, "--beta", 0.1, "--num_iterations", 2]),
    "GRPO in 4 bits": ("train_grpo", "llama", "prompts", [*SAMPLES, *QLORA]),
    "GRPO on a hybrid, with a merged adapter": (
        "train_grpo",
        "qwen3_5_text",
        "prompts",
        [*SAMPLES, "--use_lora"],
    ),
    "a teacher in 4 bits": ("train_distill", "llama", "chats", ["--teacher_in_4bit"]),
    "tiled and offloaded": ("train", "llama", "chats", ["--tiled_mlp", "--activation_offloading"]),
    "DPO": ("train_dpo", "llama", "pairs", []),
    "a reward model": ("train_classifier", "llama", "pairs", []),
    "an encoder's classes": ("train_classifier", "roberta", "labels", []),
    "a classifier in 4 bits": ("train_classifier", "llama", "labels", QLORA),
    "images with 3-D positions": ("train", "qwen3_vl", "images", []),
    "images that attend both ways": ("train", "gemma3", "images", ["--use_lora"]),
    "a trained vision encoder": ("train", "qwen3_vl", "images", ["--train_vision", "all"]),
    "masked diffusion": ("train_masked", "llama", "chats", REPLY),
    "simplex diffusion": ("train_diffusion", "llama", "chats", DIFFUSION),
}
# name -> (the script, the data, flags for both runs, flags for the two ranks).
# Each is compared with one process.
LAYOUTS = {
    "sharded": ("train", "chats", [], []),
    "sharded, compiled and checkpointed": (
        "train",
        "chats",
        [],
        ["--compile", "--gradient_checkpointing"],
    ),
    "sharded, 4 bits": ("train", "chats", QLORA, []),
    "sharded, Muon": ("train", "chats", ["--optim", "muon"], []),
    "sharded, with a teacher": ("train_distill", "chats", ["--beta", 1], []),
    "sharded, GRPO": ("train_grpo", "prompts", SAMPLES, []),
    "sharded, a reward model": ("train_classifier", "pairs", [], []),
    "replicated": ("train", "chats", [], ["--sharding", "none"]),
    "offloaded": ("train", "chats", [], ["--cpu_offload"]),
    "tensor parallel": ("train", "chats", [], ["--tensor_parallel", 2]),
    "pipeline": ("train", "chats", [], ["--pipeline_parallel", 2]),
    "context parallel": ("train", "chats", [], ["--context_parallel", 2, "--compile"]),
    "context parallel, DPO": ("train_dpo", "pairs", [], ["--context_parallel", 2]),
}
# name -> (its function, the model). Each is compared with stock transformers.
INFERENCE = {
    "serve.py": (gpu_inference.served, "llama"),
    "episodes in generate.py": (gpu_inference.generated_episodes, "llama"),
    "episodes in GRPO": (gpu_inference.reinforced_episodes, "llama"),
    "a reward model in GRPO": (gpu_inference.rewarded_by_a_model, "llama"),
    "labelling with an encoder": (gpu_inference.labelled, "roberta"),
    "sampling after images": (gpu_inference.generated_after_images, "qwen3_vl"),
    "GRPO with images": (gpu_inference.reinforced_after_images, "qwen3_vl"),
}
LONG = "--load_in_4bit --tiled_mlp --activation_offloading"
FALLBACK = re.compile(
    r"note: (?!--attention is stock)"  # a plain run asks for that
    r".*(slow|not using the|one example at a time|each process holds all).*"
)


def on_gpu():
    return torch.cuda.is_available()


# ---------------------------------------------------------------- the rows, each in its own process


def marked_tests(folder):
    words = ["-q", "-m", "gpu", "--tb=short", "--basetemp", str(folder / "pytest")]
    words += ["--numprocesses", "4"] if on_gpu() else ["tests/test_devices.py"]
    with contextlib.chdir(jobs.ROOT), contextlib.redirect_stdout(io.StringIO()) as out:
        status = pytest.main(words)
    print(out.getvalue())
    summary = out.getvalue().strip().rpartition("\n")[2]
    assert status == 0, summary
    return summary


def make_small(folder, family, data):
    """Two random two-layer models, and records of random numbers whose prompts start alike."""
    if data == "images":
        return make_small_with_images(folder, family)
    sizes, length = (SMALL, 128) if on_gpu() else (TINY, 8)
    sizes, device = {"model_type": family} | sizes | MODELS[family], harness.world_of("auto").device
    for seed, name in enumerate(("model", "teacher")):
        harness.save_random_model(sizes, folder / name, device, seed)
    numbers = torch.randint(10, 90, (24, 3, length), generator=torch.Generator().manual_seed(0))
    numbers[:, 0, : length * 2 // 3] = numbers[0, 0, : length * 2 // 3]
    names = {
        "chats": ["prompt", "completion"],
        "pairs": ["prompt", "chosen", "rejected"],
        "prompts": ["prompt"],
        "labels": ["text"],
    }[data]
    with (folder / "data.jsonl").open("w") as file:
        for i, record in enumerate(numbers):
            texts = ["".join(f" {n}" for n in text[: length - i % 3]) for text in record]
            label = {"label": "abc"[i % 3]} if data == "labels" else {}
            print(json.dumps(dict(zip(names, texts, strict=False)) | label), file=file)
    (folder / "odd.py").write_text(
        "def odd(completion_ids, **_):\n    return [sum(ids) % 2 for ids in completion_ids]"
    )


def make_small_with_images(folder, kind):
    """A tiny vision-language model, and three questions on each of a few images."""
    shutil.copytree(vision_models.folder(kind), folder / "model")
    with (folder / "data.jsonl").open("w") as file:
        for i in range(24):
            vision_models.picture(i // 3).save(folder / f"{i // 3}.png")
            record = {"image": f"{i // 3}.png", "question": f"Part {i}?", "answer": f"{i * i}."}
            print(json.dumps(record), file=file)


def run_small(folder, script, *more):
    """Three steps on the files of make_small()."""
    flags = ["--model", folder / "model", "--data", folder / "data.jsonl"]
    has_images = (folder / "0.png").exists()
    if not has_images:
        flags += ["--template", "none"]
    length = 1024 if on_gpu() else 64
    flags += ["--cache_dir", folder / "cache", "--max_seq_length", 128 if has_images else length]
    flags += ["--global_batch_size", 4, "--max_steps", 3, "--learning_rate", 1e-4]
    if script == "train_distill":
        flags += ["--teacher", folder / "teacher"]
    if script == "train_grpo":
        flags += ["--reward_funcs", f"{folder / 'odd.py'}:odd"]
        flags += ["--num_generations", 8 if on_gpu() else 3]
    jobs.run(*flags, *more, script=script)


def agreement(folder, data):
    """How far the run `fast` is from the run `plain`. bf16 moves a loss by about a thousandth."""
    fast, plain = (jobs.records(folder / name) for name in ("fast", "plain"))
    steps = [
        (a, b)
        for a, b in zip(fast, plain, strict=True)
        if not (a.get("skipped") or b.get("skipped"))
    ]
    assert steps and all(a["grad_norm"] > 0 for a, _ in steps), "no step had a gradient"
    if data == "prompts":  # one draw that rounding changes gives other text from there on
        mismatch = max(line.get("sampler_mismatch", 0) for line in fast)
        assert mismatch < 0.05, (
            f"the sampler's log-probabilities are {mismatch:.2g} from training's"
        )
        return f"{len(steps)} steps on its own samples"
    errors = {key: max(abs(a[key] / b[key] - 1) for a, b in steps) for key in ("loss", "grad_norm")}
    result = f"loss within {errors['loss']:.1e}, gradient norm within {errors['grad_norm']:.1e}"
    assert errors["loss"] < 0.02 and errors["grad_norm"] < 0.1, result
    return result


def path(folder, script, family, data, flags):
    make_small(folder, family, data)
    fast = ["--compile"] if on_gpu() else ["--attention", "auto"]
    plain = ["--compile", "false", "--attention", "sdpa"]
    if data == "images":  # the model's own code, which encodes an image each time that it meets it
        plain += ["--attention", "stock", "--image_cache_gb", 0]
    run_small(folder, script, *flags, *plain, "--output_dir", folder / "plain")
    run_small(folder, script, *flags, *fast, "--output_dir", folder / "fast")
    return agreement(folder, data)


def inference(folder, function, family):
    if family in vision_models.KINDS:
        return function(folder, family)
    sizes = SMALL if on_gpu() else TINY
    return function(folder, {"model_type": family} | sizes | MODELS[family])


def layout(folder, script, data, both, flags, rank, port):
    """NCCL takes two ranks on one GPU if they seem to be two hosts that talk over the loopback."""
    if rank == 0:  # the other waits for it to join
        make_small(folder, "llama", data)
        run_small(folder, script, *both, "--output_dir", folder / "plain")
    env = {
        "RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_RANK": rank,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    if torch.cuda.device_count() == 1:
        env |= {"LOCAL_RANK": 0, "NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        env |= dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"], 1)
    os.environ.update({name: str(value) for name, value in env.items()})
    flags = [flag for flag in flags if on_gpu() or flag != "--compile"]
    run_small(folder, script, *both, *flags, "--output_dir", folder / "fast")
    return agreement(folder, data)


def model_of(folder, shape, layers):
    """The folder of a timed shape's random weights. The first row to ask makes it, for all."""
    sizes = harness.SHAPES[shape].config | ({} if on_gpu() else TINY)
    sizes |= {"num_hidden_layers": layers} if layers else {}
    home = folder.parent / "-".join(map(str, sizes.values()))
    with filelock.FileLock(f"{home}.lock"):
        if not home.exists():
            device = harness.world_of("auto").device
            Path(harness.save_random_model(sizes, folder / "model", device)).rename(home)
    if on_gpu():
        torch.cuda.reset_peak_memory_stats()
    return str(home)


def timed(folder, name, contestant, layers=None, cap=None, flags="", row=None):
    """Tokens a second, peak GB and the seconds to the first step."""
    if cap and on_gpu() and costs.free_memory(torch.device("cuda")) < cap * 1e9:
        return f"skipped: this GPU has less than {cap} GB free"
    model = model_of(folder, "llama-1b" if name == "DPO" else name, layers)
    world = harness.world_of("auto")
    if name == "DPO":
        pairs, prompt, reply = (64, 256, 192) if on_gpu() else (2, 9, 9)
        args = bench_dpo.Args(
            model=model, steps=2, pairs=pairs, prompt_length=prompt, reply_length=reply
        )
        pairs = bench_dpo._pairs(
            args, tokenization.load_tokenizer(bench_train.Args(model=model).source)
        )
        steps, reference = bench_dpo._turn(
            "ours" if contestant == "ours" else "trl_batched", args, pairs
        )
        tokens = sum(
            len(f"{pair['prompt'] * 2}{pair['chosen']}{pair['rejected']}".split()) for pair in pairs
        )
        speed = tokens / (steps.median + reference)
    else:
        small = {"tokens": row or 8192, "max_seq_length": row} if cap or layers else {}
        small = small if on_gpu() else {"tokens": 300, "max_seq_length": 128}
        args = bench_train.Args(
            model=model,
            steps=2,
            train_flags=flags,
            memory_cap_gb=cap if on_gpu() else None,
            **small,
        )
        args.cache_dir = str(folder / "cache")
        shape = harness.SHAPES[name]
        job = bench_train._job(
            args, dataclasses.replace(shape, work="text") if row else shape, world, folder
        )
        steps = bench_train._turn(contestant, job)
        speed = sum(len(example["input_ids"]) for example in job.examples) / steps.median
    memory = costs.peak_memory_gb(world.device)
    return f"{speed:,.0f} tokens/s, {memory:.1f} GB, step 1 after {steps.start_up:.0f} s"


def sampled(folder, prompts, samples):
    prompt, reply = (200, 256) if on_gpu() else (9, 3)
    flags = ["--model", model_of(folder, "llama-1b", None), "--peers", "generate"]
    flags += ["--prompts", prompts, "--samples", samples, "--batch_sizes", 256]
    flags += ["--prompt_tokens", prompt, "--max_new_tokens", reply]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        jobs.run(*flags, script="bench_generate")
    return out.getvalue().splitlines()[-1]


def reinforced(folder):
    prompts, reply, size = (8, 128, 16) if on_gpu() else (1, 3, 8)
    args = bench_grpo.Args(
        shape="llama-1b", prompts=prompts, max_completion_length=reply, batch_size=size
    )
    with mock.patch.dict(harness.SHAPES["llama-1b"].config, {} if on_gpu() else TINY):
        bench_grpo._write_files(args, folder)
    ours, theirs = (bench_grpo._turn(name, args, folder).median for name in ("ours", "generate"))
    return f"{ours:.1f} s a step; {theirs / ours:.2f}× TRL"


def weights_only(folder, name):
    files = Path(model_of(folder, name, None)).iterdir()
    return f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB"


# ---------------------------------------------------------------- running them


@dataclasses.dataclass
class Row:
    name: str
    function: object
    args: tuple = ()
    ranks: int = 1
    status: str = "out of time"
    result: str = ""


def _in_child(connection, log, function, *args):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    connection.send("ready")
    connection.recv()  # the imports are done by now, while the row before had the GPU
    try:
        outcome = "ok", shortcuts.with_a_large_stack(function, *args)
    except BaseException as error:
        traceback.print_exc()
        outcome = "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:160]
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send(outcome)


def run_row(row, folder, context, turn, deadline):
    folder = folder / re.sub(r"\W+", "-", row.name)
    folder.mkdir()
    port, children = jobs.free_port(), []
    for rank in range(row.ranks):
        ours, theirs = context.Pipe()
        args = (*row.args, rank, port) if row.ranks > 1 else row.args
        process = context.Process(
            target=_in_child, args=(theirs, folder / "log", row.function, folder, *args)
        )
        process.start()
        children.append((ours, process))
        theirs.close()

    def answer(connection):
        if not connection.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError
        return connection.recv()

    with contextlib.ExitStack() as stack:
        try:
            for connection, _ in children:
                answer(connection)
            stack.enter_context(turn)
            for connection, _ in children:
                connection.send("go")
            # A rank that fails leaves the other waiting, so the first answer counts.
            waiting = multiprocessing.connection.wait(
                [ours for ours, _ in children], deadline - time.monotonic()
            )
            row.status, row.result = answer(waiting[0] if waiting else children[0][0])
        except TimeoutError:
            pass
        except (EOFError, ConnectionError):
            row.status, row.result = "FAILED", "its process died"
        for _, process in children:
            process.kill()
            process.join()  # so that its memory is free for the next
    log = (folder / "log").read_text(errors="replace") if (folder / "log").exists() else ""
    if row.status == "ok" and row.function is not marked_tests and (note := FALLBACK.search(log)):
        row.status, row.result = "fell back", f"{row.result}; {note[0][:200]}"
    print(f"{row.status:<12}{row.name}", file=sys.stderr, flush=True)
    if row.status == "FAILED":
        print(log[-3000:], file=sys.stderr, flush=True)


def run_rows(rows, at_once, folder, context, deadline):
    turn = threading.Semaphore(at_once)
    with ThreadPoolExecutor(at_once + 2) as threads:
        list(threads.map(lambda row: run_row(row, folder, context, turn, deadline), rows))


def plan():
    """The rows that run together, and then those that are timed."""
    first = [Row("tests marked gpu", marked_tests)]
    first += [
        Row(f"{name}, weights", weights_only, (name,))
        for name in ("llama-8b-lora", "llama-1b", "qwen3-0.6b")
    ]
    first += [
        Row(f"{name}, two layers, cold", timed, (name, "ours", 2, None, "--optim sgd"))
        for name in GOALS
        if "text" not in name
    ]
    first += [
        Row(
            "llama-8b-lora in 4 bits, two layers, cold",
            timed,
            ("llama-8b-lora", "ours", 2, 12, "--load_in_4bit"),
        )
    ]
    first += [Row(name, path, row) for name, row in PATHS.items()]
    first += [Row(name, inference, row) for name, row in INFERENCE.items()]
    first += [Row(f"two ranks, {name}", layout, row, ranks=2) for name, row in LAYOUTS.items()]
    capped = [
        Row("8B with LoRA in 24 GB", timed, ("llama-8b-lora", "ours", None, 24)),
        Row("8B with QLoRA in 12 GB", timed, ("llama-8b-lora", "ours", None, 12, "--load_in_4bit")),
        # With its inputs offloaded, a row's memory does not depend on the depth. The other 30
        # layers would take 4 GB.
        Row(
            "80,000 tokens on two layers of 8B, in 20 GB",
            timed,
            ("llama-8b-lora", "ours", 2, 20, LONG, 80_000),
        ),
    ]
    alone = [
        Row(f"{name}, {who}", timed, (name, who)) for name in GOALS for who in ("ours", "trl_tuned")
    ]
    alone += [Row("sampling 32 × 8 replies, for a goal of 5×", sampled, (32, 8))]
    alone += [Row("sampling one reply, for a goal of 4×", sampled, (1, 1))]
    return first, capped, [*alone, Row("a step of GRPO, for a goal of 5×", reinforced)]


def with_leads(rows):
    speeds = {
        row.name: float(found[1].replace(",", ""))
        for row in rows
        if (found := re.match(r"(\S+) tokens/s", row.result))
    }
    for row in rows:
        name = row.name.removesuffix(", ours")
        if {row.name, f"{name}, ours", f"{name}, trl_tuned"} <= speeds.keys():
            lead = speeds[row.name] / speeds[f"{name}, trl_tuned"]
            row.result += f"; {lead:.2f}× TRL, for a goal of {GOALS[name]}×"
    return rows


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the rows whose names have one of these words"
    )
    parser.add_argument(
        "--seconds", type=float, default=510, help="rows that have not ended by then are stopped"
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, with tiny shapes")
    options, started = parser.parse_args(argv), time.monotonic()
    if not (options.rehearse or on_gpu()):
        sys.exit("error: torch sees no CUDA device. --rehearse runs the same rows on the CPU.")
    cores = os.cpu_count()
    env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    # CUDA can't be forked
    context = multiprocessing.get_context("forkserver" if options.rehearse else "spawn")
    if options.rehearse:
        context.set_forkserver_preload(["preloaded"])
        env |= {
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": os.pathsep.join(map(str, [TESTS / "support", jobs.ROOT])),
        }
    gigabytes = 80 if options.rehearse else torch.cuda.get_device_properties(0).total_memory / 1e9
    at_once = max(1, min(cores, int(gigabytes // 5))), 2 if gigabytes > 40 else 1, 1
    phases = [
        [row for row in rows if any(word in row.name for word in options.only)] for rows in plan()
    ]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, env):
        # A row that hangs must leave time for the later phases.
        for rows, count, share in zip(phases, at_once, (0.5, 0.62, 1), strict=True):
            run_rows(rows, count, Path(folder), context, started + share * options.seconds)
    rows = with_leads([row for rows in phases for row in rows])
    harness.table(
        ["path", "status", "result"], [(row.name, row.status, row.result) for row in rows]
    )
    machine = harness.machine(harness.world_of("auto"))
    print(f"\n{machine}, torch {torch.__version__}, {time.monotonic() - started:.0f} s")
    return rows


if __name__ == "__main__":
    sys.exit(any(row.status in ("FAILED", "out of time") for row in main()))
