"""Fits a tokenized row into `max_seq_len`: a text is split into several samples, and a chat is cut after a turn."""

from itertools import groupby

from torchtune_neuron.data.encoding.report import Lost, Report
from torchtune_neuron.data.encoding.store import Spanned
from torchtune_neuron.data.encoding.templated import Markers
from torchtune_neuron.data.encoding.turns import Span
from torchtune_neuron.data.shapes.examples import Pretokenized
from torchtune_neuron.forest.sample import images_before
from torchtune_neuron.tokenizers import Tokenizer

LOWER_THE_CAP = "; vision.max_tokens makes images shorter"


class Fitter:
    """Each method notes in `report` what it changes about the row at `place`, and raises `Lost` if nothing fits."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers, max_seq_len: int, train_on: str) -> None:
        self._tokenizer, self._markers, self._max_seq_len, self._train_on = tokenizer, markers, max_seq_len, train_on
        self.end_tokens: set[int] = set()  # the last token of every trained answer or text so far

    def split_text(self, ids: list[int], report: Report, place: str) -> list[list[Spanned]]:
        bos, eos = self._tokenizer.named_id("bos_token"), self._tokenizer.named_id("eos_token")
        is_ended = any(ids[-1:] == [self._tokenizer.whole_tokens.get(end)] for end in self._markers.ends)
        if self._tokenizer.adds_bos and bos is not None:
            ids = [bos, *ids]
        if eos is not None and not is_ended:
            ids = [*ids, eos]
        self.end_tokens.add(ids[-1])
        return self._windows(ids, report, place)

    def _windows(self, ids: list[int], report: Report, place: str) -> list[list[Spanned]]:
        limit = self._max_seq_len
        if len(ids) < 2 or limit < 2:
            raise Lost("there is no token to predict")
        if len(ids) > limit:
            report.note(f"split into samples of max_seq_len={limit}", place)
        # Consecutive windows overlap by one token, so that every token is predicted exactly once.
        windows = (ids[start : start + limit] for start in range(0, len(ids) - 1, limit - 1))
        return [[Spanned(window, [Span(1, len(window), 1)])] for window in windows]

    def fit_ids(self, example: Pretokenized, report: Report, place: str) -> list[list[Spanned]]:
        if all(example.trained[1:]):
            return self._windows(example.ids, report, place)
        spans, start = [], 1
        for trained, run in groupby(example.trained[1:]):
            end = start + len(list(run))
            if trained:
                spans.append(Span(start, end, 1))
            start = end
        if not spans:
            raise Lost("no token is labelled")
        return [self.fit_chats([[Spanned(example.ids, spans)]], report, place)]

    def fit_chats(self, sides: list[list[Spanned]], report: Report, place: str) -> list[Spanned]:
        fitted = [[cut for sequence in side if (cut := self._cut(sequence))] for side in sides]
        if not all(fitted):
            advice = LOWER_THE_CAP if any(sequence.images for side in sides for sequence in side) else ""
            raise Lost(f"no whole answer fits within max_seq_len={self._max_seq_len}{advice}")
        if len(fitted) == 2 and [chosen.ids for chosen in fitted[0]] == [rejected.ids for rejected in fitted[1]]:
            raise Lost("its chosen and rejected answers are the same" + ("" if fitted == sides else " once cut"))
        if fitted != sides:
            report.cut_rows += 1
            report.note(f"cut at the end of a turn to fit max_seq_len={self._max_seq_len}", place)
        self.end_tokens.update(own.ids[span.end - 1] for side in fitted for own in side for span in own.spans)
        if self._train_on == "all":
            return [_trained_throughout(side[-1]) for side in fitted]
        return [sequence for side in fitted for sequence in side]

    def _cut(self, sequence: Spanned) -> Spanned | None:
        if len(sequence.ids) <= self._max_seq_len:
            return sequence if sequence.spans else None
        spans = [span for span in sequence.spans if span.end <= self._max_seq_len]
        if not spans:
            return None
        end = spans[-1].end  # of an answer, so never within an image
        return Spanned(sequence.ids[:end], spans, sequence.rejected, images_before(sequence.images, end))


def _trained_throughout(sequence: Spanned) -> Spanned:
    """Trains every token up to the end of the last answer, except those of an image, which no model can predict."""
    spans, start, last = [], 1, sequence.spans[-1]
    for placed in images_before(sequence.images, last.end):
        spans.append(last._replace(start=start, end=int(placed.at[0])))
        start = int(placed.at[-1]) + 1
    return sequence._replace(spans=[span for span in (*spans, last._replace(start=start)) if span.start < span.end])
