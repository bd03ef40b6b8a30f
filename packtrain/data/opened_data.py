"""A run's data once it is open: its rows by split, and how the trained model must be prompted."""

import copy
import dataclasses
import itertools
from pathlib import Path

import numpy as np

from packtrain import console
from packtrain.data import images, templates
from packtrain.data.labels import MULTI_LABEL, SINGLE_LABEL, Labels
from packtrain.data.prompt_format import PromptFormat
from packtrain.data.rows import Rows
from packtrain.data.span_encoder import Encoder, Tokenizer
from packtrain.data.template_preludes import merge_templates
from packtrain.flags.data import DATA_FLAGS, IMAGE_FLAGS, PREFERENCE, DataArguments

# A manifest lists these flags only if they were given.
_LISTED_IF_GIVEN = (
    "extra_columns",
    "split_seed",
    "rejected_column",
    "chat_template_kwargs",
    "system_prompt",
    *IMAGE_FLAGS,
    "max_image_group",
)


@dataclasses.dataclass
class Data:
    """The rows of each split, with the tokenizer and template that made them."""

    tokenizer: Tokenizer
    # As asked; or more, if nothing was asked and some row is longer.
    max_seq_length: int
    splits: dict[str, Rows] = dataclasses.field(default_factory=dict)
    source_names: list[str] = dataclasses.field(default_factory=list)
    stop_token_ids: list[int] = dataclasses.field(default_factory=list)
    template: str | None = None  # the Jinja text that conversations were rendered with
    # None for pre-tokenized data, which says nothing of how it was rendered.
    prompts: PromptFormat | None = None
    template_name: str = dataclasses.field(default="", kw_only=True)  # for the start-up summary
    # Ground truths that differ from the trained reply, by source and example id, for --metrics.
    answers: dict[tuple[int, int], list[str]] = dataclasses.field(
        default_factory=dict, kw_only=True
    )
    # In a classifier's data, each row is one record: an example, or a pair.
    labels: Labels | None = dataclasses.field(default=None, kw_only=True)
    longest_record: int = dataclasses.field(default=0, kw_only=True)  # tokens, of both sides
    # With several labels to an example, its `label` chooses a row of these: (sets, outputs).
    label_sets: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    # The image with the most tokens, if there are any images.
    largest_image: images.Image | None = dataclasses.field(default=None, kw_only=True)

    @property
    def processor(self) -> images.Processor | None:
        """The model's processor, if the data has images."""
        return self.largest_image.processor if self.largest_image else None

    def note_image(self, image: images.Image) -> None:
        """Take in that the data has this image."""
        if not self.largest_image or image.rows > self.largest_image.rows:
            self.largest_image = image

    def targets(self, values: np.ndarray) -> np.ndarray:
        """From examples' `label` (E,) to classes (E,), numbers (E,) or 0 and 1 (E, outputs)."""
        assert self.labels is not None and self.label_sets is not None
        if self.labels.problem_type == MULTI_LABEL:
            return self.label_sets[values.astype(np.int64)].astype(np.float32)
        return values.astype(np.int64 if self.labels.problem_type == SINGLE_LABEL else np.float32)

    @property
    def examples(self) -> dict[str, int]:
        """The number of examples in each split."""
        return {split: rows.examples for split, rows in self.splits.items()}

    @property
    def tokens(self) -> dict[str, int]:
        """The number of tokens in each split."""
        return {split: rows.tokens for split, rows in self.splits.items()}

    @property
    def fingerprint(self) -> str:
        """A hash of the training rows, by which a resumed run knows that they are the same."""
        return self.splits["train"].digest if "train" in self.splits else ""

    @property
    def has_prompts(self) -> bool:
        """Whether any token is left out of the loss."""
        return any(rows.supervised < rows.tokens for rows in self.splits.values())

    def format_example(self, ids: np.ndarray, labels: np.ndarray) -> str:
        """An example's text, with its supervised parts between ⟦ and ⟧.

        Text that only spells an added token, and is not that token, stands between « and ».
        An image is shown by its name, size and tokens.
        """
        added = self.tokenizer.added_tokens_decoder
        spellings = [token.content for token in added.values() if token.content.strip()]
        spelled = templates.any_of(spellings)
        shown = _without_insides_of_images(ids)
        tokens = zip(ids[shown].tolist(), labels[shown].tolist(), strict=True)
        runs = itertools.groupby(
            tokens, key=lambda pair: (pair[1] != -100, pair[0] in added, images.is_image(pair[0]))
        )

        parts = []
        context: list[int] = []
        in_brackets = False
        for (supervised, is_added, is_image), pairs in runs:
            if supervised != in_brackets:
                parts.append("⟦" if supervised else "⟧")
                in_brackets = supervised
            run = [token for token, _ in pairs]
            if is_image:
                parts += [_describe_image(images.find(token)) for token in run]
                continue
            text = self._decode_after(context, run)
            parts.append(text if is_added else spelled.sub(r"«\g<0>»", text))
            context = run[-4:]
        if in_brackets:
            parts.append("⟧")
        return "".join(parts)

    def _decode_after(self, context: list[int], ids: list[int]) -> str:
        """Decode in context, since SentencePiece drops a space from the start of a text."""
        before, text = self.tokenizer.batch_decode([context, context + ids])
        return text.removeprefix(before) if text.startswith(before) else self.tokenizer.decode(ids)

    def save_tokenizer(self, folder: str | Path) -> None:
        """Save the tokenizer with the template and prompt format of training."""
        tokenizer = copy.copy(templates.with_template(self.tokenizer, self.template))
        tokenizer.init_kwargs = dict(tokenizer.init_kwargs)  # a deep copy would be slow
        if self.prompts:
            tokenizer.init_kwargs["packtrain"] = dataclasses.asdict(self.prompts)
        tokenizer.save_pretrained(folder)

    def about(self, args: DataArguments) -> dict[str, object]:
        """What a packed folder's manifest says, beside its counts."""
        options: dict[str, object] = {"seed": args.seed}
        for name in DATA_FLAGS:
            if name not in _LISTED_IF_GIVEN or args.changed(name):
                options[name] = getattr(args, name)
        about: dict[str, object] = {
            "sources": self.source_names,
            "template": self.template,
            "stop_token_ids": self.stop_token_ids,
            "prompts": dataclasses.asdict(self.prompts) if self.prompts else None,
            "max_seq_length": self.max_seq_length,
            "options": options,
        }
        if self.answers:
            about["answers"] = [[*key, answers] for key, answers in self.answers.items()]
        if args.reads_preferences:
            about[PREFERENCE] = True
        if self.processor:
            settings = {"processor": self.processor.identity}
            about["images"] = settings | {"max_pixels": self.processor.max_pixels}
        return about


def _without_insides_of_images(ids: np.ndarray) -> np.ndarray:
    """Mark all but what follows an image's first token in it, such as the markup of its tiles."""
    shown = ~images.is_image(ids)
    for first_id in images.first_ids(ids):
        image = images.find(first_id)
        starts = np.flatnonzero(ids == first_id)
        ends = np.flatnonzero(ids == first_id + image.rows - 1)
        if len(image.files) == 1:  # between several, there may be text
            for start, end in zip(starts, ends, strict=False):
                shown[start:end] = False
        shown[starts] = True
    return shown


def _describe_image(image: images.Image) -> str:
    files = []
    for file in image.files:
        width, height = file.size
        files.append(f"{Path(file.name).name or 'image'}, {width} × {height}")
    return f"[{'; '.join(files)}: {console.counted(image.rows, 'token')}]"


def adopt_format(
    data: Data,
    template: str | None,
    prompts: PromptFormat | None,
    stop_ids: list[int],
    old_reading: bool,
) -> None:
    """Take in how one source was rendered.

    The first source with conversations decides how the trained model is prompted.
    """
    is_chat_model = templates.is_chat_model(data.tokenizer)
    if template and prompts and is_chat_model and _joins(template, data.tokenizer):
        # The model keeps its own template, and its format says that prompts are continued.
        options = dict(prompts.options)
        if prompts.template_pairs:  # other columns than prompt and completion were joined too
            options["template"] = "none"
        template = None
        prompts = PromptFormat(continuation=True, options=options)
        stop_ids = templates.own_template(data.tokenizer).stop_token_ids()
    data.stop_token_ids = list(dict.fromkeys([*data.stop_token_ids, *stop_ids]))

    if (
        template
        and data.template
        and _joins(template, data.tokenizer) != _joins(data.template, data.tokenizer)
    ):
        # As in one file of both, chats get the template, and prompts with completions are joined.
        if _joins(template, data.tokenizer):
            template, prompts = data.template, data.prompts
        data.template = None
        prompts = prompts and dataclasses.replace(prompts, template_pairs=False)
    if template:
        # Templates may differ in their preludes. Merging also puts old ones in today's words.
        merged = merge_templates(data.template or template, template)
        if merged is None and not old_reading:
            raise console.UserError(
                "The sources were rendered with different templates, and the model can be saved "
                "with only one. Pack them with the same --template, --system_prompt and "
                "--chat_template_kwargs."
            )
        if merged is None:
            return
        template = merged
    if template or not (data.template or data.prompts):
        data.template = template
        data.prompts = prompts


def settle_template(data: Data, args: DataArguments) -> None:
    """Name the template, and give it to the tokenizer, which reads replies back with it."""
    data.template_name = _describe_template(data, args.template)
    data.tokenizer = templates.with_template(data.tokenizer, data.template)


def _describe_template(data: Data, flag: str) -> str:
    if not data.template or _joins(data.template, data.tokenizer):
        return "none (the text is used as it is)" if data.prompts else "none (pre-tokenized)"
    if flag not in ("auto", "chat"):
        return flag
    if data.labels and not data.tokenizer.chat_template:
        return "each message after its role (the model has none)"
    if data.template.endswith(templates.own_template(data.tokenizer).source):
        return "the model's own" if data.tokenizer.chat_template else "alpaca (the model has none)"
    return "the one that the data was packed with"


def _joins(template: str, tokenizer: Tokenizer) -> bool:
    """Whether this is the template `none`, which joins texts without markup."""
    return template.endswith(templates.template_source("none", Encoder(tokenizer)))
