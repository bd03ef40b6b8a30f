"""The files that the jobs read. Their text is Python's own help, which every machine has."""

import gzip
import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import numpy as np
import peft
import torch
import transformers

from packtrain import console
from packtrain.model import lora

Record = Mapping[str, object]
IMAGE_SIDE = 512


@dataclass
class Inputs:
    """Writes seeded records, images and models into a folder."""

    folder: Path
    model: str
    encoder: str
    vision_model: str
    seed: int

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._words = [word for topic in topics.values() for word in topic.split()]
        self._words = [word for word in self._words if any(map(str.isalpha, word))]

    # ------------------------------------------------------------ records

    def text(self, median_words: int) -> str:
        """A passage. Its length is log-normal, as that of real messages is."""
        length = 1 + int(median_words * min(self._random.lognormvariate(0, 0.5), 3))
        start = self._random.randrange(len(self._words) - length)
        return " ".join(self._words[start : start + length])

    def question(self) -> dict[str, str]:
        return {"role": "user", "content": f"Explain this at length: {self.text(20)}"}

    def answer(self) -> dict[str, str]:
        return {"role": "assistant", "content": self.text(40)}

    def chats(self, count: int, exchanges: int = 1) -> list[Record]:
        chats: list[Record] = []
        for _ in range(count):
            messages = []
            for _ in range(exchanges):
                messages += [self.question(), self.answer()]
            chats.append({"messages": messages})
        return chats

    def prompts(self, count: int) -> list[Record]:
        return [{"prompt": [self.question()]} for _ in range(count)]

    def documents(self, count: int) -> list[Record]:
        return [{"text": self.text(90)} for _ in range(count)]

    def pairs(self, count: int) -> list[Record]:
        return [
            {"prompt": [self.question()], "chosen": [self.answer()], "rejected": [self.answer()]}
            for _ in range(count)
        ]

    def labelled(self, count: int) -> list[Record]:
        return [{"text": self.text(40), "label": index % 2} for index in range(count)]

    def completions(self, count: int) -> list[Record]:
        """Lines as generate.py writes them."""
        return [
            {"prompt": self.text(20), "completion": self.text(40), "references": [self.text(40)]}
            for _ in range(count)
        ]

    def image_questions(self, count: int) -> list[Record]:
        """Two questions on each image."""
        images = [self.image(number) for number in range((count + 1) // 2)]
        return [
            {
                "images": [images[index // 2]],
                "prompt": [{"role": "user", "content": self.text(10)}],
                "completion": [{"role": "assistant", "content": self.text(10)}],
            }
            for index in range(count)
        ]

    def image(self, number: int) -> str:
        """A picture of random squares."""
        pillow = console.require("PIL.Image", "images")
        pixels = np.random.default_rng([self.seed, number]).integers(0, 256, (16, 16, 3), np.uint8)
        path = self.folder / f"{number}.png"
        pillow.fromarray(pixels).resize((IMAGE_SIDE, IMAGE_SIDE)).save(path)
        return str(path)

    # ------------------------------------------------------------ files

    def file(self, records: Sequence[Record], container: str = "jsonl") -> str:
        """Save the records in a kind of file, which is named by its suffix."""
        path = self.folder / f"records.{container}"
        lines = "".join(json.dumps(record) + "\n" for record in records)
        if container == "jsonl":
            path.write_text(lines)
        elif container == "jsonl.gz":
            path.write_bytes(gzip.compress(lines.encode(), compresslevel=1))
        elif container == "json":
            path.write_text(json.dumps(records, indent=2))
        elif container == "txt":
            path.write_text("".join(f"{record['text']}\n" for record in records), encoding="utf-8")
        elif container == "csv":
            datasets.Dataset.from_list(records).to_csv(path)
        elif container == "parquet":
            datasets.Dataset.from_list(records).to_parquet(path)
        else:
            datasets.Dataset.from_list(records).save_to_disk(path)
        return str(path)

    # ------------------------------------------------------------ models

    def classifier(self) -> str:
        """The encoder, with a random head for two classes."""
        torch.manual_seed(self.seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            self.encoder, use_safetensors=True
        )
        return self._saved(model, self.encoder, "classifier")

    def adapter(self, layers: int) -> str:
        """A random LoRA adapter on a base with that many of the model's kind of layers."""
        torch.manual_seed(self.seed)
        config = transformers.AutoConfig.from_pretrained(self.model, num_hidden_layers=layers)
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        base_folder = self._saved(base, self.model, "base")
        adapter = peft.LoraConfig(
            task_type="CAUSAL_LM", r=16, target_modules="all-linear", init_lora_weights=False
        )
        return self._saved(lora.wrap(base, adapter, base_folder), self.model, "adapter")

    def _saved(self, model: "transformers.PreTrainedModel", tokenizer_of: str, name: str) -> str:
        folder = str(self.folder / name)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(tokenizer_of).save_pretrained(folder)
        return folder
