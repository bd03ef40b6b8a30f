"""Records for an environment or an agent, which reads their columns and may write the prompt."""

import dataclasses
import json

from packtrain.data import image_records
from packtrain.data.chat_formats import CHATS, Message
from packtrain.data.columns import make_chat
from packtrain.data.image_files import BadImageFile, looks_like_image
from packtrain.data.items import Chat, Item, Text
from packtrain.data.prompt_rendering import Prompt, PromptRenderer, prompt_from_item
from packtrain.data.records import BadRecord, Fields, Json
from packtrain.data.templates import Tools
from packtrain.flags.data import RecordArguments
from packtrain.flags.episodes import EpisodeArguments


def applies(args: RecordArguments) -> bool:
    """Whether the records go to an environment or an agent."""
    return isinstance(args, EpisodeArguments) and bool(args.environment_factory or args.agent)


def states_prompt(args: RecordArguments, columns: dict[str, Json]) -> bool:
    """Whether a record says which column is its prompt, so that none had to be guessed."""
    is_named = args.text_column or args.prompt_column or args.messages_column or args.source_lang
    return bool(is_named or Fields(columns).get("prompt", *CHATS))


def as_key(prompt: Prompt) -> str:
    """What tells a record from others. Many have one prompt, or none."""
    columns = {name: value for name, value in prompt.columns.items() if name != "split"}
    return json.dumps(columns or prompt.text, sort_keys=True, default=str)


def read(
    record: Json,
    columns: dict[str, Json],
    where: str,
    renderer: PromptRenderer,
    tools: Tools,
    notes: set[str],
) -> list[Prompt]:
    """A record's prompts, as conversations. One that has none gets a blank message of the user."""
    try:
        items = renderer.items_of(record, where, notes)
    except BadRecord as bad:
        is_about_images = isinstance(bad, BadImageFile)
        if is_about_images or not isinstance(record, dict) or states_prompt(renderer.args, columns):
            raise
        items = [_without_text(Fields(columns), where, renderer)]
    chats = [_as_chat(item, renderer) for item in items]
    return [_prompt_of(chat, where, renderer, tools, notes) for chat in chats]


def _without_text(fields: Fields, where: str, renderer: PromptRenderer) -> Item:
    """The chat of a record that has no prompt. Its images are shown all the same."""
    reader = renderer.images
    chat: Item = make_chat(fields, [_from_user("")], renderer.args)
    listed = image_records.read_column(fields, [], reader)
    # For an environment, an "image" may well be a container's.
    if listed and looks_like_image(listed) and reader.available:
        chat = image_records.attach(chat, listed, reader, where)
    image_records.refuse_other_column(fields, [chat], reader)
    return chat


def _from_user(text: str) -> Message:
    return {"role": "user", "content": text}


def _as_chat(item: Item, renderer: PromptRenderer) -> Chat:
    if isinstance(item, Text):
        item = Chat([_from_user(item.text)], raw=True, references=item.references)
    if not isinstance(item, Chat):
        raise BadRecord("it holds tokens, and an episode is a conversation")
    if item.messages[-1]["role"] == "system":
        item = dataclasses.replace(item, messages=[*item.messages, _from_user("")])
    is_rendered = item.raw and renderer.template.leaves_as_it_is(item)
    return item if is_rendered else dataclasses.replace(item, raw=False, of_columns=False)


def _prompt_of(
    chat: Chat, where: str, renderer: PromptRenderer, tools: Tools, notes: set[str]
) -> Prompt:
    if any(message["content"].strip() for message in chat.messages):
        return prompt_from_item(chat, where, renderer, tools, notes)
    blank = Chat([_from_user("")], chat.tools or list(tools))
    prompt = renderer.render(blank, joined=False, notes=notes)
    prompt.references = chat.references
    return prompt
