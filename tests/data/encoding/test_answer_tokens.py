"""Each answer follows the ids that its prompt has at inference, keeps its text, and ends with a stop token."""

import json
import shutil

import pytest
import tokenizers

from tests.support import real, tiny
from tests.support.sequences import prepared
from tests.support.tiny import chat
from torchtune_neuron import UserError

ANSWERS = ["cat", " cat", "\ncat", "\n\n1.", "    return", "'s", "é🙂"]
CORPUS = ["Q: cat\n\nA: cat\n\n\n", "    return it's 1.\n\n"] * 9


def write_json_tokenizer(folder, kind):
    """Writes a tokenizer like GPT-2's, or one of Llama 2's two variants with a dummy prefix.

    `<a>` swallows the spaces after it, as Phi-3's markers do.
    """
    backend, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), list("é🙂?")
    if kind == "byte level":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = tokenizers.decoders.ByteLevel(), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.decoder = tokenizers.decoders.Sequence(
            [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.Fuse()]
        )
        if kind == "metaspace":
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            stages = tokenizers.normalizers
            backend.normalizer = stages.Sequence([stages.Prepend("▁"), stages.Replace(" ", "▁")])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=[*alphabet, *"</s>"], show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    backend.add_special_tokens(["</s>", tokenizers.AddedToken("<a>", rstrip=True, normalized=False)])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))


@pytest.fixture
def prepare(model_of, tmp_path):
    def run(kind, opening, rows, end="{{ eos_token }}", **settings):
        folder = tmp_path / "base"
        if kind in ("byte level", "metaspace", "prepend"):
            folder.mkdir(exist_ok=True)
            shutil.copyfile(model_of() / "config.json", folder / "config.json")
            write_json_tokenizer(folder, kind)
        else:
            file = real.LLAMA3 if kind == "tiktoken" else real.MISTRAL_V1
            real.with_tokenizer(model_of(), folder, file, legacy=kind == "legacy")
        opening = "{{ " + json.dumps(opening) + " }}"
        (tmp_path / "chat.jinja").write_text(
            "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}{% else %}"
            f"{opening}{{{{ m.content }}}}{end}{{% endif %}}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
        )
        rows = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        return prepared(model=folder, dataset=rows, chat_template=tmp_path / "chat.jinja", max_seq_len=256, **settings)

    return run


def turns_of(sample):
    """Yields (preceding tokens, trained tokens) for each run of trained tokens."""
    for sequence in sample.sequences:
        ids, trained = sequence.tokens.tolist(), [*(sequence.weights > 0), False]
        edges = [at for at in range(1, len(trained)) if trained[at] != trained[at - 1]]
        yield from ((ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))


def assert_trained_as_prompted(job, turns, messages):
    tokenizer = job.chat_format.tokenizer
    end = tokenizer.named_id("eos_token")
    for index, (context, answer) in zip(range(1, len(messages), 2), turns, strict=True):
        assert context == tokenizer.encode(job.chat_format.render(messages[:index], prompt=True))
        said = tokenizer.decode(context + answer[:-1]).removeprefix(tokenizer.decode(context))
        # Straight after a marker, a dummy prefix is the tokenizer's own way to write an answer.
        allowed = ["", " "] if context[-1] in tokenizer.whole_tokens.values() else [""]
        assert said in [space + messages[index]["content"] for space in allowed]
        assert answer.index(end) == len(answer) - 1


@pytest.mark.parametrize("opening", ["\nA: ", "\nA:\n", "\n\n", "<a>\n"])
@pytest.mark.parametrize("kind", ["byte level", "metaspace", "prepend", "sentencepiece", "legacy"])
def test_every_answer_follows_the_ids_of_its_prompt_alone(prepare, kind, opening):
    messages = chat(*(text for answer in ANSWERS for text in ("cat?", answer)))
    job = prepare(kind, opening, [{"messages": messages}])
    assert_trained_as_prompted(job, turns_of(job.data.train[0]), messages)


def test_both_sides_of_a_pair_follow_the_same_ids(prepare):
    job = prepare("tiktoken", "\nA:\n", [{"prompt": "cat?", "chosen": "\ncat", "rejected": "cat"}])
    for turn, answer in zip(turns_of(job.data.train[0]), ("\ncat", "cat"), strict=True):
        assert_trained_as_prompted(job, [turn], chat("cat?", answer))
    assert [each.rejected for each in job.data.train[0].sequences] == [False, True]


def test_only_a_turn_whose_tokens_merge_starts_another_sequence(prepare):
    rows = [{"messages": chat("a", "b", "c", "d", "e", last)} for last in ("f", "\nf")]
    job = prepare("sentencepiece", "\nA:\n", [*rows, {"messages": chat("a", "\nb")}])
    assert job.data.train.sequences.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["byte level", "prepend", "sentencepiece"])
def test_an_end_tokens_text_inside_an_answer_stays_text(prepare, kind):
    messages = chat("cat?", "a </s> cat</s>.", "cat?", "cat", "cat?", "</s>cat")
    job = prepare(kind, "\nA:\n", [{"messages": messages}])
    assert_trained_as_prompted(job, turns_of(job.data.train[0]), messages)
    with pytest.raises(UserError, match="message 2 contains </s>, which train_on=all"):
        prepare(kind, "\nA:\n", [{"messages": messages}], **{"dataset.train_on": "all"})


def test_eos_is_appended_where_the_template_writes_no_end_token(prepare):
    messages = chat("cat?", "cat", "cat?", "1.")
    job = prepare("byte level", "\nA:\n", [{"messages": messages}], end="")
    assert_trained_as_prompted(job, turns_of(job.data.train[0]), messages)
    assert job.end_tokens == (job.chat_format.tokenizer.named_id("eos_token"),)
