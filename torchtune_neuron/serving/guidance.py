"""Keeps a completion within a grammar, with llguidance's token masks."""

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.tokenizers import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance compiles a chain of rules recursively, and an overflow of its stack would end the process.
_STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()


class Guide:
    """One completion's place in a grammar. After an `error`, it allows only a stop token."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def allowed(self) -> bytes:
        return self._matcher.compute_bitmask()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def after(self, tokens: Sequence[int]) -> "Guide":
        """Returns a copy that has taken in these tokens."""
        matcher = self._matcher.deep_copy()
        if tokens:
            matcher.consume_tokens(list(tokens))
        return Guide(matcher)


class Guidance:
    """Compiles grammars for one vocabulary."""

    def __init__(
        self, tokenizer: Tokenizer, token_bytes: list[bytes], stop_tokens: Collection[int], markers: str
    ) -> None:
        """A special token that occurs in `markers` matches its own text. The others can never be picked."""
        hidden = {tokenizer.whole_tokens[text] for text in tokenizer.special_tokens if text not in markers}
        self._stop_tokens = sorted(token for token in stop_tokens if token < len(token_bytes))
        self._vocabulary = _Vocabulary(tokenizer, token_bytes, sorted({*hidden, *self._stop_tokens}))

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        if not self._stop_tokens:
            raise Refusal("This model has no stop token, so a reply cannot be made to end with its JSON or its call.")
        self._vocabulary.eos_token_id = self._stop_tokens[0]
        return LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=self._stop_tokens)

    def guide(self, grammar: str) -> Guide:
        with ThreadPoolExecutor(1) as thread, _stack_size_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(self._compile, grammar)
            finally:
                threading.stack_size(usual)
        return compiled.result()

    def _compile(self, grammar: str) -> Guide:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some schemas turn out to be too complex only now
        if matcher.is_error():
            raise schema_refusal(matcher.get_error())
        return Guide(matcher)


def schema_refusal(error: str) -> Refusal:
    reason = error.strip().partition("\n")[0].rpartition("JSON schema: ")[2].rstrip(".")
    return Refusal(f"The schema cannot be enforced: {reason}. Simplify it.")


class _Vocabulary:
    """A tokenizer as llguidance's wrapper reads it."""

    bos_token_id, eos_token_id = None, 0

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes], special_token_ids: list[int]) -> None:
        self._tokenizer, self.tokens, self.special_token_ids = tokenizer, tokens, special_token_ids

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_continuation(text.decode())
