"""Where a prompt's images lie, and what they mean for its positions and its reply.

A prompt has an image as the ids that data/images.py gives it. So the pages tell images apart as
they do any tokens, and only a forward pass needs to know more.
"""

import functools
from typing import NamedTuple

import numpy as np

from packtrain.data import images
from packtrain.model.vision import Vision


class Span(NamedTuple):
    """An image, from its first token to its last. A family may put text between its tiles."""

    image: images.Image
    start: int
    stop: int


class PromptImages:
    """The images of one prompt, which live at least as long as this does.

    Keys are never computed or reused up to the middle of an image. Its tokens may see those that
    follow, as Gemma's do, and the tower would have to encode it once for each part.
    """

    def __init__(self, prompt: np.ndarray, vision: Vision) -> None:
        self.spans = _spans(prompt)
        self.processor = self.spans[0].image.processor
        self.processor.fit_config(vision.model.config)  # --max_pixels may have changed its tiles
        self.banned_ids = vision.banned_ids  # of the reply
        self.is_requested = False  # whether workers have been asked to decode them
        self._prompt = prompt
        self._vision = vision

    @property
    def is_last(self) -> bool:
        """Whether the prompt ends in an image's token."""
        return self.spans[-1].stop == len(self._prompt)

    def cut_before(self, place: int) -> int:
        """The last place, up to this one, that is not inside an image."""
        return next((one.start for one in self.spans if one.start < place < one.stop), place)

    def cut_after(self, place: int) -> int:
        """The first place, from this one on, that is not inside an image."""
        return next((one.stop for one in self.spans if one.start < place < one.stop), place)

    def decode_ahead(self, start: int) -> None:
        """Have workers decode the images from this place on, unless their features are kept."""
        self.is_requested = True
        self._vision.decode_ahead(self._prompt[start:])

    @functools.cached_property
    def _positions(self) -> np.ndarray | None:
        return self._vision.positions(self._prompt)

    @functools.cached_property
    def shift(self) -> int:
        """A reply token's rotary position, less its place. An image may take fewer than it has."""
        if self._positions is None:
            return 0
        return int(self._positions.max()) + 1 - len(self._prompt)

    def positions(self, start: int, stop: int) -> np.ndarray:
        """The rotary positions (axes, stop - start) of these places in the prompt and the reply."""
        if self._positions is None:
            return np.arange(start, stop)[None]
        in_reply = np.arange(max(start, len(self._prompt)), stop) + self.shift
        on_all_axes = np.tile(in_reply, (len(self._positions), 1))
        return np.concatenate([self._positions[:, start:stop], on_all_axes], axis=1)


def _spans(prompt: np.ndarray) -> list[Span]:
    """Raises ValueError unless the prompt has each of its images whole."""
    places = np.flatnonzero(images.is_image(prompt))
    spans = []
    while len(places):
        try:
            image = images.find(prompt[places[0]])
        except LookupError as error:
            raise ValueError(str(error)) from None
        own, places = np.split(places, [image.rows])
        if not np.array_equal(prompt[own], image.row_ids):
            raise ValueError(f"a prompt must have all the tokens of {image}, in order")
        spans.append(Span(image, int(own[0]), int(own[-1]) + 1))
    return spans
