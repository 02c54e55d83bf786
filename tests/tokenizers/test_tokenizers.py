"""Compares our token ids with those of each tokenizer's reference implementation."""

import random

import pytest
import sentencepiece
import tokenizers
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support import real, tiny
from torchtune_neuron import UserError
from torchtune_neuron.tokenizers import ChatFormat, Tokenizer, load_tokenizer
from torchtune_neuron.tokenizers.piecewise import LLAMA3_PATTERN
from torchtune_neuron.utils.hub import ModelFiles

PIECES = [
    *" \n\t\r\u00a0\u3000\x1c",
    "  ",
    "\n\n",
    "cat",
    "It's",
    "'ll",
    "2024",
    "3.14",
    "?!",
    "é",
    "e\u0301",
    "日本語",
    "🙂",
    "𝕏",
    "_",
    "<|im_end|>",
]


def random_texts(count=300):
    draw = random.Random(0)
    return ["".join(draw.choices(PIECES, k=draw.randint(1, 14))) for _ in range(count)]


def test_tiktoken_ids_equal_metas():
    ours, theirs = load_tokenizer(real.LLAMA3), MetaTokenizer(real.LLAMA3)
    assert ours.whole_tokens == theirs.special_tokens
    for text in [*random_texts(), "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"]:
        ids = theirs.encode(text, bos=False, eos=False, allowed_special="all")
        assert (ours.encode(text), ours.decode(ids)) == (ids, text)


@pytest.mark.parametrize("file", [real.MISTRAL_V1, real.MISTRAL_V3], ids=["v1", "v3"])
def test_sentencepiece_ids_equal_the_librarys(file):
    ours, theirs = load_tokenizer(file), sentencepiece.SentencePieceProcessor(model_file=str(file))
    assert [each.ids for each in ours.encode_batch(random_texts())] == theirs.encode(random_texts())
    assert ours.decode(ours.encode("<s>one</s> two")) == "<s>one</s> two"


def test_a_mistral_chat_equals_mistrals_own_encoding(model_of, tmp_path):
    messages = tiny.chat("Hello there", "Hi!", "What is 2+2?")
    folder = real.with_tokenizer(model_of(), tmp_path, real.MISTRAL_V3)
    chat_format = ChatFormat(load_tokenizer(folder))
    expected = MistralTokenizer.from_file(str(real.MISTRAL_V3)).encode_chat_completion(
        ChatCompletionRequest(messages=messages)
    )
    assert "built-in 'inst'" in chat_format.description
    assert chat_format.tokenizer.encode(chat_format.render(messages, prompt=True)) == expected.tokens


@pytest.mark.parametrize("file", [real.LLAMA3, real.MISTRAL_V1], ids=["tiktoken", "sentencepiece"])
def test_a_range_of_characters_is_covered_by_its_tokens(file):
    tokenizer = load_tokenizer(file)
    for before, inside in zip(random_texts(60), reversed(random_texts(60)), strict=True):
        text = f"{before}\n{inside}\nafter"
        ((ids, [(start, end)]),) = tokenizer.encode_ranges([text], [[(len(before) + 1, len(before) + 1 + len(inside))]])
        assert len(tokenizer.decode(ids[:start]).rstrip("\ufffd")) <= len(before) + 1
        assert tokenizer.decode(ids[:end]).startswith(f"{before}\n{inside}")
        assert "after" not in tokenizer.decode(ids[:end])


@pytest.mark.hub
@pytest.mark.parametrize("splitter", ["its own", "llama 3's"])
def test_encoding_each_distinct_word_once_changes_nothing(splitter, tmp_path):
    file = ModelFiles.find(tiny.SMOLLM).folder / "tokenizer.json"
    if splitter != "its own":
        backend, stages = tokenizers.Tokenizer.from_file(str(file)), tokenizers.pre_tokenizers
        backend.normalizer = tokenizers.normalizers.NFC()
        split = stages.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated")
        backend.pre_tokenizer = stages.Sequence([split, stages.ByteLevel(add_prefix_space=False, use_regex=False)])
        backend.save(str(file := tmp_path / "tokenizer.json"))
    tokenizer, texts, draw = load_tokenizer(file), random_texts(3000), random.Random(1)
    assert tokenizer.keeps_words_apart()
    # Ranges start and end at a visible ASCII character, as a turn does.
    texts = [f"{text}A{draw.choice(texts)}.{draw.choice(texts)}" for text in texts]
    ranges = [[(text.index("A"), text.rindex(".") + 1)] for text in texts]
    assert tokenizer.encode_ranges(texts, ranges) == Tokenizer.encode_ranges(tokenizer, texts, ranges)


@pytest.mark.parametrize(("name", "content"), [("tokenizer.json", "{"), ("tokenizer.model", "junk"), ("other", "")])
def test_a_broken_or_missing_tokenizer_is_named(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=r"not a tokenizer|has no tokenizer"):
        load_tokenizer(tmp_path)


def test_tekken_equals_mistrals_own_encoding_and_is_exported(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/tekken.json").write_bytes(real.TEKKEN.read_bytes())
    ChatFormat(load_tokenizer(tmp_path / "base")).save(tmp_path)
    ours, theirs = ChatFormat(load_tokenizer(tmp_path)), MistralTokenizer.from_file(str(real.TEKKEN))
    plain = theirs.instruct_tokenizer.tokenizer
    assert (ours.tokenizer.file.name, ours.tokenizer.vocab_size) == ("tekken.json", plain.n_words)
    assert all(plain.id_to_piece(token) == text for text, token in ours.tokenizer.whole_tokens.items())
    for text in random_texts():
        ids = plain.encode(text, bos=False, eos=False)
        assert (ours.tokenizer.encode(text), ours.tokenizer.decode(ids)) == (ids, text)
    for messages in (tiny.chat("Hello there", "Hi!", "What is 2+2?"), tiny.chat("Hello", system="Be brief.")):
        expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        assert ours.tokenizer.encode(ours.render(messages, prompt=True)) == expected
