"""From the host's lists of tokens and pages to the tensors of one forward pass."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from packtrain import patches
from packtrain.data import images
from packtrain.data.batches import to_device
from packtrain.inference.sampler import paged_attention
from packtrain.inference.sampler.generations import Generation
from packtrain.inference.sampler.kv_cache import BLANK_PAGE, SCRATCH_PAGE, KvCache, upload
from packtrain.inference.sampler.paged_attention import Decode, Prefill
from packtrain.model.vision import Vision


@dataclass
class Piece:
    """The next tokens of one generation, up to position `stop`, whose keys a prefill computes."""

    generation: Generation
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def tokens(self) -> np.ndarray:
        return self.generation.tokens()[self.start : self.stop]

    def rotary_positions(self) -> np.ndarray:
        """(axes, length). Most have one axis, which is their places."""
        if self.generation.images:
            return self.generation.images.positions(self.start, self.stop)
        return np.arange(self.start, self.stop)[None]


def prefill(pieces: list[Piece], cache: KvCache, dtype: torch.dtype, kernel: str) -> Prefill:
    """Lay the pieces end to end."""
    size = cache.page_size
    tile = paged_attention.TILE
    tokens, positions, pages = [], [], []
    key_pages: list[int] = []
    key_index, query_index, output_index = [], [], []
    lengths = patches.Lengths([], [])
    first_token = first_query = 0
    for piece in pieces:
        own = np.arange(piece.start, piece.stop)
        tokens.append(piece.tokens())
        positions.append(own)
        pages.append(np.array(piece.generation.pages)[own // size])

        padded_start = piece.start // tile * tile
        padded_stop = math.ceil(piece.stop / tile) * tile
        key_index.append(len(key_pages) * size + np.arange(padded_stop))
        key_pages += piece.generation.pages[: math.ceil(padded_stop / size)]
        # The padding repeats the first and the last query, and its results are not used.
        padded = np.arange(padded_start, padded_stop).clip(piece.start, piece.stop - 1)
        query_index.append(first_token + padded - piece.start)
        output_index.append(first_query + own - padded_start)
        lengths.queries.append(len(padded))
        lengths.keys.append(padded_stop)
        first_token += len(piece)
        first_query += len(padded)

    def joined(parts: list[np.ndarray]) -> torch.Tensor:
        return upload(np.concatenate(parts), cache.device)

    return Prefill(
        tokens=joined(tokens),
        positions=joined(positions),
        pages=joined(pages),
        offsets=joined(positions) % size,
        key_pages=upload(key_pages, cache.device),
        key_index=joined(key_index),
        query_index=joined(query_index),
        output_index=joined(output_index),
        lengths=lengths,
        cu_q=upload(np.cumsum([0, *lengths.queries]), cache.device, np.int32),
        cu_k=upload(np.cumsum([0, *lengths.keys]), cache.device, np.int32),
        dtype=dtype,
        kernel=kernel,
    )


def with_images(plain: Prefill, pieces: list[Piece], vision: Vision) -> Prefill:
    """The pass of these pieces, with the features, positions and attention of their images."""
    device = plain.tokens.device
    rotary = _rotary_positions(pieces, device)
    in_block = _image_queries(pieces, plain.lengths)
    move = functools.partial(to_device, device=device)
    two_way = {
        window: patches.two_way_spans(in_block, plain.lengths, window, move)
        for window in vision.two_way.values()
    }
    inputs = vision.lent_inputs(np.concatenate([piece.tokens() for piece in pieces]))
    return replace(plain, lent=inputs, rotary=rotary, two_way=two_way)


def _rotary_positions(pieces: list[Piece], device: torch.device) -> torch.Tensor | None:
    """(axes, 1, T), or None where the positions are the places."""
    each = [piece.rotary_positions() for piece in pieces]
    axes = max(map(len, each))
    if axes == 1:
        return None
    parts = [np.broadcast_to(part, (axes, part.shape[1])) for part in each]
    return upload(np.concatenate(parts, axis=1), device)[:, None]


def _image_queries(pieces: list[Piece], lengths: patches.Lengths) -> np.ndarray:
    """Which of the queries are images' tokens. The padding is not."""
    masks = []
    for piece, queries in zip(pieces, lengths.queries, strict=True):
        before = piece.start % paged_attention.TILE
        after = queries - before - len(piece)
        masks.append(np.pad(images.is_image(piece.tokens()), (before, after)))
    return np.concatenate(masks)


def count_reads(generations: list[Generation], rows: int) -> int:
    """The fewest reads of a decoding step that is padded to this many rows."""
    return sum(len(each.pages) for each in generations) + rows - len(generations)


def decode(
    generations: list[Generation], rows: int, reads: int, cache: KvCache, flash: bool
) -> Decode:
    """A step for each generation's newest token, padded to this many rows and reads."""
    padding = rows - len(generations)
    page_lists = [each.pages for each in generations] + [[SCRATCH_PAGE]] * padding
    # A row's reads are merged one after another, so the blank ones are spread over all rows.
    blanks, extra = divmod(reads - count_reads(generations, rows), rows)
    read_pages: list[int] = []
    first_reads = [0]
    for row, pages in enumerate(page_lists):
        read_pages += pages + [BLANK_PAGE] * (blanks + (row < extra))
        first_reads.append(len(read_pages))

    device = cache.device
    lengths = upload([each.length for each in generations] + [1] * padding, device)
    shifts = [each.images.shift if each.images else 0 for each in generations]
    return Decode(
        tokens=upload([each.last_token for each in generations] + [0] * padding, device),
        positions=lengths - 1,
        lengths=lengths,
        first_reads=upload(first_reads, device),
        read_rows=upload(np.arange(rows).repeat(np.diff(first_reads)), device),
        read_pages=upload(read_pages, device),
        page_size=cache.page_size,
        flash=flash,
        shifts=upload(shifts + [0] * padding, device),
    )
