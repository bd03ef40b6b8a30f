"""Generate text with a causal or a diffusion model, and score it.

python generate.py --model runs/demo --prompt "Why is the sea salty?"      # one answer, as it is written
python generate.py --model runs/demo --temperature 0.7                     # no prompt: a chat
python generate.py --model runs/demo --data test.jsonl --output_file out.jsonl --metrics exact_match,rouge
python generate.py --output_file out.jsonl --metrics bleu                  # score that file again
torchrun --nproc_per_node 8 generate.py --model runs/diffusion --data test.jsonl --output_file out.jsonl \\
    --num_inference_diffusion_steps 1 10 100 --metrics rouge               # quality against time
"""

import inspect
from dataclasses import dataclass, field, fields
from typing import Literal

import cli
from arguments import ModelArguments
from cli import UserError
from data_arguments import RecordArguments
from diffusion_arguments import SamplerArguments
from metrics import MetricArguments, needs_tokenizer


@dataclass
class Args(RecordArguments, MetricArguments, SamplerArguments):
    """Generating."""

    prompt: str | None = None  # one prompt, in place of --data; with neither, a chat
    system_prompt: str | None = None  # the system message for --prompt or the chat
    output_file: str | None = None  # JSON lines to write; with only --metrics beside it, the file to score again
    overwrite_output_file: bool = False  # replace it if it exists
    max_predict_samples: int | None = None  # use only the first N prompts of --data
    max_new_tokens: int | None = None  # (default: 256, or the reply length that a diffusion model was trained with)
    temperature: float | None = None  # 0 is greedy (default: 0, or 1 with --top_p or --top_k)
    top_p: float | None = None  # sample from the likeliest tokens that hold this much probability
    top_k: int | None = None  # causal models: sample from this many tokens
    num_beams: int = 1  # causal models: the width of a beam search
    stop_strings: list[str] = field(default_factory=list)  # end a completion before any of these
    batch_size: int = 8  # prompts of --data at a time, in each process
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"  # auto: fp32 on CPU; on a GPU bf16, or else fp16

    def __post_init__(self) -> None:
        super().__post_init__()
        self.at_least(1, "max_predict_samples", "max_new_tokens", "top_k", "num_beams", "batch_size")
        self.at_least(0, "temperature")
        filtered, chat = self.changed("top_p", "top_k"), not (self.has_input or self.rescores)
        if self.rescores:
            useful = ["output_file", "cache_dir", "token", "allow_pickle", *_own_flags(MetricArguments)]
            if needs_tokenizer(self.metrics):
                useful += _own_flags(ModelArguments)
                if not (self.model or self.tokenizer_name or self.vocab_file):
                    raise UserError("repetition and zipf count tokens. Give the --model that wrote the file.")
            if unused := self.changed(*(item.name for item in fields(self) if item.name not in useful)):
                raise UserError(f"{unused[0]} does nothing when a file is scored again. To generate, give --data.")
        reading = [name for name in _own_flags(RecordArguments) if name not in _RENDERING]
        if not self.data and (unused := self.changed(*reading, "max_predict_samples", "batch_size")):
            raise UserError(f"{unused[0]} needs --data.")
        for wrong, message in [
            (not self.model and not self.rescores, "Give --model: a Hub name or a folder."),
            (self.data and self.prompt is not None, "Give either --prompt or --data."),
            (self.data and self.system_prompt is not None, "--data has its own system messages; see --system_column."),
            (chat and (self.output_file or self.metrics), "--output_file and --metrics need --data or --prompt."),
            (self.overwrite_output_file and not self.output_file, "--overwrite_output_file needs --output_file."),
            (self.top_p is not None and not 0 < self.top_p <= 1, "--top_p must be above 0 and at most 1."),
            (filtered and self.temperature == 0, "--temperature 0 is greedy, so --top_p and --top_k would do nothing."),
            (self.num_beams > 1 and (filtered or self.temperature), "Give either --num_beams or sampling flags."),
            ("" in self.stop_strings, "--stop_strings can't hold an empty string."),
        ]:
            if wrong:
                raise UserError(message)
        if self.temperature is None and filtered:
            self.temperature = 1.0

    @property
    def has_input(self) -> bool:
        return bool(self.data) or self.prompt is not None

    @property
    def rescores(self) -> bool:
        return bool(self.output_file and self.metrics) and not self.has_input


_RENDERING = ("template", "source_prefix", "max_source_length", "split_special_tokens")  # these need no --data


def _own_flags(cls: type) -> list[str]:
    return list(inspect.get_annotations(cls))


if __name__ == "__main__":
    cli.parse(Args)

import contextlib
import datetime
import itertools
import os
import re
import shutil
import sys
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from tqdm import tqdm

import decoding
import metrics
import models
import outputs
import parallel
import sampler
import vocabulary
from outputs import Record, Scores
from prompts import Prompt, load_prompts, render_prompt, stop_token_ids

__all__ = ["Args", "main"]

_Show = Callable[[str], None] | None
# (prompts, their places in the whole input, diffusion steps, what shows the text so far) -> completions
_Writer = Callable[[list[Prompt], list[int], Any, _Show], list[str]]
_SUGGESTIONS = ("temperature", "top_p", "top_k", "num_beams", "repetition_penalty", "no_repeat_ngram_size")


def _load_causal(args: Args, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> _Writer:
    if unused := args.changed(*_own_flags(SamplerArguments)):
        raise UserError(f"{unused[0]} is for diffusion models, and {args.model} is a causal one.")
    decoding.check_causal(vocabulary.load_config(args), f"--model {args.model}")
    model = models.load_for_inference(args, device, dtype)
    ends, defaults = stop_token_ids(args, tokenizer), model.generation_config.to_diff_dict()
    ignored = [f"{key}={defaults[key]}" for key in _SUGGESTIONS if key in defaults]
    if ignored and not args.changed("temperature", "num_beams"):
        cli.notice(f"Decoding is greedy, as the flags say. The model's own defaults are unused: {', '.join(ignored)}.")

    def write(prompts: list[Prompt], places: list[int], _: None, show: _Show) -> list[str]:
        with _bar(len(prompts)) as bar:
            return decoding.complete(
                model, tokenizer, [prompt.input_ids for prompt in prompts], args.max_new_tokens or 256, args.batch_size,
                args.temperature or 0.0, args.top_k, args.top_p, args.num_beams, args.seed, places, ends,
                stop_strings=args.stop_strings, on_text=show if args.num_beams == 1 else None, on_batch=bar.update,
            )  # fmt: skip

    return write


def _load_diffusion(args: Args, tokenizer: Any, dtype: torch.dtype) -> _Writer:
    if unused := args.changed("top_k", "num_beams"):
        raise UserError(f"{unused[0]} is for causal models, and {args.model} is a diffusion one.")
    loaded = sampler.load_sampler(args, tokenizer, parallel.pick_device(float64=True), dtype)

    def write(prompts: list[Prompt], places: list[int], steps: int, show: _Show) -> list[str]:
        texts: dict[int, str] = {}
        # The longest first, so that a prompt that doesn't fit shows at once.
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row].input_ids))
        with _bar(len(prompts)) as bar:
            for rows in (order[start : start + args.batch_size] for start in range(0, len(order), args.batch_size)):
                batch = sampler.complete(
                    loaded, [prompts[row] for row in rows], steps, seeds=[(args.seed << 32) + places[r] for r in rows],
                    max_new_tokens=args.max_new_tokens, temperature=args.temperature or 0.0, top_p=args.top_p,
                    batch_size=args.batch_size, watch=_draw_draft if show and sys.stdout.isatty() else None,
                )  # fmt: skip
                texts.update(zip(rows, batch, strict=True))
                bar.update(len(rows))
        return [decoding.before_stop(texts[row], args.stop_strings) for row in range(len(prompts))]

    return write


def _bar(total: int) -> Any:
    return tqdm(total=total, unit="prompt", leave=False, disable=None if total > 1 and _rank() == 0 else True)


def _draw_draft(step: int, steps: int, texts: list[str]) -> None:
    """The live view: draw the text as it now stands, and go back up so that whatever comes next replaces it."""
    columns, rows = shutil.get_terminal_size()
    lines = [f"[step {step}/{steps}]", *textwrap.wrap(_printable(texts[0]), max(columns - 1, 1))][: max(rows - 1, 1)]
    # Wrapping is off meanwhile: a line of wide characters would otherwise take more rows than were counted.
    print("\033[J\033[?7l" + "\n".join(lines) + f"\n\033[?7h\033[{len(lines)}A", end="", flush=True)


def _printable(text: str) -> str:
    """On a terminal, a model's control characters are shown and not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text) if sys.stdout.isatty() else text


def _answer(write: _Writer, prompt: Prompt, place: int, steps: int | None) -> str:
    """Complete one prompt, printing the text as it comes."""
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        print(_printable(text[len(shown) :]), end="", flush=True)
        shown = max(shown, text, key=len)

    try:
        [text] = write([prompt], [place], steps, show)
    finally:
        print("\033[J" if sys.stdout.isatty() else "", end="")  # the last draft
    show(text + "\n")
    return text


def _chat(args: Args, tokenizer: Any, write: _Writer, steps: int | None) -> None:
    typing = sys.stdin.isatty()
    if typing:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print("Type a message. /new forgets the conversation, Ctrl-C stops a reply, and /quit or Ctrl-D leaves.")
    history: list[Record] = []
    remembers = _render(args, tokenizer, [], "?") == render_prompt(args, tokenizer, _messages(args, [], "?"))
    if not remembers:
        cli.notice("This model continues plain text, so each line stands alone. --template makes it a conversation.")
    for turn in itertools.count():
        try:
            text = input("> " if typing else "")
        except EOFError:
            return
        if text.strip() == "/quit":
            return
        if text.strip() == "/new":
            history = []
        elif text.strip():
            try:
                reply = _answer(write, _render(args, tokenizer, history, text), turn, steps)
                if remembers:
                    history += [{"role": "user", "content": text}, {"role": "assistant", "content": reply.strip()}]
            except KeyboardInterrupt:
                print("\n[stopped, and left out of the conversation]")
            except UserError as error:
                if not (typing and history):
                    raise
                cli.notice(f"{error} /new starts a new conversation.")


def _messages(args: Args, history: list[Record], text: str) -> list[Record]:
    system = [] if args.system_prompt is None else [{"role": "system", "content": args.system_prompt}]
    return [*system, *history, {"role": "user", "content": text}]


def _render(args: Args, tokenizer: Any, history: list[Record], text: str) -> Prompt:
    """A lone text goes as a string, which a model that was trained on plain text continues."""
    messages = _messages(args, history, text)
    return render_prompt(args, tokenizer, messages if len(messages) > 1 else text)


def _share(write: _Writer, prompts: list[Prompt], steps: int | None) -> list[str]:
    """Each process completes every nth prompt, and all get all the completions, in input order."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    places = list(range(_rank(), len(prompts), world))
    parts = [write([prompts[place] for place in places], places, steps, None)] * world
    if world > 1:
        dist.all_gather_object(parts, parts[0])
    return [parts[place % world][place // world] for place in range(len(prompts))]


def _rank() -> int:
    return int(os.environ.get("RANK", "0"))


def _to_record(prompt: Prompt, completion: str, steps: int | None) -> Record:
    record: Record = {"prompt": prompt.text, "completion": completion}
    record |= {"references": prompt.references} if prompt.references else {}
    return record | ({"diffusion_steps": steps} if steps else {})


def _score_records(args: Args, records: list[Record], tokenizer: Any, device: torch.device) -> Scores:
    scores = {}
    for steps in dict.fromkeys(record.get("diffusion_steps") for record in records):
        chosen = [record for record in records if record.get("diffusion_steps") == steps]
        prompts, texts, references = (
            [r.get(key, []) for r in chosen] for key in ("prompt", "completion", "references")
        )
        scores[steps] = metrics.score(args.metrics, prompts, texts, references, tokenizer, args, device)
    return scores


def _generate(args: Args, tokenizer: Any, device: torch.device) -> tuple[list[Record], Scores]:
    """The output file's records, and the seconds that each number of diffusion steps took. A chat leaves none."""
    diffusion = sampler.is_diffusion(vocabulary.load_config(args))
    counts: list[Any] = list(dict.fromkeys(args.num_inference_diffusion_steps)) if diffusion else [None]
    prompts = [] if args.prompt is None else [_render(args, tokenizer, [], args.prompt)]
    if args.data:
        prompts = load_prompts(args, tokenizer)[: args.max_predict_samples]
    elif not prompts and len(counts) > 1:
        raise UserError("A chat takes one value of --num_inference_diffusion_steps.")
    metrics.check_metrics(args.metrics, all(prompt.references for prompt in prompts))
    dtype = parallel.pick_dtype(args.precision, device)
    write = _load_diffusion(args, tokenizer, dtype) if diffusion else _load_causal(args, tokenizer, device, dtype)
    if not args.has_input:
        _chat(args, tokenizer, write, counts[0])
        return [], {}
    texts, times = {}, {}
    for steps in counts:
        started = time.perf_counter()
        if not args.data and len(counts) > 1:
            print(f"[{steps} step(s)]")
        texts[steps] = _share(write, prompts, steps) if args.data else [_answer(write, prompts[0], 0, steps)]
        times[steps] = {"seconds": time.perf_counter() - started}
    return [_to_record(prompt, texts[n][place], n) for place, prompt in enumerate(prompts) for n in counts], times


def main(args: Args) -> None:
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    path = Path(args.output_file) if args.output_file else None
    device = parallel.pick_device()
    several = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if several and not args.data:
        raise UserError("Several processes need --data to share. Run this with plain python.")
    times: Scores = {}
    if path and args.rescores:
        records = outputs.read_records(path)
        tokenizer = vocabulary.load_tokenizer(args) if needs_tokenizer(args.metrics) else None
    else:
        if path:
            outputs.check_output(path, args, args.overwrite_output_file)
        tokenizer = vocabulary.load_tokenizer(args)
        if several:  # only text is exchanged, at the end, and one process may finish long before another
            dist.init_process_group("gloo", timeout=datetime.timedelta(days=7))
        records, times = _generate(args, tokenizer, device)
        if several:
            dist.destroy_process_group()
        if _rank() > 0:
            return
        if path:
            outputs.write_records(path, records)  # before scoring, which may fail
        elif args.data:
            for record in records:
                steps = f"[{record['diffusion_steps']} step(s)] " if len(times) > 1 else ""
                print(_printable(f"> {record['prompt']}\n{steps}{record['completion']}\n"))
    if args.metrics or len(times) > 1:
        scores = {n: times.get(n, {}) | row for n, row in _score_records(args, records, tokenizer, device).items()}
        print(outputs.table(scores))
        if path:
            outputs.save_scores(path, scores)


if __name__ == "__main__":
    cli.run(main, Args)
