"""Shows, as short text, which tokens of some rows are trained on."""

from tests.support import tiny
from tests.support.sequences import prepared
from torchtune_neuron.data import preview


def shown_sequences(model, folder, *rows, **settings):
    """Returns each sequence of the rows, with its trained tokens in brackets and its special tokens shortened."""
    job = prepared(**{"model": model, "dataset": tiny.write_rows(folder / "rows.jsonl", rows)} | settings)
    sequences = [sequence for index in range(len(job.data.train)) for sequence in job.data.train[index].sequences]
    texts = [preview._marked(sequence, job.chat_format.tokenizer, False) for sequence in sequences]
    return [
        text.replace("<bos>", "").replace("<|im_start|>", "").replace("<|im_end|>", ".").replace("\n", " ").strip()
        for text in texts
    ]
