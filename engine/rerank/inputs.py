"""The one input builder: groups to token ids, truncated without harm to the template or to a picture."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from engine import log
from engine.batches import Piece
from engine.data.pictures import Picture
from engine.errors import UserError
from engine.models import Source
from engine.models.text import SHORT_TEXT, cut_longest
from engine.packing import Packer, Tokens, padding_id
from engine.rerank import vision
from engine.rerank.filling import Run, TemplateWriter
from engine.rerank.spec import Spec
from engine.retrieval import pooled
from engine.retrieval.groups import Group, Groups, Item

import numpy as np
from torch import Tensor

# What a piece may need of all ranks: a pass through the vision tower, or a first pass over a group that was split.
PICTURES = "pictures"
SPLIT = "split"

_CHARACTERS_A_TOKEN = 4  # a guess, for dealing work among the ranks
_EMPTY = Item("")
_FIRST = np.array([0])
_NO_PICTURES = "this scorer reads text alone: pictures need a vision-language model, with --scorer vision"


@dataclass(frozen=True)
class Candidates:
    """Some or all of a group's candidates, from `start` on."""

    sequences: list[Tokens]
    pictures: list[Picture]
    labels: list[float]  # these two are the whole group's
    teacher: list[float] | None
    start: int = 0
    known: dict[int, Tensor] | None = None  # of a split group: each part's scores by its start, shared by the parts
    listed: bool = False  # one sequence, whose answer is a candidate's number
    loaded: Sequence[object] = ()  # keeps its pictures' pixels in memory until it has run

    @property
    def size(self) -> int:
        """How many scores it gets."""
        return len(self.labels) if self.listed else len(self.sequences)


class InputBuilder:
    """Encodes groups for one model, in pieces of at most `budget` tokens. None is room for one sequence.

    With `pointwise`, pairs are weighted equally and never wait for their group.
    """

    def __init__(self, source: Source, spec: Spec, packer: Packer, budget: int | None, pointwise: bool = True) -> None:
        self.tokenizer = source.tokenizer
        self.spec = spec
        self.packer = packer
        self.budget = budget or spec.max_length
        self.pointwise = pointwise
        self.family = vision.family(source, spec.image_tokens) if spec.scorer == "vision" else None
        self._type_ids = np.array([slot.type_id for slot in source.tokenizer.frames[2]])
        self.has_types = spec.template is None and "token_type_ids" in source.tokenizer.stock.model_input_names
        self.reads_last = source.is_decoder and not source.config.is_encoder_decoder
        self._writer = TemplateWriter(source.tokenizer, spec, self.family)
        self._first_pooled = self._unpooled_tokens()

        self.fixed = _length(self._writer.pair(_EMPTY, _EMPTY))  # the template's own tokens
        room = spec.max_length - self.fixed
        if room < 2:
            raise UserError(f"--max-length {spec.max_length} leaves no room: the template takes {self.fixed} tokens")
        if spec.max_query_length and spec.max_query_length >= room:
            raise UserError(f"--max-query-length must be below the {room} tokens that the template leaves")
        self.room = room
        # What a query may keep of a pair that is too long. Rerankers with a template cut the document first, and BGE's
        # and mixedbread's stop the query at three quarters, so that some of the document is always read.
        share = room * 3 // 4 if spec.stock_truncation and spec.template else room // 2
        self.query_cap = spec.max_query_length or share
        self._never_cut = min(self.query_cap, spec.max_length // 2)  # a sequence this short is under every cap

    def _unpooled_tokens(self) -> int:
        """How many tokens a head leaves out at the start, if it is set to pool without the query's prefix."""
        if (
            not self.spec.head
            or not self.spec.query_prefix
            or pooled.pooling(self.spec.head).get("include_prompt", True)
        ):
            return 0
        ids = self.tokenizer.stock(self.spec.query_prefix)["input_ids"]
        return len(ids) - 1 if ids[-1] in self.tokenizer.stock.all_special_ids else len(ids)

    def check(self, groups: Groups, listwise: int = 0) -> None:
        """Refuse now what would not fit later: pictures, and prompts that list `listwise` candidates."""
        most_pictures, place = groups.rows.facts["most_pictures"]
        if most_pictures and not self.family:
            raise UserError(f"{place}: the row has a picture, and {_NO_PICTURES}")
        if len(groups.rows.facts["instructions"]) > 1 and "{instruction}" not in (self.spec.template or ""):
            log.warn_once("the model's input has no {instruction}, so the rows' instructions are not used")
        needed = self.fixed
        if listwise:
            self._check_listwise()
            needed = max(needed, _length(self._writer.listing(_EMPTY, [_EMPTY] * listwise)))
        if self.family:
            needed += most_pictures * max(listwise, 1) * self.family.longest
        if needed + 2 > self.spec.max_length:
            raise UserError(
                f"{place or '--listwise'}: the template and pictures take up to {needed} tokens, and are "
                f"never cut: lower --image-tokens or raise --max-length {self.spec.max_length}"
            )

    def _check_listwise(self) -> None:
        if not self.spec.listwise:
            raise UserError(
                "--listwise needs a causal or vision-language model that takes a user's question, "
                "and has a token for each of 1 to 5"
            )

    def tokens(self, group: Group, docs: list[Item], listed: bool = False) -> tuple[Tokens, int]:
        """One sequence, and how many tokens were cut from it. Unless it is `listed`, `docs` holds one document."""
        pictures = _pictures(group, docs)
        if pictures and not self.family:
            raise UserError(f"there is a picture, and {_NO_PICTURES}")
        query, instruction, unread = group.query, group.instruction or "", 0
        if len(query.text) + len(instruction) + sum(len(doc.text) for doc in docs) > SHORT_TEXT:
            (query, *docs, shortened), unread = self._clipped([query, *docs, Item(instruction)])
            instruction = shortened.text
        if listed:
            self._check_listwise()
            runs = self._writer.listing(query, docs)
        else:
            runs = self._writer.pair(query, docs[0], instruction)
        kept = _length(runs)
        whole = kept + unread
        if kept > self._never_cut:
            self._truncate(runs, has_own_instruction=group.instruction not in (None, self.spec.instruction))
            kept = _length(runs)
        if not kept:  # two empty texts, in a frame that adds nothing
            runs[-1].ids.append(self.tokenizer.stock.eos_token_id or 0)

        joined: list[int] = []
        for run in runs:
            joined += run.ids
        ids = np.fromiter(joined, np.int64, len(joined))
        types = self._type_ids.repeat([len(run.ids) for run in runs]) if self.has_types else None
        positions = self.family.positions(ids, pictures) if self.family else None
        return Tokens(ids, self._positions_read(ids), types, positions), whole - kept

    def _clipped(self, items: list[Item]) -> tuple[list[Item], int]:
        """The items without the ends of huge texts, which are never tokenised, and about how many tokens those hold."""
        clipped = []
        unread = 0
        for item in items:
            text, left_out = self.tokenizer.clip(item.text, self.spec.max_length)
            clipped.append(item if text is item.text else item._replace(text=text))
            unread += left_out
        return clipped, unread

    def _truncate(self, runs: list[Run], has_own_instruction: bool) -> None:
        """Cap the query and a row's own instruction. Then cut the documents, and only after them the other texts."""
        query_limit = self._query_limit(runs)
        is_spared = self.spec.stock_truncation and _length(runs) <= self.spec.max_length
        for run in runs:
            if run.field == "query":
                del run.ids[query_limit:]
            elif run.field == "instruction" and has_own_instruction and not is_spared:
                del run.ids[self.spec.max_length // 2 :]
        over = _length(runs) - self.spec.max_length
        for field in ("document", "query", "instruction"):
            if over > 0:
                over -= cut_longest([run.ids for run in runs if run.field == field], over)
        if over > 0:
            raise UserError(f"the template and pictures are {over} tokens over --max-length {self.spec.max_length}")

    def _query_limit(self, runs: list[Run]) -> int:
        """The query's cap, or all the room that the rest of the sequence leaves if that is more."""
        if self.spec.caps_every_query:
            return self.query_cap
        cap = self.query_cap
        query = _length([run for run in runs if run.field == "query"])
        others = _length(runs) - query
        if self.spec.stock_truncation and not self.spec.template and query > others - self.fixed:
            cap += self.room % 2  # a tokenizer's longest_first gives the odd token to the longer text
        return max(cap, self.spec.max_length - others)

    def _positions_read(self, ids: np.ndarray) -> np.ndarray:
        if self.spec.head:
            return pooled.positions_read(self.spec.head, self._first_pooled, len(ids))
        if not self.reads_last:
            return _FIRST
        last = len(ids) - 1
        if self.spec.scorer == "cross-encoder":  # a causal model's stock classifier reads the last that is no padding
            while last and ids[last] == padding_id(self.packer.config):
                last -= 1
        return np.array([last])

    def cost(self, group: Group) -> float:
        """An estimate of the group's tokens, made without tokenising."""
        per_picture = self.family.longest if self.family else 0

        def estimate(item: Item) -> float:
            return len(item.text) / _CHARACTERS_A_TOKEN + len(item.pictures) * per_picture

        prefix = self.fixed + min(estimate(group.query), self.query_cap)
        docs = [min(estimate(doc), self.spec.max_length - prefix) for doc in group.docs]
        is_shared = self.packer.family and self.packer.family.causal
        prefixes = prefix if is_shared else prefix * len(docs)
        return prefixes + sum(docs) + sum(docs[at] for at in group.listed)

    def prefetch(self, groups: Sequence[Group]) -> None:
        """Tokenise their texts at once."""
        self._writer.prefetch((group.query, doc, group.instruction) for group in groups for doc in group.docs)

    def encode(self, group: Group) -> list[Piece]:
        """As few pieces as fit the token budget."""
        if not group.docs:  # a query for which the retriever found nothing
            nothing, _ = self.tokens(Group(_EMPTY, [], []), [_EMPTY])
            return [self._piece(Candidates([nothing], [], [0.0], None), cuts=[], weight=0)]

        encoded = [self.tokens(group, [doc]) for doc in group.docs]
        sequences = [sequence for sequence, _ in encoded]
        cuts = [cut for _, cut in encoded]
        bounds = self.packer.bounds(sequences, self.budget)
        known: dict[int, Tensor] | None = {} if len(bounds) > 1 else None
        pieces = []
        for start, end in bounds:
            shown = _pictures(group, group.docs[start:end])
            loaded = self._load_ahead(shown)
            if self.pointwise:
                own = group.take(range(start, end))
                part = Candidates(sequences[start:end], shown, own.labels, own.teacher, start, loaded=loaded)
                weight = float(end - start)
            else:
                part = Candidates(sequences[start:end], shown, group.labels, group.teacher, start, known, loaded=loaded)
                weight = 1 / len(bounds)
            pieces.append(self._piece(part, cuts[start:end], weight))
        if group.listed:
            pieces.append(self.listed(group))
        return pieces

    def listed(self, group: Group) -> Piece:
        """The group's listwise prompt. The best of its candidates have the label 1."""
        docs = [group.docs[at] for at in group.listed]
        sequence, cut = self.tokens(group, docs, listed=True)
        labels = [group.labels[at] for at in group.listed]
        best = [float(label == max(labels)) for label in labels]
        shown = _pictures(group, docs)
        return self._piece(
            Candidates([sequence], shown, best, None, listed=True, loaded=self._load_ahead(shown)), [cut], 1
        )

    def _load_ahead(self, pictures: list[Picture]) -> Sequence[object]:
        return self.family.load_ahead(pictures) if self.family else ()

    def _piece(self, part: Candidates, cuts: list[int], weight: float) -> Piece:
        needs = set()
        if part.pictures:
            needs.add(PICTURES)
        if part.known is not None:
            needs.add(SPLIT)
        counts = {
            "tokens": sum(len(sequence.ids) for sequence in part.sequences),
            "pairs": 0 if part.listed else part.size,
            "sequences cut": sum(cut > 0 for cut in cuts),
            "tokens cut": sum(cuts),
        }
        return Piece(part, self.packer.shape(part.sequences), weight, frozenset(needs), Counter(counts))

    def show(self, group: Group) -> None:
        """Print the group's first pair as the model gets it."""
        sequence, _ = self.tokens(group, group.docs[:1])
        ids = np.where(sequence.ids < 0, self.family.token, sequence.ids) if self.family else sequence.ids
        log.say(f"\na pair, in {len(ids)} tokens:\n{self.tokenizer.stock.decode(ids.tolist())}")


def _length(runs: list[Run]) -> int:
    return sum([len(run.ids) for run in runs])


def _pictures(group: Group, docs: list[Item]) -> list[Picture]:
    return [picture for item in (group.query, *docs) for picture in item.pictures]
