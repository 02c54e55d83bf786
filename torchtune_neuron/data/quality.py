"""What in sound rows still spoils a result: repeats, contradictions, and one answer that crowds out the others."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from torchtune_neuron.data.dataset import Dataset, Part
from torchtune_neuron.tokenizers import Tokenizer

_FEWEST_ANSWERS, _MOST_LABELS = 10, 1000


def quality_warnings(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[str]:
    """Looks at all rows of a dataset's sources, those held out for validation too."""
    whole = Dataset([Part(part.store, np.arange(len(part.store.samples))) for part in dataset.parts])

    def row(index: int) -> str:
        return f"row {whole.rows[index]}" + (f" of dataset {whole.part_of(index)}" if len(whole.parts) > 1 else "")

    def answer(index: int) -> str:
        exchange = whole[index].last_exchange()
        assert exchange is not None
        return tokenizer.decode([each for each in exchange[1].tolist() if each not in ends])

    ends = {token for part in whole.parts for token in part.store.report.end_tokens}
    _, firsts, groups = np.unique(whole.digests, return_index=True, return_inverse=True)
    if len(repeats := np.flatnonzero(firsts[groups] != np.arange(len(whole)))):
        yield (
            f"{len(repeats):,} of {len(whole):,} samples are duplicates (first: {row(repeats[0])} repeats "
            f"{row(firsts[groups[repeats[0]]])}). They count several times."
        )
    if dataset.has_placeholders:
        return
    asked: dict[int, tuple[int, int]] = {}  # by the hash of a prompt: its first sample, and the hash of that answer
    conflicts: dict[int, int] = {}
    examples: dict[int, int] = {}  # by the hash of an answer: its first sample
    counts = Counter[int]()
    for index in range(len(whole)):
        if exchange := whole[index].last_exchange():
            prompt, said = (hash(each.tobytes()) for each in exchange)
            counts[said] += 1
            examples.setdefault(said, index)
            first, earlier = asked.setdefault(prompt, (index, said))
            if earlier != said:
                conflicts.setdefault(first, index)
    for first, other in list(conflicts.items())[:1]:
        yield (
            f"{len(conflicts):,} prompt{'s have' if len(conflicts) > 1 else ' has'} conflicting answers (first: "
            f"{answer(first)[:60]!r} in {row(first)}, and {answer(other)[:60]!r} in {row(other)})."
        )
    if counts.total() >= _FEWEST_ANSWERS:
        (said, count), even = counts.most_common(1)[0], 1 / len(counts)
        if (share := count / counts.total()) >= min(1, max(0.5, 1.6 * even), max(0.2, 10 * even)):
            yield (
                f"One answer dominates: {answer(examples[said])[:60]!r} is that of {share:.0%} of the rows. A model "
                "that always gives it scores as much, so judge yours by macro F1, and add rows of the others."
            )
    spellings: dict[str, str] = {}
    if len(counts) > _MOST_LABELS:
        return
    for text in map(answer, examples.values()):
        if (known := spellings.setdefault(" ".join(text.casefold().split()), text)) != text:
            yield f"Some answers differ only in case or spaces, such as {known[:60]!r} and {text[:60]!r}."
            return
