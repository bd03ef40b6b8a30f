"""Finish a classifier's data: give it its labels, and say how the model must be given its input."""

import copy

import numpy as np

from packtrain import console
from packtrain.data.cache_building import Report
from packtrain.data.labelled_examples import Labelling, Task
from packtrain.data.labelled_records import SAVED_COLUMNS
from packtrain.data.labels import Labels
from packtrain.data.opened_data import Data

_CLASSES_SHOWN = 12


def adopt_labels(data: Data, report: Report, labelling: Labelling) -> None:
    """Take in what the cache found."""
    task = report["task"]
    assert task is not None
    data.labels = Labels(task["problem_type"], tuple(task["names"]))
    data.label_sets = np.zeros((len(task["sets"]), data.labels.outputs), dtype=bool)
    for place, members in enumerate(task["sets"]):
        data.label_sets[place, members] = True
    data.longest_record = report["longest"]
    data.max_seq_length = min(labelling.limit, max(data.max_seq_length, report["longest"]))
    _say_task(task)

    encoder = labelling.encoder
    args = encoder.args
    data.prompts = encoder.format_to_save(report["kinds"])
    if task["columns"]:
        data.prompts.options[SAVED_COLUMNS] = task["columns"]
    if "chat" in report["kinds"]:
        data.template = encoder.template.source_to_save(report["notes"], args.system_prompt)

    # With this option, other programs keep a spelled control token as text too. It would do that
    # to a template's tokens as well, so it is for a tokenizer that has none.
    keeps_text = args.split_special_tokens and not (data.template or data.tokenizer.chat_template)
    data.tokenizer = copy.copy(data.tokenizer)
    data.tokenizer.split_special_tokens = keeps_text
    data.tokenizer.init_kwargs = data.tokenizer.init_kwargs | {"split_special_tokens": keeps_text}


def _say_task(task: Task) -> None:
    classes = list(zip(task["names"], task["counts"], strict=True))
    shown = [f"{name} ({count:,})" for name, count in classes[:_CLASSES_SHOWN]]
    if len(classes) > _CLASSES_SHOWN:
        shown.append(f"and {len(classes) - _CLASSES_SHOWN:,} more")
    console.say(f"task: {task['problem_type']}{': ' * bool(shown)}{', '.join(shown)}")
    unseen = [name for name, count in classes if not count]
    if unseen and len(unseen) < len(classes):
        console.notice(f"no training example has the label {' or '.join(unseen)[:300]}.")
