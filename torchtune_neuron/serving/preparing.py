"""Does all that a request needs before the sampler takes it, and refuses it if it cannot be obeyed."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.serving.choice import Reading
from torchtune_neuron.serving.grammar import Grammar, markers_of, needs_grammar
from torchtune_neuron.serving.guidance import Guidance, Guide
from torchtune_neuron.serving.prompts import Prompts
from torchtune_neuron.serving.protocol import ChatRequest, read_request
from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.tokenizers.reply_markers import pieces
from torchtune_neuron.tokenizers.unfinished_replies import Layout, UnfinishedReplyReader
from torchtune_neuron.utils.seeds import derive_seed

_PROMPT_END = 256  # how many of a prompt's last tokens are decoded, to see whether it opens a reasoning block
_PROBE = {"messages": [{"role": "user", "content": "What is 12 times 13?"}]}


class Prepared(NamedTuple):
    sampler_request: Request
    guide: Guide | None
    reading: Reading


class Preparer:
    """It needs no weights, apart from `probe_reasoning`, and several threads may use it at once."""

    def __init__(self, saved: SavedModel, name: str, max_new_tokens: int) -> None:
        self.name, self._max_new_tokens = name, max_new_tokens
        self._tokenizer = tokenizer = saved.chat_format.tokenizer
        self._prompts = Prompts(saved.chat_format, saved.base.architecture.max_seq_len)
        self._reader, self._token_bytes = UnfinishedReplyReader(saved.chat_format), tokenizer.token_bytes()
        stop_tokens = saved.stop_tokens
        self._stop_texts = [text for text, token in tokenizer.whole_tokens.items() if token in stop_tokens]
        self._guidance = Guidance(tokenizer, self._token_bytes, stop_tokens, markers_of(self._reader.layout("")))
        self._unused_openings: set[str] = set()

    def probe_reasoning(self, make_sampler: Callable[[], Sampler]) -> None:
        """Finds the reasoning tags that the template offers, and that the model does not write when it is left free.

        If such a tag takes several tokens, a grammar would complete it as soon as the model picked `<` for any other
        reason. The model would then be inside a block that it never learned to close.
        """
        openings = (kind.opening.strip() for kind in self._reader.layout("").reasoning)
        spelled = {tag for tag in openings if pieces(tag) == [tag] and tag not in self._tokenizer.whole_tokens}
        if not spelled:
            return
        try:
            prompt = self._prompts.build(ChatRequest.model_validate(_PROBE), None)
        except Refusal:  # the template needs more than a question
            return
        request = Request(prompt.ids, 2 + max(map(len, spelled)), [0], Sampling(temperature=0))
        ((completion,),) = make_sampler().complete([request])
        start = self._tokenizer.decode(completion.tokens).lstrip()
        self._unused_openings = {tag for tag in spelled if not start.startswith(tag)}

    def prepare(self, body: bytes) -> Prepared:
        request, tools = read_request(body)
        if request.model not in (None, self.name):
            message = f"The model here is {self.name!r}. Ask for that, or serve it with --name {request.model!r}."
            raise Refusal(message, "model", code="model_not_found")
        if tools and not self._reader.reads_calls:
            raise Refusal(
                "This model's chat template has no way to write a tool call. Leave tools out, use another model, or "
                "finetune this one with chat_template=chatml.",
                "tools",
            )
        prompt = self._prompts.build(request, tools)
        prompt_end, guide = self._tokenizer.decode(prompt.ids[-_PROMPT_END:]), None
        if needs_grammar(request):
            guide = self._guidance.guide(Grammar(request, self._layout(request, prompt_end), self._stop_texts).text)
        seed = secrets.randbits(63) if request.seed is None else request.seed
        sampler_request = Request(
            prompt.ids,
            request.max_completion_tokens or request.max_tokens or self._max_new_tokens,
            [derive_seed(seed, "choice", index, len(prompt.ids)) for index in range(request.n)],
            Sampling(temperature=request.temperature, top_k=request.top_k, top_p=request.top_p),
            top_tokens=request.top_logprobs if request.logprobs else None,
            images=prompt.images,
        )
        return Prepared(sampler_request, guide, Reading(request, tools, prompt_end, self._reader, self._token_bytes))

    def _layout(self, request: ChatRequest, prompt_end: str) -> Layout:
        layout = self._reader.layout(prompt_end)
        asks_to_reason = request.reasoning_effort or request.chat_template_kwargs
        if layout.is_reasoning_open or asks_to_reason or request.response_format.answer_schema is None:
            return layout
        used = [kind for kind in layout.reasoning if kind.opening.strip() not in self._unused_openings]
        return layout._replace(reasoning=used)
