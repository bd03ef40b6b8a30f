"""The speed of serve.py, beside `transformers serve` and llama.cpp's llama-server.

packtrain bench serve
packtrain bench serve --gguf model-f32.gguf --peers llama_server

Make the GGUF from --model with llama.cpp's `convert_hf_to_gguf.py --outtype f32`. Build
llama-server on this machine, as a packaged one may not use the CPU's vector instructions.
"""

import importlib.util
import shutil
import statistics
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from packtrain import cli, console
from packtrain.bench import command_line

_Peer = Literal["transformers", "transformers_batching", "llama_server", "llama_server_half_keys"]


@dataclass(kw_only=True)
class Args(cli.Arguments):
    """Greedy replies of one length, from one server after another on loopback."""

    # a Hub name or a folder
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # the other servers to time (default: all that are installed)
    peers: list[_Peer] | None = None
    # the same model in the same precision, for llama-server
    gguf: str = ""
    # its program, by name or path
    llama_server: str = "llama-server"
    # of all the servers
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    # clients that ask at once
    clients: int = 16
    # tokens in the reply to each of them, and to a lone client
    max_new_tokens: int = 64
    # chats, one after another; the median counts
    chats: int = 3
    # turns in a chat; the second and the last are timed
    turns: int = 10
    # tokens in a chat's replies
    turn_tokens: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "clients", "max_new_tokens", "chats", "turn_tokens")
        self.at_least(2, "turns")
        if self.gguf and not Path(self.gguf).is_file():
            raise cli.UserError(f"--gguf {self.gguf} is not a file.")
        if self.changed("llama_server") and not self.gguf:
            raise cli.UserError("--llama_server needs --gguf.")
        has_llama = any(peer.startswith("llama") for peer in self.peers or typing.get_args(_Peer))
        if self.gguf and not has_llama:
            raise cli.UserError("--gguf is for llama_server, which --peers leaves out.")


if __name__ == "__main__":
    command_line.check(Args)  # so that --help and typos answer before torch loads

import numpy as np
import torch
import transformers

from packtrain import distributed
from packtrain.bench import harness, servers
from packtrain.bench.servers import Answer, Client, Server
from packtrain.flags.specs import ModelSource
from packtrain.model import configs

# ---------------------------------------------------------------- the work

_SUBJECTS = (
    "bees bridges clocks deserts ferries forests glaciers harbours islands kites lamps maps "
    "markets mills orchards owls rivers roads ships storms towers trains volcanoes whales"
)
_MOST_QUESTION_TOKENS = 64  # with the template's markup


def _question(*seed: int) -> dict[str, str]:
    """A message of about 30 tokens. Two of them part ways within their first words."""
    subjects = np.random.default_rng(seed).choice(_SUBJECTS.split(), 8, replace=False)
    text = f"{', '.join(subjects)}: write a long story in which all of these play a part."
    return {"role": "user", "content": text}


@dataclass
class _Result:
    crowd: list[Answer]
    crowd_speed: float  # in tokens a second
    lone_speed: float
    chats: list[list[Answer]]

    def first_token_ms(self, turn: int) -> float:
        """The median wait for the first token of a chat's turn, which counts from 1."""
        waits = [chat[turn - 1].first_token_seconds or 0 for chat in self.chats]
        return 1000 * statistics.median(waits)


def _ask_at_once(client: Client, count: int, tokens: int, seed: int) -> tuple[list[Answer], float]:
    """Have that many clients ask a question each. Returns the answers, and the tokens a second."""
    questions = [[_question(seed, index)] for index in range(count)]
    with ThreadPoolExecutor(count) as threads:
        started = harness.clock()
        answers = list(threads.map(partial(client.ask, tokens=tokens), questions))
        seconds = harness.clock() - started
    return answers, sum(answer.reply_tokens for answer in answers) / seconds


def _chat(client: Client, args: Args, seed: int) -> list[Answer]:
    """Hold one chat. Each request has the whole history, with the server's own replies."""
    messages = []
    answers = []
    for turn in range(args.turns):
        messages.append(_question(seed, turn))
        answer = client.stream(messages, args.turn_tokens)
        messages.append({"role": "assistant", "content": answer.text})
        answers.append(answer)
    return answers


def _measure(client: Client, args: Args) -> _Result:
    """Each part has its own seed, so that no server finds its questions in a cache."""
    _ask_at_once(client, args.clients, 2, seed=0)  # a warm-up
    crowd, crowd_speed = _ask_at_once(client, args.clients, args.max_new_tokens, seed=1)
    _, lone_speed = _ask_at_once(client, 1, args.max_new_tokens, seed=2)
    chats = [_chat(client, args, seed=3 + index) for index in range(args.chats)]
    return _Result(crowd, crowd_speed, lone_speed, chats)


# ---------------------------------------------------------------- the servers


def _longest_request(args: Args) -> int:
    """More tokens than any prompt has with its reply."""
    chat = args.turns * (_MOST_QUESTION_TOKENS + args.turn_tokens)
    return 128 + max(chat, _MOST_QUESTION_TOKENS + args.max_new_tokens)  # with a system prompt


def our_server(args: Args) -> Server:
    command = [sys.executable, "-m", "packtrain", "serve"]
    flags = {"model": args.model, "precision": args.precision}
    fields = {"model": args.model, "ignore_eos": True}
    return Server("packtrain", [*command, *harness.as_flags(flags)], fields)


def transformers_server(args: Args, world: distributed.World, batching: bool) -> Server:
    name = "transformers serve"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", args.model]
    flags: dict[str, object] = {
        "device": world.device,
        "dtype": str(world.dtype).removeprefix("torch."),
    }
    if batching:
        name += ", continuous batching"
        command.append("--continuous-batching")
    if batching and world.device.type == "cpu":
        flags["cb-num-blocks"] = harness.small_pages(args.clients, _longest_request(args))
        flags["cb-block-size"] = harness.SMALL_PAGE
        flags["cb-max-batch-tokens"] = harness.CPU_BATCH_TOKENS
    # It has no ignore_eos.
    fields = {"model": args.model, "generation_config": '{"eos_token_id": -1}'}
    return Server(name, [*command, *harness.as_flags(flags)], fields)


def _llama_server(args: Args, world: distributed.World, half_keys: bool) -> Server:
    name = "llama-server"
    flags: dict[str, object] = {
        "model": args.gguf,
        "parallel": args.clients,
        "ctx-size": args.clients * _longest_request(args),
        "threads": torch.get_num_threads(),
    }
    if half_keys:
        name += ", keys in 16 bits"  # its default
    elif world.dtype == torch.float32:
        # Its flash attention would round the keys to 16 bits.
        flags |= {"cache-type-k": "f32", "cache-type-v": "f32", "flash-attn": "off"}
    return Server(name, [args.llama_server, *harness.as_flags(flags)], {"ignore_eos": True})


def _check_gguf(args: Args, dtype: torch.dtype) -> None:
    """Refuse a file whose size shows another model, or another precision."""
    config = configs.load_config(ModelSource(name=args.model))
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    bits = 8 * Path(args.gguf).stat().st_size / weights
    wanted = 8 * dtype.itemsize
    if not 0.95 * wanted < bits < 1.5 * wanted:  # it also has the tokenizer, and may repeat a head
        raise console.UserError(
            f"--gguf has {bits:.0f} bits for each weight of --model, and the other servers have "
            f"{wanted}. Convert --model with that precision as --outtype."
        )


def _why_absent(peer: str, args: Args) -> str:
    """Why this peer can't be run, or "" if it can."""
    if peer.startswith("llama"):
        if not args.gguf:
            return "it needs --gguf"
        if not shutil.which(args.llama_server):
            return f"{args.llama_server} was not found; give its path as --llama_server"
        return ""
    for package in ("fastapi", "uvicorn", "openai"):
        if not importlib.util.find_spec(package):
            return f'it needs {package}. In a clone, run: pip install -e ".[bench]"'
    return ""


def _peers(args: Args, world: distributed.World) -> list[Server]:
    """The other servers. One that is absent is skipped, unless --peers names it."""
    found = []
    for peer in args.peers or typing.get_args(_Peer):
        reason = _why_absent(peer, args)
        if reason and args.peers:
            raise console.UserError(f"--peers {peer} can't run: {reason}.")
        if reason:
            console.notice(f"Skipping {peer}: {reason}.")
        elif peer.startswith("llama"):
            found.append(_llama_server(args, world, half_keys=peer.endswith("half_keys")))
        else:
            found.append(transformers_server(args, world, batching=peer.endswith("batching")))
    return found


# ---------------------------------------------------------------- the report


def _report(results: dict[str, _Result], args: Args) -> None:
    ours = results["packtrain"]
    speeds = []
    work = []
    for name, result in results.items():
        speeds.append(
            [
                name,
                f"{result.crowd_speed:,.1f}",
                f"{ours.crowd_speed / result.crowd_speed:.2f}×",
                f"{result.lone_speed:,.1f}",
                f"{result.first_token_ms(2):,.0f}",
                f"{result.first_token_ms(args.turns):,.0f}",
            ]
        )
        pairs = zip(result.crowd, ours.crowd, strict=True)
        same = sum(theirs.text.strip() == own.text.strip() for theirs, own in pairs)
        work.append(
            [
                name,
                sum(answer.prompt_tokens for answer in result.crowd),
                sum(answer.reply_tokens for answer in result.crowd),
                f"{same} of {args.clients}",
                result.chats[0][1].prompt_tokens,
                result.chats[0][-1].prompt_tokens,
            ]
        )
    last = f"turn {args.turns}"
    header = ["", f"{args.clients} clients, tokens/s", "our lead", "one client, tokens/s"]
    harness.table([*header, "first token of turn 2, ms", f"of {last}, ms"], speeds)
    header = ["the work", "the clients' prompt tokens", "their reply tokens", "texts as ours"]
    harness.table([*header, "prompt tokens of turn 2", f"of {last}"], work)


def main(args: Args) -> None:
    """Time each server alone, and print a table of the speeds and one of the work."""
    world = harness.world_of(args.precision)
    if args.gguf:
        _check_gguf(args, world.dtype)
    results = {}
    for server in [our_server(args), *_peers(args, world)]:
        with console.working(f"Timing {server.name}"), servers.running(server) as client:
            results[server.name] = _measure(client, args)
    console.say(f"{args.model}, {harness.machine(world)}")
    _report(results, args)


if __name__ == "__main__":
    cli.run(main, Args)
