"""A second model, such as a teacher or a reference, which is run but never trained or saved."""

from transformers import PreTrainedTokenizerBase

from packtrain import console
from packtrain.data import image_processors, images
from packtrain.data.sources import Data
from packtrain.flags.specs import ModelSource, TuningSpec
from packtrain.model import configs, kinds, loading, losses, tokenization, vision


class Frozen(losses.WithoutDropout):
    """The model that a flag names. It must read the data's tokens as --model does."""

    def __init__(
        self,
        flag: str,
        source: ModelSource,
        run_tokenizer: PreTrainedTokenizerBase,
        *,
        seed: int,
        with_weights: bool,
        remedy: str = "",
    ) -> None:
        """`remedy` ends the errors about a vocabulary that does not fit."""
        try:
            config = configs.load_config(source)
            self.tokenizer = tokenization.load_tokenizer(source)
        except console.UserError as error:
            raise console.UserError(str(error).replace("--model ", f"--{flag} ")) from error
        self.source = source
        self.name = f"--{flag} {source.name}"
        self.remedy = remedy or "Use one with the same."
        kinds.check_causal(source, config, f"--{flag}")

        # Only tokens that were added to --model's tokenizer may differ.
        lacking = run_tokenizer.get_vocab().items() - self.tokenizer.get_vocab().items()
        differing_ids = {token_id for _, token_id in lacking}
        if differing_ids - run_tokenizer.added_tokens_decoder.keys():
            raise self.vocabulary_error()
        # The ids below this mean the same to both models.
        self.shared_tokens = min(differing_ids, default=len(run_tokenizer))

        tuning = TuningSpec(eval_only=True, seed=seed)
        model = loading.load_model(
            source, tuning, config, self.tokenizer, with_weights=with_weights
        )
        super().__init__(model.requires_grad_(False))

    def vocabulary_error(self, detail: str = "") -> console.UserError:
        return console.UserError(
            f"{self.name} has another vocabulary than --model{detail}. {self.remedy}"
        )

    def check_no_larger(self) -> None:
        """Refuse a vocabulary that has more ordinary tokens than --model's."""
        own_ids = set(range(self.shared_tokens, len(self.tokenizer)))
        if own_ids - self.tokenizer.added_tokens_decoder.keys():
            raise console.UserError(
                f"{self.name} has a larger vocabulary than --model. {self.remedy}"
            )

    def check(self, data: Data) -> None:
        """Refuse rows that are too long for this model, or that hold a token which it lacks."""
        limit = configs.position_limit(self.bare.config)
        if limit and limit < data.max_seq_length:
            raise console.UserError(
                f"{self.name} has only {limit} positions. Lower --max_seq_length to that."
            )
        if self.shared_tokens >= len(data.tokenizer):
            return
        for rows in data.splits.values():
            highest = max(int(images.plain_ids(row["input_ids"]).max()) for row in rows)
            if highest >= self.shared_tokens:
                token = data.tokenizer.decode([highest])
                raise self.vocabulary_error(
                    f": the data has {token!r}, which is past the tokens that they share"
                )

    def check_images(self, data: Data) -> None:
        """Refuse a model that can't take images as --model's processor prepares them."""
        processor = data.processor
        if not processor:
            return
        vision.check_takes_images(self.bare.config)
        own = image_processors.open_processor(self.source, processor.max_pixels)
        if (own.identity, own.image_token_id) != (processor.identity, processor.image_token_id):
            raise console.UserError(
                f"{self.name} prepares images differently from --model. Use one with the same "
                "processor, and if either was trained with --max_pixels, give that again."
            )
        processor.fit_config(self.bare.config)
