"""Warns of valid rows that still spoil a result: duplicates, contradictions, and one answer that dominates."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from torchtune_neuron.data.dataset import Dataset, Part
from torchtune_neuron.forest.sample import keys_of
from torchtune_neuron.tokenizers import Tokenizer

_FEWEST_ANSWERS, _MOST_LABELS = 10, 1000


def quality_warnings(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[str]:
    """Yields warnings about all rows of a dataset's sources, including those held out for validation."""
    whole = Dataset([Part(part.store, np.arange(len(part.store.samples))) for part in dataset.parts])

    def row(index: int) -> str:
        return f"row {whole.rows[index]}" + (f" of dataset {whole.part_of(index)}" if len(whole.parts) > 1 else "")

    def answer(index: int) -> str:
        exchange = whole[index].last_exchange()
        assert exchange is not None
        return tokenizer.decode([token for token in exchange.answer.tolist() if token not in ends])

    ends = {token for part in whole.parts for token in part.store.report.end_tokens}
    _, firsts, groups = np.unique(whole.digests, return_index=True, return_inverse=True)
    if len(repeats := np.flatnonzero(firsts[groups] != np.arange(len(whole)))):
        yield (
            f"{len(repeats):,} of {len(whole):,} samples are duplicates (first: {row(repeats[0])} repeats "
            f"{row(firsts[groups[repeats[0]]])}). Each copy is trained."
        )
    if dataset.has_placeholders:
        return
    prompts: dict[int, tuple[int, int]] = {}  # prompt hash -> its first sample, and the hash of that sample's answer
    conflicts: dict[int, int] = {}
    examples: dict[int, int] = {}  # answer hash -> its first sample
    counts = Counter[int]()
    for index in range(len(whole)):
        if exchange := whole[index].last_exchange():
            prompt = hash(keys_of(exchange.prompt, exchange.images).tobytes())
            answer_hash = hash(exchange.answer.tobytes())
            counts[answer_hash] += 1
            examples.setdefault(answer_hash, index)
            first, earlier = prompts.setdefault(prompt, (index, answer_hash))
            if earlier != answer_hash:
                conflicts.setdefault(first, index)
    if conflicts:
        first, other = next(iter(conflicts.items()))
        yield (
            f"{len(conflicts):,} prompt{'s have' if len(conflicts) > 1 else ' has'} conflicting answers (first: "
            f"{answer(first)[:60]!r} in {row(first)}, and {answer(other)[:60]!r} in {row(other)})."
        )
    if counts.total() >= _FEWEST_ANSWERS:
        (answer_hash, count), uniform_share = counts.most_common(1)[0], 1 / len(counts)
        if (share := count / counts.total()) >= min(1, max(0.5, 1.6 * uniform_share), max(0.2, 10 * uniform_share)):
            yield (
                f"One answer dominates: {answer(examples[answer_hash])[:60]!r} is in {share:.0%} of the rows. "
                f"A model that always gives it would score {share:.0%}, so judge yours by macro F1, and add rows with "
                "other answers."
            )
    spellings: dict[str, str] = {}
    if len(counts) > _MOST_LABELS:
        return
    for text in map(answer, examples.values()):
        if (known := spellings.setdefault(" ".join(text.casefold().split()), text)) != text:
            yield f"Some answers differ only in case or spaces, such as {known[:60]!r} and {text[:60]!r}."
            return
