"""Ollama's Modelfile. Ollama reads no Jinja, so a Go template is pieced together from what ours renders."""

import re
from pathlib import Path

from torchtune_neuron.console import log
from torchtune_neuron.errors import UserError
from torchtune_neuron.exporting.gguf_vocabulary import opening_token
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.template import TemplateRefusal

_FIRST_LINE = "# Written by `tune export`, which will overwrite this file while this line is here."
_MARK = "Zq7mark{}Zq7"


def require_replaceable(modelfile: Path) -> None:
    if modelfile.exists() and not (modelfile.is_file() and modelfile.read_bytes().startswith(_FIRST_LINE.encode())):
        raise UserError(f"{modelfile} is your own, and would be overwritten. Export to another folder.")


def modelfile_text(gguf_name: str, saved: SavedModel) -> str:
    system_prompt = saved.dataset_options.get("system_prompt")
    lines = [_FIRST_LINE, f"FROM ./{gguf_name}", f'TEMPLATE """{_go_template(saved.chat_format, system_prompt)}"""']
    # Ollama's parser has no escapes, and drops what it cannot print. The template holds any prompt exactly.
    if system_prompt and '"' not in system_prompt and system_prompt.replace("\n", "").isprintable():
        lines.append(f'SYSTEM """{system_prompt}"""')
    stops = (saved.chat_format.tokenizer.decode([token]) for token in sorted(saved.stop_tokens))
    lines += [f'PARAMETER stop "{text}"' for text in stops if text and text.isprintable() and '"' not in text]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]  # as `tune generate` and `tune eval` answer
    return "\n".join(lines) + "\n"


def _go_template(chat_format: ChatFormat, system_prompt: str | None) -> str:
    alone, turns = _between(chat_format, "user"), _between(chat_format, "user", "assistant", "user")
    if not (alone and turns):
        raise UserError("The chat template does not write each message once and in order, so Ollama cannot use it.")
    (opening, asking), (_, before_answer, before_question, _) = alone, turns
    system = _between(chat_format, "system", "user")
    expected = system and [*system[:2], before_answer, before_question, asking]
    if turns[0] != opening or expected != _between(chat_format, "system", "user", "assistant", "user"):
        log.warning("The chat template rewrites earlier turns, which Ollama cannot. Only its first answer is exact.")
    start = _printed(opening)
    if system:
        default = _printed(system[0] + system_prompt + system[1]) if system_prompt else start
        start = (
            f"{{{{ if .System }}}}{_printed(system[0])}{{{{ .System }}}}{_printed(system[1])}{{{{ else }}}}{default}"
        )
        start += "{{ end }}"
    answer = f"{_printed(before_answer)}{{{{ .Content }}}}{_printed(before_question)}"
    each = f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{{{{ else if eq .Role "assistant" }}}}{answer}{{{{ end }}}}'
    return f"{start}{{{{ range .Messages }}}}{each}{{{{ end }}}}{_printed(asking)}"


def _between(chat_format: ChatFormat, *roles: str) -> list[str] | None:
    """What the template writes before, between and after messages of these roles, if it writes each once."""
    messages = [{"role": role, "content": _MARK.format(index)} for index, role in enumerate(roles)]
    try:
        text = chat_format.render(messages, prompt=True).removeprefix(opening_token(chat_format))
    except TemplateRefusal:
        return None
    pieces = re.split(_MARK.format(r"(\d)"), text)
    return pieces[::2] if pieces[1::2] == [str(index) for index in range(len(roles))] else None


def _printed(text: str) -> str:
    """An action that prints text as it is, whatever quotes and braces it holds."""
    escapes = {"\n": r"\n", "\\": r"\\"}
    escaped = (escapes.get(x) or (x if x.isprintable() and x != '"' else rf"\U{ord(x):08x}") for x in text)
    return f'{{{{ "{"".join(escaped)}" }}}}' if text else ""
