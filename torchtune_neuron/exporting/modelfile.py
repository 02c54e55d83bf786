"""Ollama's Modelfile, with which Ollama asks the model as training did."""

from pathlib import Path

from torchtune_neuron.exporting.gguf_template import swallowed, swallowing_markers
from torchtune_neuron.exporting.gguf_vocabulary import opening_token
from torchtune_neuron.exporting.go_template import go_template
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.json_tokenizer import JsonTokenizer
from torchtune_neuron.tokenizers.template import Message, TemplateRefusal
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

_FIRST_LINE = "# Written by `tune export`, which will overwrite this file while this line is here."
_SHORTEST_CONTEXT, _CONTEXT_WITHOUT_RECORD = 4096, 32768
_ROLES = ("system", "user", "assistant", "user")


class NotForOllama(Exception):
    """Why Ollama would give this model other prompts than it was trained on."""


def require_replaceable(modelfile: Path) -> None:
    if modelfile.exists() and not (modelfile.is_file() and modelfile.read_bytes().startswith(_FIRST_LINE.encode())):
        raise UserError(f"{modelfile} is your own, and would be overwritten. Export to another folder.")


def modelfile_text(gguf_name: str, saved: SavedModel) -> str:
    """Where Ollama would ask the model otherwise than training did, a Modelfile that says so, which Ollama refuses."""
    chat_format = saved.chat_format
    has_renderer = str(saved.base.architecture.hf_config.get("model_type")).startswith("gemma4")
    try:
        prompting = _gemma4_renderer(chat_format) if has_renderer else _template(chat_format)
    except NotForOllama as reason:
        log.warning(refusal := f"{gguf_name} is for llama.cpp only, and Ollama will refuse its Modelfile: {reason}.")
        return f"{_FIRST_LINE}\n# {refusal}\n"
    lines = [_FIRST_LINE, f"FROM ./{gguf_name}", *prompting]
    stops = (chat_format.tokenizer.decode([token]) for token in sorted(saved.stop_tokens))
    lines += [f'PARAMETER stop "{text}"' for text in stops if text and text.isprintable() and '"' not in text]
    lines += [f"PARAMETER num_ctx {_context(saved)}"]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]  # as `tune generate` and `tune eval` answer
    return "\n".join(lines) + "\n"


def _context(saved: SavedModel) -> int:
    """Room for twice the longest sequence of training, since Ollama cuts a longer prompt in silence."""
    longest = saved.prompting and saved.prompting.longest_sequence
    wanted = max(_SHORTEST_CONTEXT, 1024 * -(-2 * longest // 1024)) if longest else _CONTEXT_WITHOUT_RECORD
    return min(wanted, max(saved.base.architecture.max_seq_len, longest or 0))


def _template(chat_format: ChatFormat) -> list[str]:
    markers, opening = swallowing_markers(chat_format.tokenizer), opening_token(chat_format)

    def render(messages: list[Message]) -> str:
        return swallowed(chat_format.render(messages, prompt=True), markers).removeprefix(opening)

    if (template := go_template(render)) is None:
        raise NotForOllama("its chat template writes the turns of a chat in a way that Ollama's templates cannot")
    return [f'TEMPLATE """{template}"""', *_system_line(chat_format)]  # the template holds any system prompt exactly


def _system_line(chat_format: ChatFormat) -> list[str]:
    """Nothing for a system prompt that a Modelfile cannot hold: it has no escapes, and drops what cannot be printed."""
    prompt = chat_format.system_prompt
    if not prompt or '"""' in prompt or not prompt.replace("\n", "").replace("\t", "").isprintable():
        return []
    return [f'SYSTEM """{prompt}"""']


def _gemma4_renderer(chat_format: ChatFormat) -> list[str]:
    """Ollama ignores a template for Gemma 4, so this picks the one of its own renderers that writes what ours does."""
    if chat_format.system_prompt and not _system_line(chat_format):
        raise NotForOllama(
            'a Modelfile cannot hold its system prompt, which has """ or a character that is not printed'
        )
    if not isinstance(chat_format.tokenizer, JsonTokenizer):
        raise NotForOllama("Ollama needs the merges of a tokenizer.json for Gemma 4, and this model has none")
    messages = [{"role": role, "content": text} for role, text in zip(_ROLES, "SQAR", strict=True)]
    try:
        text = chat_format.render(messages, prompt=True).removeprefix(
            chat_format.tokenizer.named_tokens.get("bos_token", "")
        )
    except TemplateRefusal:
        text = ""
    turns = "S<turn|>\n<|turn>user\nQ<turn|>\n<|turn>model\nA<turn|>\n<|turn>user\nR<turn|>\n<|turn>model\n"
    # Thinking is on by default under one parser, and off under the other.
    choices = {
        f"<|turn>system\n{turns}": ("gemma4-small", "gemma4-no-thinking"),
        f"<|turn>system\n{turns}<|channel>thought\n<channel|>": ("gemma4-large", "gemma4-no-thinking"),
        f"<|turn>system\n<|think|>\n{turns}": ("gemma4-small", "gemma4"),
    }
    if text not in choices:
        raise NotForOllama("Ollama writes every Gemma 4 prompt in its own way, which differs from this chat template")
    renderer, parser = choices[text]
    return [f"RENDERER {renderer}", f"PARSER {parser}", *_system_line(chat_format)]
