"""One step on its way through the devices: its forward pass is launched, then its sampler, and then it is collected."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from operator import itemgetter

import jax
import numpy as np

from jaxinfer.cache.manager import NO_SLOT
from jaxinfer.engine.images import launch_images
from jaxinfer.engine.inputs import pack, pad_ranks
from jaxinfer.engine.masks import full_mask
from jaxinfer.engine.pooling import Pooled, launch_pooling
from jaxinfer.engine.request import Logprobs
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Chunk, Work
from jaxinfer.engine.scoring import Scores, launch_scores, logprobs_of
from jaxinfer.engine.sequence import Sequence
from jaxinfer.engine.sizes import bucket_for
from jaxinfer.sampling import ABSENT, NAN, Sampled


class InFlightStep:
    """`ranks` has each data rank's work. All ranks are padded to one number of tokens, and one of sampler rows."""

    def __init__(self, runner: Runner, ranks: list[Work]) -> None:
        self._runner, self._ranks, self._sizes = runner, ranks, runner.programs.sizes
        self._prefills: list[tuple[Chunk, int]] = []  # with their first rows
        self._drawing: list[list[Sequence]] = []  # on each rank, those that have a row of the sampler
        self._hidden_rows: list[list[int]] = []  # and the row of the forward pass that each first draws from
        self._drafts = 0  # the most that any row checks
        self._guesses: jax.Array | None = None  # a lookup's, for the next step
        self._draft_tokens: jax.Array | None = None  # this step's, if a constraint needs them
        self._withdrawn: set[Sequence] = set()
        self.checked: list[tuple[Sequence, int, int]] = []  # with its accepted and rejected drafts, once collected
        self._scores: list[Scores] = []
        self._pooled: list[Pooled] = []
        self._sampled: list[Sampled] = []  # the token after each row's newest, then the one after each draft
        self.scored: list[Sequence] = []  # those that end with this step, and draw no token
        self.tokens = self.prompt_tokens = self.rows = self._busiest = 0
        self.checked_drafts = self.accepted_drafts = 0  # the second is known once it is collected
        for work in ranks:
            self._lay_out(work)
        self._width = bucket_for(max(map(len, self._drawing)), self._sizes.row_buckets)

    @property
    def only_decodes(self) -> bool:
        return not self._prefills

    def launch_forward(self, new_pages: list[list[list[int]]]) -> None:
        """Everything up to the logits. It needs nothing from the step before, which may still be running."""
        buckets = self._sizes.token_buckets
        if self._prefills and launch_images(self._runner, self._prefills):
            buckets = self._runner.programs.vision.step_buckets
        if self._drafts and any(sequence.constrained for _, sequence in self.drawing()):
            self._draft_tokens = self._runner.drafts(self._slots())
        bucket = bucket_for(self._busiest, buckets)
        packed = pack(self._ranks, new_pages, bucket, self._sizes)
        if self._prefills and any(chunk.sequence.traced is not None for chunk, _ in self._prefills):
            self._trace(packed, bucket)
        else:
            self._runner.forward(packed)

        if self._prefills:  # first, since it takes its sequences' positions from those left to score
            self._pooled = launch_pooling(self._runner, self._prefills)
        for chunk, first_row in self._prefills:
            self._scores += launch_scores(self._runner, chunk, first_row)
        if self.rows:
            self._runner.head(self._head_rows())

    def drawing(self) -> Iterator[tuple[int, Sequence]]:
        """The sequences that draw a token, with their rows of the sampler."""
        return chain.from_iterable(enumerate(own, rank * self._width) for rank, own in enumerate(self._drawing))

    def constrained_drafts(self) -> dict[Sequence, list[int]]:
        """Waits for the drafter, while the devices go on to the forward pass."""
        if self._draft_tokens is None:
            return {}
        by_row = np.asarray(self._draft_tokens)
        decodes = (each for each in self._decodes() if each[1].constrained)
        return {sequence: by_row[row, : count - 1].tolist() for row, sequence, count in decodes}

    def withdraw(self, sequence: Sequence) -> None:
        """It draws nothing in this step, and later computes its newest token again."""
        sequence.roll_back(self._ranks[sequence.rank].decodes.get(sequence, 1))
        sequence.decoding = False
        self._withdrawn.add(sequence)

    def launch_sampler(self, masks: Mapping[Sequence, list[np.ndarray]]) -> None:
        """`masks` are those of the constrained sequences. Each checks only the drafts after which it has one."""
        slots = self._slots() if self.rows else None
        if slots is not None:
            drafts = None
            if self._drafts:
                drafts = self._padded([[count - 1 for count in work.decodes.values()] for work in self._ranks], 0)
            allowed = self._apply_masks(masks, slots, drafts) if masks or self._withdrawn else None
            self._sampled = self._runner.sample(slots, allowed, drafts)
        if self._sizes.drafter:
            self._guesses = self._runner.follow(slots)

    def collect(self) -> Iterator[tuple[Sequence, int, int, Logprobs | None]]:
        """Wait for the step. Yields each token that is still wanted, with the sampler's status and its logprobs."""
        for scores in self._scores:
            if not scores.collect():
                yield scores.sequence, 0, NAN, None
        for pooled in self._pooled:
            yield from ((sequence, 0, NAN, None) for sequence in pooled.collect())
        accepted = self._roll_back_rejected() if self._drafts else None
        for number, sampled in enumerate(self._sampled):
            tokens, statuses = np.asarray(sampled.token).tolist(), np.asarray(sampled.status).tolist()
            reported = None
            for row, sequence in self.drawing():
                if sequence.done or statuses[row] == ABSENT:
                    continue
                if accepted and number < accepted.get(sequence, 0):  # one by one, since any token may be the last
                    sequence.drafts.count(accepted=1)
                logprobs = None
                if sequence.wants_logprobs:
                    reported = reported or jax.device_get((sampled.logprob, sampled.top_ids, sampled.top_logprobs))
                    logprobs = logprobs_of(sequence, tokens[row], *(part[row] for part in reported))
                yield sequence, tokens[row], statuses[row], logprobs

    def guesses(self) -> Iterator[tuple[Sequence, list[int]]]:
        """What a lookup expects after this step's tokens."""
        if self._guesses is not None:
            by_row = np.asarray(self._guesses).tolist()
            yield from ((each, by_row[row]) for row, each in self.drawing() if each not in self._withdrawn)

    def _decodes(self) -> Iterator[tuple[int, Sequence, int]]:
        """Each with its row of the sampler, and its number of tokens."""
        for rank, work in enumerate(self._ranks):
            for row, (sequence, count) in enumerate(work.decodes.items(), rank * self._width):
                yield row, sequence, count

    def _slots(self) -> np.ndarray:
        return self._padded([[sequence.memory.slot for sequence in own] for own in self._drawing], NO_SLOT)

    def _apply_masks(
        self, masks: Mapping[Sequence, list[np.ndarray]], slots: np.ndarray, drafts: np.ndarray | None
    ) -> np.ndarray:
        """Returns the masks by draw and row. Takes the withdrawn out of `slots`, and cuts `drafts` short."""
        vocab_size = self._runner.programs.engine_config.model_config.vocab_size
        allowed = full_mask(vocab_size, 1 + self._drafts, len(slots))
        for row, sequence in self.drawing():
            if sequence in self._withdrawn:
                slots[row] = NO_SLOT
            elif own := masks.get(sequence, [])[: len(allowed)]:
                allowed[: len(own), row] = own
                if drafts is not None:
                    drafts[row] = min(drafts[row], len(own) - 1)
        return allowed

    def _lay_out(self, work: Work) -> None:
        drawing = list(work.decodes)
        *hidden_rows, decode_tokens = accumulate(work.decodes.values(), initial=0)
        if decode_tokens > len(drawing):
            self.checked_drafts += decode_tokens - len(drawing)
            self._drafts = max(self._drafts, max(work.decodes.values()) - 1)
        for chunk, first_row in work.placed_prefills():
            sequence, start, end, samples = chunk
            self._prefills.append((chunk, first_row))
            self.prompt_tokens += max(0, min(end, sequence.prompt_length) - start)
            if samples:
                drawing.append(sequence)
                hidden_rows.append(first_row + end - start - 1)
            elif end == sequence.max_length:
                self.scored.append(sequence)
        self._drawing.append(drawing)
        self._hidden_rows.append(hidden_rows)
        self._busiest = max(self._busiest, work.tokens)
        self.tokens += work.tokens
        self.rows += len(drawing)

    def _roll_back_rejected(self) -> dict[Sequence, int]:
        """Returns how many drafts each sequence keeps."""
        drawn = np.sum([np.asarray(sampled.status) != ABSENT for sampled in self._sampled], axis=0).tolist()
        for row, sequence, count in self._decodes():
            if count > 1 and sequence not in self._withdrawn:
                accepted = max(0, drawn[row] - 1)
                rejected = count - 1 - accepted
                sequence.roll_back(rejected)
                sequence.drafts.count(rejected=rejected)
                self.checked.append((sequence, accepted, rejected))
                self.accepted_drafts += accepted
        return {sequence: accepted for sequence, accepted, _ in self.checked}

    def _head_rows(self) -> np.ndarray:
        """The hidden states that tokens are drawn from: on each rank every row's first, then every row's second..."""
        rows = self._padded(self._hidden_rows, 0)
        if not self._drafts:
            return rows
        offsets = np.arange(1 + bucket_for(self._drafts, self._sizes.draft_lengths), dtype=np.int32)[:, None]
        return np.minimum(rows.reshape(-1, 1, self._width) + offsets, self._sizes.max_step_tokens - 1).ravel()

    def _padded(self, ranks: list[list[int]], filler: int) -> np.ndarray:
        """An input with a value for each row of the sampler."""
        return pad_ranks(ranks, self._width, filler)

    def _trace(self, packed: np.ndarray, bucket: int) -> None:
        seen = jax.device_get(self._runner.trace(packed))
        for (sequence, start, end, _), first_row in self._prefills:
            if sequence.traced is not None:
                positions = np.arange(sequence.positions_to_score.start, end)  # after a preemption, not all are new
                sequence.positions_to_score = sequence.positions_to_score[len(positions) :]
                rows = sequence.rank * bucket + first_row + positions - start
                sequence.traced.append(jax.tree.map(itemgetter(rows), seen))
