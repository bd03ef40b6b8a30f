"""Serve a causal model through OpenAI's API, so that any of its clients can talk to it.

python serve.py --model runs/demo                            # at http://127.0.0.1:8000/v1
python serve.py --model runs/lora --port 0 --precision bf16  # on any free port
PACKTRAIN_API_KEY=... python serve.py --model runs/demo --host 0.0.0.0  # for other machines too
"""

import os
import re
from dataclasses import dataclass, fields
from typing import Literal

from packtrain import cli, console
from packtrain.console import UserError
from packtrain.flags.data import RecordArguments
from packtrain.flags.run import ModelArguments
from packtrain.inference.server import endpoint_guards

KEY_VARIABLE = "PACKTRAIN_API_KEY"
KEPT_TOKENS_ON_CPU = 16_384  # other programs need that memory too


@dataclass(kw_only=True)
class Args(ModelArguments):
    """Serving."""

    # a Hub name, or a folder: a model, a run, a LoRA adapter or a checkpoint-N
    model: str = ""
    # the address to listen on; any but loopback needs --api_key
    host: str = "127.0.0.1"
    # the port to listen on; 0 takes any that is free
    port: int = 8000
    # the key that clients must send; ps shows a flag to other users (default: $PACKTRAIN_API_KEY)
    api_key: str | None = None
    # the model name that clients ask for (default: --model)
    served_model_name: str | None = None
    # the number format; auto is fp32 on a CPU, and on a GPU bf16, or else fp16
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    # replies that are generated at a time; the others wait (default: what fits)
    batch_size: int | None = None
    # the most tokens of a prompt with its reply (default: all that the model and memory hold)
    max_model_len: int | None = None
    # the prefix cache: tokens of finished requests that stay in the KV cache
    # (default: 16,384 on a CPU; on a GPU, all that fit)
    kept_tokens: int | None = None
    # the most replies that may be under way or waiting; past it, a request gets a 429
    max_queue: int = 512
    # the sampling seed of requests that bring none (default: a new one at each start)
    seed: int | None = None  # type: ignore[assignment]

    # the chat template: auto, chat (the model's own), alpaca, chatml, tulu, none, a .jinja file, or
    # a model to borrow it from
    template: str = "auto"
    # values for the template's variables, as JSON: '{"enable_thinking": false}'
    chat_template_kwargs: str | None = None
    # the system message of each conversation that has none
    system_prompt: str | None = None
    # scale images down to at most this many pixels (default: as the model's processor does)
    max_pixels: int | None = None

    def __post_init__(self) -> None:
        # From Python or a config it may be a dict, which these flags turn into JSON.
        variables = RecordArguments(chat_template_kwargs=self.chat_template_kwargs)
        self.chat_template_kwargs = variables.chat_template_kwargs
        super().__post_init__()
        self.at_least(1, "batch_size", "max_model_len", "max_queue", "max_pixels")
        self.at_least(0, "kept_tokens")
        if not self.model:
            raise UserError("Give --model: a Hub name or a folder.")
        if not 0 <= self.port <= 65535:
            raise UserError(f"--port must be from 0 to 65535, not {self.port}.")
        if self.key is not None and not re.fullmatch("[!-~]+", self.key):
            name = KEY_VARIABLE if self.api_key is None else "--api_key"
            raise UserError(f"{name} can't be empty, or hold spaces or characters outside ASCII.")
        if not (self.key or endpoint_guards.is_loopback(self.host)):
            raise UserError(
                f"--host {self.host} lets other machines in. Give --api_key, or set {KEY_VARIABLE}."
            )

    @property
    def key(self) -> str | None:
        return os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key

    @property
    def rendering(self) -> RecordArguments:
        """The flags with which generate.py would open this model and render its prompts."""
        names = [flag.name for flag in fields(ModelArguments) if flag.name != "seed"]
        names += ["template", "chat_template_kwargs", "system_prompt", "max_pixels"]
        return RecordArguments(**{name: getattr(self, name) for name in names})


if __name__ == "__main__":
    cli.start(Args)  # --help and typos answer before torch loads

import asyncio
import contextlib
import math
import socket
import sys
from collections.abc import Iterator

import transformers
from transformers import PreTrainedModel

from packtrain import decoding, distributed, sampling, stopping
from packtrain.data.prompts import prompt_tokenizer, stop_token_ids
from packtrain.inference.server.endpoint_model import ServedModel
from packtrain.model import configs, families, kinds, loading, tokenization


def load(args: Args) -> tuple[PreTrainedModel, decoding.Detokenizer]:
    """The model, and its tokenizer with the tokens that end a reply."""
    rendering = args.rendering
    source = rendering.source
    tokenizer = prompt_tokenizer(rendering, tokenization.load_tokenizer(source))
    config = configs.load_config(source)
    if families.kind(config) != "causal":
        raise UserError(f"{args.model} is a diffusion model, which only generate.py samples.")
    kinds.check_causal(source, config)
    template_ends = stop_token_ids(rendering, tokenizer)

    device = distributed.pick_device()
    distributed.tune_process(device, kernels=32)  # a step needs few, and the next has other rows
    dtype = distributed.pick_dtype(args.precision, device)
    model = loading.load_for_inference(source, device, dtype)
    sampling.keep_image_features(model)
    ends = decoding.end_ids(model, tokenizer, template_ends)
    return model, decoding.Detokenizer(tokenizer, ends)


@contextlib.contextmanager
def open_engine(args: Args, model: PreTrainedModel) -> Iterator[sampling.Engine]:
    """An engine that is ready for its first client. On CUDA it has been compiled."""
    kept_tokens = args.kept_tokens
    kept_bytes = None if kept_tokens is None else math.inf  # the flag replaces the usual limit
    if kept_tokens is None and model.device.type != "cuda":
        kept_tokens = KEPT_TOKENS_ON_CPU
    with sampling.open_engine(
        model,
        args.batch_size,
        compile=True,
        kept_bytes=kept_bytes,
        kept_tokens=kept_tokens,
        max_length=args.max_model_len or configs.position_limit(model.config),
    ) as engine:
        engine.warm_up()
        yield engine


async def serve(
    args: Args, listener: socket.socket, engine: sampling.Engine, detokenizer: decoding.Detokenizer
) -> None:
    """Answer requests until this is cancelled."""
    from packtrain.inference.server.endpoint import Endpoint

    name = args.served_model_name or args.model
    model = ServedModel(engine, detokenizer, args.rendering, args.max_model_len, args.seed)
    expected_key = args.key

    def backend_for(key: str) -> ServedModel | None:
        is_allowed = expected_key is None or endpoint_guards.is_same_key(key, expected_key)
        return model if is_allowed else None

    endpoint = Endpoint(name, detokenizer, backend_for, max_queue=args.max_queue)
    async with endpoint.serving(listener):
        console.say(
            f"Serving {name} at {endpoint_guards.base_url(listener)} "
            f"({engine.batch_size} replies at a time, {model.max_length:,} tokens of context). "
            "Ctrl-C stops it."
        )
        await asyncio.Future()


def _note_failed_step(error: Exception) -> None:
    cause = str(error).partition("\n")[0]
    console.notice(f"a step failed, and with it the requests under way: {cause}")


def main(args: Args) -> None:
    """Serve until Ctrl-C or SIGTERM."""
    console.require("aiohttp", "serve")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("The server is one process. Run it with plain python.")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # The port comes first, so that one that is taken shows before the model has loaded.
    with endpoint_guards.listen(args.host, args.port) as listener:
        model, detokenizer = load(args)
        with (
            open_engine(args, model) as engine,
            stopping.catching(None),
            contextlib.suppress(stopping.Stopped),
            stopping.working_alone(),
        ):
            # This thread steps the engine, and the server runs on another.
            engine.run(serve(args, listener, engine, detokenizer), on_error=_note_failed_step)


if __name__ == "__main__":
    cli.run(main, Args)
