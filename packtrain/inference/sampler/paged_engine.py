"""The fast engine: continuous batching over a paged KV cache, on a stock model.

A step does two things.

1. Prefill. Waiting requests get the free slots, with the longest prefix that the cache has of
   them. The rest of their prompts run packed, a limited number of tokens at a time. A prompt's last
   token is left to its first decoding step, which gives the logits to draw from. An image is
   encoded in the pass that computes its tokens, and is never parted.
2. Decode. A forward pass runs each reply's newest token, and the next one is drawn. On a GPU, the
   host takes several such steps before it waits to see which replies have ended.

Pages are taken as tokens need them. When there are none left, the newest request goes back to
wait, and later carries on where it was.

The engine takes it on trust that it is exact for the model. engine_trial.py checks that first.
"""

import contextlib
import itertools
from collections.abc import Callable

import numpy as np
import torch

from packtrain import console
from packtrain.inference.sampler import passes
from packtrain.inference.sampler.drawer import Drawer, score_tokens
from packtrain.inference.sampler.engine import Engine
from packtrain.inference.sampler.fast_steps import FastSteps
from packtrain.inference.sampler.generations import Generation
from packtrain.inference.sampler.kv_cache import RESERVED_PAGES, upload
from packtrain.inference.sampler.paged_attention import Decode
from packtrain.inference.sampler.pages import Match, Pages
from packtrain.inference.sampler.passes import Piece
from packtrain.inference.sampler.replies import NOT_FINITE, Options, Request
from packtrain.model import vision

# The tokens of one prefill. Where they are scored there are fewer, since each has its logits.
_PREFILL_TOKENS = {"cpu": 1024, "gpu": 8192}
_SCORED_SHARE = 4
_STEPS_TO_LOOK = 16  # on a GPU, where a look makes the host wait
# A hybrid keeps a whole state to share a prefix, which fewer tokens than this don't repay.
_WORTH_A_STATE = 32
_WAITING_TO_DECODE = 8  # the requests in line whose images are decoded before they have a slot
# One for each kind of draw that is compiled.
_WARM_UP_OPTIONS = [Options(), Options(temperature=1.0), Options(temperature=1.0, top_p=0.9)]


class PagedEngine(Engine):
    """The engine for a model that `steps.paged` has fitted out.

    Between steps, `as_stock` gives a context in which stock code can run the model.
    """

    def __init__(
        self,
        steps: FastSteps,
        pages: Pages,
        batch_size: int,
        attention: str,
        as_stock: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self.steps = steps
        self.as_stock = as_stock
        self.paged = steps.paged
        self.mixers = self.paged.mixers
        self.pages = pages
        self.on_cpu = self.paged.device.type == "cpu" and not steps.static_shapes
        is_plain = attention == "stock" or (attention == "auto" and self.on_cpu)
        self.kernel = "sdpa" if is_plain else attention
        self.prefill_tokens = _PREFILL_TOKENS["cpu" if self.on_cpu else "gpu"]
        self.least_shared = _WORTH_A_STATE if self.mixers.exist else 1
        # Each running generation is in one of these. A place in the second is a row of the mixers.
        self.prefilling: list[Generation] = []
        self.decoding: list[Generation] = []
        # Gets each generation that has images, and says whether it has answered that itself.
        self.divert: Callable[[PagedEngine, Generation], bool] = lambda *_: False
        room = max(pages.max_pages - RESERVED_PAGES - 1, 1) * pages.cache.page_size
        super().__init__(self.paged.model, batch_size, room)

    def warm_up(self) -> None:
        if not self.steps.static_shapes:
            return
        # Each comes twice, since a lone row's draw is not compiled. The second look has a graph.
        for options in _WARM_UP_OPTIONS:
            for seed in range(2):
                self.submit(Request([0, 0], 2 * _STEPS_TO_LOOK, [seed], options))
            while not self.is_idle:
                self.step()
        self.pages.clear()

    def _check(self, generation: Generation) -> None:
        super()._check(generation)
        if generation.options.num_beams != 1:
            raise ValueError("this engine has no beam search, which `sample` has")

    def _advance(self) -> None:
        budget = self.prefill_tokens
        while budget > 0:
            self._admit()
            self._decode_images_ahead()
            if not self.prefilling:
                break
            budget -= self._prefill(budget)
        self.pages.trim()
        has_prompts_left = budget <= 0
        self._decode(1 if self.on_cpu or has_prompts_left else _STEPS_TO_LOOK)

    # ------------------------------------------------------------ taking requests in

    def _admit(self) -> None:
        """Give the free slots to the first waiting generations."""
        under_way = {self._next_tokens(each.tokens(), each.computed) for each in self.prefilling}
        free_slots = self.batch_size - len(self._running)
        for generation in list(itertools.islice(self._waiting, free_slots)):
            if generation.images and self.divert(self, generation):
                del self._waiting[generation]
                break  # that took long, so the others get a step
            tokens = generation.tokens()
            match = self._match(generation, tokens)
            next_tokens = self._next_tokens(tokens, match.length)
            if next_tokens in under_way and not generation.scores_missing:
                continue  # another is about to compute what it needs next
            if not self._begin(generation, match):
                break
            if generation.computed < generation.prefill_length:
                under_way.add(next_tokens)

    def _match(self, generation: Generation, tokens: np.ndarray) -> Match:
        """What the kept prefixes have of a generation's tokens."""
        # A token that is to be scored needs the logits before it, which aren't kept.
        reusable = len(generation.reply.prompt_scores) if generation.scores_missing else -1
        match = self.pages.match(tokens[:reusable])
        whole = generation.images.cut_before(match.common) if generation.images else match.common
        return match if whole == match.common else self.pages.match(tokens[:whole])

    def _decode_images_ahead(self) -> None:
        """Have workers decode the images that the next passes will encode, in that order."""
        for generation in self._shortest_first():
            if generation.images:
                generation.images.decode_ahead(generation.computed)
        for generation in itertools.islice(self._waiting, _WAITING_TO_DECODE):
            if generation.images and not generation.images.is_requested:
                match = self._match(generation, generation.tokens())
                generation.images.decode_ahead(match.length)

    def _next_tokens(self, tokens: np.ndarray, computed: int) -> bytes:
        """A key that is the same for generations that would next compute the same."""
        return tokens[:-1][: computed + self.least_shared].tobytes()

    def _begin(self, generation: Generation, match: Match) -> bool:
        """Start a generation from what it matched. Says whether there was room."""
        # With a spare page for each of the others, it is not sent back at once.
        others = len(self._running)
        pages = self.pages.begin(match, generation.length, spare=others, must=not others)
        if pages is None:
            return False
        self._start(generation)
        generation.pages = pages
        generation.computed = match.length
        generation.state = match.prefix.state if match.prefix else None
        has_branch = self.mixers.exist and match.common >= match.length + _WORTH_A_STATE
        generation.branch = match.common if has_branch else 0
        if not generation.reply.ids:
            generation.reply.reused = match.length
        self.prefilling.append(generation)
        self._decode_if_ready(generation)
        return True

    def _decode_if_ready(self, generation: Generation) -> None:
        # Even if it has just been cancelled, since a prefill has nothing left to do for it.
        if generation.computed < generation.prefill_length:
            return
        if not generation.budget:  # it was only to be scored
            generation.finish()
            return
        self.prefilling.remove(generation)
        self.mixers.load(len(self.decoding), generation.state)
        generation.state = None
        self.decoding.append(generation)

    # ------------------------------------------------------------ 1. prefill

    def _prefill(self, budget: int) -> int:
        """Run one pass over the prompts that are under way. Returns what it took of the budget."""
        in_order = self._shortest_first()
        needs_logits = in_order[0].needs_logits
        cost = _SCORED_SHARE if needs_logits else 1
        left = max(budget // cost, 1)
        pieces = []
        for generation in in_order:
            if left > 0 and generation.needs_logits == needs_logits:
                pieces.append(_next_piece(generation, left))
                left -= len(pieces[-1])
        self._run_or_part(pieces, needs_logits)
        for piece in pieces:
            self._keep(piece.generation)
            self._decode_if_ready(piece.generation)
            if piece.generation.future.done():
                self._retire(piece.generation)
        return cost * sum(map(len, pieces))

    def _shortest_first(self) -> list[Generation]:
        """The prompts that are under way, so ordered that a long one holds up no other."""
        return sorted(self.prefilling, key=lambda each: each.length - each.computed)

    def _run_or_part(self, pieces: list[Piece], needs_logits: bool) -> None:
        """Run the pieces together. If an image can't be read, only its own request fails."""
        try:
            self._run_pieces(pieces, needs_logits)
        except Exception as error:
            if not any(piece.generation.may_have_caused(error) for piece in pieces):
                raise
            if len(pieces) == 1:
                pieces[0].generation.fail(error)
                return
            for piece in pieces:
                self._run_or_part([piece], needs_logits)

    def _run_pieces(self, pieces: list[Piece], needs_logits: bool) -> None:
        self.pages.flush()
        forward_pass = passes.prefill(pieces, self.paged.cache, self.paged.dtype, self.kernel)
        lengths = [len(piece) for piece in pieces]
        old_states = [piece.generation.state for piece in pieces]
        run = self.paged.logits if needs_logits else self.paged.hidden_states
        if any(piece.generation.images for piece in pieces):
            forward_pass = passes.with_images(forward_pass, pieces, vision.of(self.model))
        with self.mixers.prefill(old_states, lengths) as states:
            outputs = run(forward_pass).split(lengths)
        self.positions_computed += sum(lengths)
        # A NaN spoils the keys before it too, which other requests would share.
        are_finite = torch.stack([output.amax() for output in outputs]).isfinite().tolist()
        for piece, output, state, is_finite in zip(
            pieces, outputs, states, are_finite, strict=True
        ):
            if not is_finite:
                piece.generation.fail(console.UserError(NOT_FINITE))
                continue
            piece.generation.computed = piece.stop
            piece.generation.state = state
            if piece.generation.scores_missing:
                _score(piece, output)
            if piece.stop == piece.generation.length:
                _draw_first(piece.generation, output[-1:])

    # ------------------------------------------------------------ 2. decode

    def _decode(self, most_steps: int) -> None:
        """Take up to this many steps without waiting for the device, and then read the tokens."""
        self._reserve_pages(most_steps)
        generations = list(self.decoding)
        if not generations:
            return
        steps_left = [each.max_length - each.length for each in generations]
        steps = min(most_steps, max(steps_left))
        size = self.steps.load(generations)
        drawer = Drawer(generations, steps, self.paged.device, self.steps.next_tokens)
        progress = _Progress(generations, steps_left, size.inputs) if steps > 1 else None
        for _ in range(steps):
            tokens = drawer.draw(self.steps.logits(size, len(generations)))
            if progress:
                progress.advance(tokens)

        for generation, drawn in zip(generations, drawer.results(), strict=True):
            before = generation.length
            generation.extend(drawn)
            generation.computed = max(generation.length - 1, generation.computed)
            self.positions_computed += generation.length - before
            if generation.future.done():
                # A hybrid's state has run on past a reply that ended before the last step.
                self._retire(generation, has_state=generation.length - before == steps)

    def _reserve_pages(self, steps: int) -> None:
        """Give each reply room for its next steps, at the cost of the newest requests."""
        for generation in list(self.decoding):
            length = min(generation.length + steps, generation.max_length)
            while generation in self._running:
                if self.pages.extend(generation.pages, length, must=len(self._running) == 1):
                    break
                self._send_back(next(reversed(self._running)))
        self.pages.flush()

    def _send_back(self, generation: Generation) -> None:
        self._retire(generation)
        self._waiting[generation] = None
        self._waiting.move_to_end(generation, last=False)

    # ------------------------------------------------------------ letting requests go

    def _retire(self, generation: Generation, has_state: bool = True) -> None:
        """Free a generation's slot, and keep its keys for later requests."""
        super()._retire(generation)
        self.pages.flush()  # its pages may be due to be written
        with contextlib.suppress(ValueError):
            self.prefilling.remove(generation)
        if generation in self.decoding:
            row = self.decoding.index(generation)
            generation.state = self.mixers.save(row) if has_state else None
            last = self.decoding.pop()
            if last is not generation:
                self.decoding[row] = last
                self.mixers.move(len(self.decoding), row)
        self._keep(generation)
        self.pages.release(generation.pages)
        generation.pages = []
        generation.state = None

    def _keep(self, generation: Generation) -> None:
        tokens = generation.tokens()[: generation.computed]
        self.pages.keep(tokens, generation.pages, generation.state)

    def close(self) -> None:
        super().close()
        self._reset()

    def _abort(self, error: Exception) -> None:
        super()._abort(error)
        self._reset()

    def _reset(self) -> None:
        self.prefilling = []
        self.decoding = []
        self.pages.clear()


def _next_piece(generation: Generation, most: int) -> Piece:
    """Up to so many of the tokens that are left of its prefill, and the rest of any image."""
    start = generation.computed
    end = generation.branch if generation.branch > start else generation.prefill_length
    stop = min(end, start + most)
    if generation.images:
        stop = generation.images.cut_after(stop)
    return Piece(generation, start, stop)


def _draw_first(generation: Generation, logits: torch.Tensor) -> None:
    """Begin the reply to a prompt that ends in an image, from its last logits (1, vocabulary)."""
    if generation.budget:
        drawer = Drawer([generation], 1, logits.device)
        drawer.draw(logits)
        generation.extend(drawer.results()[0])


def _score(piece: Piece, logits: torch.Tensor) -> None:
    """Score the prompt's tokens that follow those of the piece."""
    generation = piece.generation
    scores = generation.reply.prompt_scores
    # One that was sent back to wait may compute again what it has scored.
    first = max(piece.start, len(scores))
    targets = upload(generation.plain_prompt[first + 1 : piece.stop + 1], logits.device)
    top = generation.options.top_log_probs or 0
    scores += score_tokens(logits[first - piece.start :][: len(targets)], targets, top)


class _Progress:
    """Moves a step's inputs on to the next step, on the device."""

    def __init__(self, generations: list[Generation], steps_left: list[int], step: Decode) -> None:
        device = step.tokens.device
        count = len(generations)
        # These are views, so writing to them changes the step.
        self.tokens = step.tokens[:count]
        self.positions = step.positions[:count]
        self.lengths = step.lengths[:count]
        self.steps_left = upload(steps_left, device)
        width = 1 + max(len(each.options.ends) for each in generations)
        ends = np.full((count, width), -1)  # -1 is no token
        for row, generation in zip(ends, generations, strict=True):
            row[: len(generation.options.ends)] = generation.options.ends
        self.ends = upload(ends, device)

    def advance(self, drawn: torch.Tensor) -> None:
        """A reply that has ended stays on its last token, and reads just one key."""
        self.tokens.copy_(drawn)
        self.positions += self.steps_left > 0
        is_end = (drawn[:, None] == self.ends).any(-1)
        self.steps_left = (self.steps_left - 1).masked_fill(is_end, 0)
        self.lengths.copy_(torch.where(self.steps_left > 0, self.positions + 1, 1))
