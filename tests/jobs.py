"""Whole runs for tests: in this process, or many in one torchrun job, since starting processes is the slow part."""

import importlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ENV = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
    "CUDA_VISIBLE_DEVICES": "",
}


def run(*flags, script="train"):
    import cli

    module = importlib.import_module(script)
    return module.main(cli.parse(module.Args, list(map(str, flags))))


def records(folder, split=None):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record.get("split") == split]


def assert_same_run(got, expected, tolerance=1e-5):
    for split, keys in [(None, ["loss", "grad_norm", "learning_rate", "tokens"]), ("validation", ["eval_loss"])]:
        for key in ["step", *keys]:
            values = [[record[key] for record in records(folder, split)] for folder in (got, expected)]
            assert values[0] == pytest.approx(values[1], rel=tolerance), key


def weights(folder):
    from safetensors.torch import load_file

    return {name: x for path in sorted(Path(folder).glob("*.safetensors")) for name, x in load_file(path).items()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, *options):
    meeting = ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(processes), *meeting, *options]


def launch(folder, jobs, processes, nodes=1):
    """Run each list of flags in turn. Returns each one's error message or None; with a card, each rank's report."""
    plan = Path(folder, f"jobs-{processes}x{nodes}.json")
    plan.write_text(json.dumps(jobs, default=str))
    command = torchrun(processes, "--nnodes", str(nodes))
    with plan.with_suffix(".log").open("w") as log:
        agents = [
            subprocess.Popen([*command, "--node_rank", str(node), __file__, plan], env=ENV, stdout=log, stderr=log)
            for node in range(nodes)
        ]
        try:
            codes = [agent.wait(timeout=600) for agent in agents]
        finally:
            for agent in agents:
                agent.kill()
    assert not any(codes), plan.with_suffix(".log").read_text().partition("Traceback")[2][:6000]
    return json.loads(plan.with_suffix(".out").read_text())


class Stopped(Exception):
    pass


def stopping_after(step):
    """A patch that ends a run as a crash would, just after that step's checkpoint."""
    from unittest import mock

    import runs

    save = runs.Run.save_if_due

    def save_and_stop(self):
        save(self)
        if self.step == step:
            raise Stopped(f"stopped after {step}")

    return mock.patch.object(runs.Run, "save_if_due", save_and_stop)


def keeping_texts():
    """A patch that writes the texts which --metrics scores to OUTPUT_DIR.texts, a line for each evaluation."""
    from unittest import mock

    import metrics

    score = metrics.score

    def keep_and_score(names, prompts, completions, references, tokenizer, args, device):
        if vars(args).get("output_dir"):  # generate.py and --eval_only may have none
            with open(f"{args.output_dir}.texts", "a") as file:
                print(json.dumps(completions), file=file)
        return score(names, prompts, completions, references, tokenizer, args, device)

    return mock.patch.object(metrics, "score", keep_and_score)


if __name__ == "__main__":
    import card
    import torch.distributed as dist

    import cli
    import progress

    progress._plot = lambda records, path: None  # as conftest.py does
    dist.init_process_group("gloo")

    def dist_gather(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    errors = {}
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        job = job if isinstance(job, dict) else {"flags": job}
        try:
            pretending = card.pretending(**job.get("card", {"on": False}))
            with stopping_after(job.get("stop")), keeping_texts(), pretending as pretended:
                run(*job["flags"], script=job.get("script", "train"))
            errors[name] = dist_gather(pretended.report()) if "card" in job else None
        except (cli.UserError, Stopped) as error:
            errors[name] = str(error)
    if dist.get_rank() == 0:
        Path(sys.argv[1]).with_suffix(".out").write_text(json.dumps(errors))
    dist.destroy_process_group()
