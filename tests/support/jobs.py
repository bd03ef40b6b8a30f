"""Whole runs for tests: in this process, or many in one job of several processes."""

import contextlib
import functools
import importlib
import json
import linecache
import multiprocessing.connection
import os
import runpy
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import shortcuts

ROOT = Path(__file__).parents[2]
ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    "CUDA_VISIBLE_DEVICES": "",
}


def script_module(name):
    """A script of the root or a benchmark, as the package has it; or else a test's own module."""
    if (ROOT / f"{name}.py").exists() or name == "census":
        return importlib.import_module(f"packtrain.{name}")
    if name.startswith("bench_"):
        return importlib.import_module(f"packtrain.bench.{name}")
    return importlib.import_module(name)


def run(*flags, script="train"):
    from packtrain import cli

    module = script_module(script)
    return module.main(cli.parse(module.Args, list(map(str, flags))))


def as_script(script, *flags):
    """What `python SCRIPT.py FLAGS` does, for start()."""
    sys.argv = [str(ROOT / f"{script}.py"), *map(str, flags)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def as_torchrun(*words):
    """What `torchrun WORDS` does, for start(). Its workers are forked, and so import nothing."""
    import torch.distributed.run

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.run.main(["--start-method", "fork", "--run-path", *map(str, words)])


def forget_the_project():
    """Have a process of start() import the project anew."""
    for name in list(sys.modules):
        if name.partition(".")[0] == "packtrain":
            del sys.modules[name]


def records(folder, split=None):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record.get("split") == split]


def assert_same_run(got, expected, tolerance=1e-5):
    for split, keys in [
        (None, ["loss", "grad_norm", "learning_rate", "tokens"]),
        ("validation", ["eval_loss"]),
    ]:
        for key in ["step", *keys]:
            values = [
                [record[key] for record in records(folder, split)] for folder in (got, expected)
            ]
            assert values[0] == pytest.approx(values[1], rel=tolerance), key


def weights(folder):
    from safetensors.torch import load_file

    return {
        name: x
        for path in sorted(Path(folder).glob("*.safetensors"))
        for name, x in load_file(path).items()
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_one_node(processes):
    """torchrun's flags for that."""
    return [
        "--nproc_per_node",
        str(processes),
        "--master_addr",
        "127.0.0.1",
        "--master_port",
        str(free_port()),
    ]


def start(log, function, *args):
    """Call a function in a new process, whose output goes to `log`.

    The process is forked from one that has imported the libraries.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    process = context.Process(target=_logging_to, args=(log, function, *args))
    with mock.patch.dict(
        os.environ,
        ENV,
        PYTHONPATH=os.pathsep.join([str(ROOT / "tests/support"), ENV["PYTHONPATH"]]),
    ):
        process.start()
    return process


def _logging_to(log, function, *args):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Ranks wake each other all the time, and lose less of it if they don't preempt each other.
    with contextlib.suppress(AttributeError, OSError):  # only Linux has this
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    shortcuts.with_a_large_stack(function, *args)


def launch(folder, jobs, processes, nodes=1):
    """Run each of `jobs` in turn on one set of ranks, and return each one's error message or None.

    A job is a list of flags, or a dict of `flags` and any of `script`, `stop` (the step after which
    it crashes) and `card` (options for fake_gpu.pretending). With `card`, its result is a list of
    the ranks' reports.
    """
    log, port = Path(folder, f"jobs-{processes}x{nodes}.log"), free_port()
    jobs, size = json.loads(json.dumps(jobs, default=str)), processes * nodes
    ranks = []
    for rank in range(size):
        env = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": rank % processes,
            "LOCAL_WORLD_SIZE": processes,
        }
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}  # as torchrun sets them
        ranks.append(start(log, _be_a_rank, env, jobs, log.with_suffix(".out")))
    try:
        waiting = ranks
        while waiting and not any(rank.exitcode for rank in ranks):
            sentinels = [rank.sentinel for rank in waiting]
            assert multiprocessing.connection.wait(sentinels, timeout=600), "it hangs"
            waiting = [rank for rank in ranks if rank.is_alive()]
        _, _, traceback = log.read_text().partition("Traceback")
        assert not any(rank.exitcode for rank in ranks), traceback[:6000]
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads(log.with_suffix(".out").read_text())


class Stopped(Exception):
    pass


def stopping_after(step):
    """A patch that ends a run as a crash would, just after that step's checkpoint."""
    from packtrain.training import runs

    save = runs.Run.save_if_due

    def save_and_stop(self):
        save(self)
        if self.step == step:
            raise Stopped(f"stopped after {step}")

    return mock.patch.object(runs.Run, "save_if_due", save_and_stop)


def keeping_texts():
    """A patch that writes the texts of each evaluation with --metrics to OUTPUT_DIR.texts."""
    from packtrain.inference import metrics

    score = metrics.score

    def keep_and_score(names, prompts, completions, references, tokenizer, args, *more):
        if vars(args).get("output_dir"):  # generate.py and --eval_only may have none
            with open(f"{args.output_dir}.texts", "a") as file:
                print(json.dumps(completions), file=file)
        return score(names, prompts, completions, references, tokenizer, args, *more)

    return mock.patch.object(metrics, "score", keep_and_score)


def _be_a_rank(env, jobs, result):
    import fake_gpu
    import torch.distributed as dist

    from packtrain import console

    os.environ.update({name: str(value) for name, value in env.items()})
    dist.init_process_group("gloo")
    dist.new_group = functools.cache(dist.new_group)  # each group left over keeps polling
    linecache.checkcache = lambda filename=None: None  # DTensor takes a traceback for each shape

    def dist_gather(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    errors = {}
    for name, job in jobs.items():
        job = job if isinstance(job, dict) else {"flags": job}
        try:
            pretending = fake_gpu.pretending(**job.get("card", {"on": False}))
            with stopping_after(job.get("stop")), keeping_texts(), pretending as pretended:
                run(*job["flags"], script=job.get("script", "train"))
            errors[name] = dist_gather(pretended.report()) if "card" in job else None
        except (console.UserError, Stopped) as error:
            errors[name] = str(error)
    if dist.get_rank() == 0:
        result.write_text(json.dumps(errors))
    dist.destroy_process_group()
