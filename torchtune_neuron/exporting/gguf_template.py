"""The chat template for a GGUF file, adjusted so that llama.cpp produces the same token ids as training."""

import json
import re
from typing import Any

from torchtune_neuron.exporting.gguf_image_parts import with_images
from torchtune_neuron.exporting.trained_tools import as_llama_cpp_passes
from torchtune_neuron.tokenizers import ChatFormat, Tokenizer
from torchtune_neuron.tokenizers.exported_template import literal, reads
from torchtune_neuron.tokenizers.json_tokenizer import JsonTokenizer
from torchtune_neuron.utils.files import read_json

_QUESTION = [{"role": "user", "content": "Hello"}]


def gguf_templates(chat_format: ChatFormat, tools: list[Any]) -> dict[str, str]:
    """Returns the exported templates by name, with fixes for the ways in which llama.cpp differs from transformers."""
    templates = chat_format.exported_templates()
    markers = stripping_tokens(chat_format.tokenizer)
    return {
        name: _undoing_defaults(chat_format, source)
        + _restoring(tools)
        + _with_stripping(with_images(_portable(source), chat_format), markers)
        for name, source in templates.items()
    }


def _undoing_defaults(chat_format: ChatFormat, source: str) -> str:
    """Returns Jinja that resets the variables that llama.cpp sets in every request, whatever the client sent."""
    lines = [f"{{%- set {name} = not_given %}}\n" for name in ("date_string", "datetime") if reads(source, name)]
    for name in ("tools", "documents"):  # llama.cpp leaves these undefined, where transformers passes None
        if reads(source, name):
            lines.append(f"{{%- if {name} is not defined %}}{{%- set {name} = none %}}{{%- endif %}}\n")
    thinking = chat_format.render(_QUESTION, prompt=True, variables={"enable_thinking": True})
    # llama.cpp turns enable_thinking on by default, so clients control reasoning with the variable `think` instead.
    if thinking != chat_format.render(_QUESTION, prompt=True):
        lines.append("{%- set enable_thinking = think %}\n")
    return "".join(lines)


def _portable(source: str) -> str:
    """Respells what works in Jinja but not in llama.cpp."""
    if not reads(source, "reasoning_content") and "<|channel|>" not in source:  # it renames that key for gpt-oss alone
        source = re.sub(r"\bmessage\.thinking\b", "message.reasoning_content", source)

    def with_defaults(macro: re.Match[str]) -> str:
        """Jinja lets a call leave out any argument of a macro."""
        return f"{macro[1]}{', '.join(f'{name.strip()}=not_given' for name in macro[2].split(','))})"

    return re.sub(r"(\{%-?\s*macro \w+\()(\w+(?:,\s*\w+)*)\)", with_defaults, source)


def _restoring(tools: list[Any]) -> str:
    """Returns Jinja that gives each tool of training the keys that llama.cpp takes from it, such as `return`."""
    choices = "".join(
        f"{literal(tool)} if text == {literal(passed)} else "
        for tool in tools
        if (passed := json.dumps(as_llama_cpp_passes(tool), ensure_ascii=False)) != json.dumps(tool, ensure_ascii=False)
    )
    if not choices:
        return ""
    return (
        "{%- if tools %}{%- set restored = namespace(tools=[]) %}{%- for tool in tools %}"
        "{%- set text = tool | tojson %}"
        f"{{%- set whole = {choices}tool %}}{{%- set restored.tools = restored.tools + [whole] %}}"
        "{%- endfor %}{%- set tools = restored.tools %}{%- endif %}\n"
    )


def stripping_tokens(tokenizer: Tokenizer) -> dict[str, tuple[bool, bool]]:
    """Returns the added tokens that absorb adjacent white space, each with its `lstrip` and `rstrip` flags."""
    if not isinstance(tokenizer, JsonTokenizer):
        return {}
    stored = {token["id"]: token for token in read_json(tokenizer.file).get("added_tokens", ())}
    sides = {
        token["content"]: (bool(token.get("lstrip")), bool(token.get("rstrip")))
        for token in (tokenizer.declared_tokens() | stored).values()
    }
    return {text: flags for text, flags in sides.items() if any(flags)}


def stripped_around(text: str, markers: dict[str, tuple[bool, bool]]) -> str:
    """Returns the text without the white space that `markers` absorb."""
    for marker, (before, after) in markers.items():
        if marker in text:
            pattern = (r"\s*" if before else "") + re.escape(marker) + (r"\s*" if after else "")
            text = marker.join(re.split(pattern, text))
    return text


def _with_stripping(source: str, markers: dict[str, tuple[bool, bool]]) -> str:
    """Wraps a template so that it removes the white space, since GGUF cannot record that a token absorbs it."""
    if not markers:
        return source
    listed = literal([[text, before, after] for text, (before, after) in markers.items()])
    return (
        f"{{% set rendered %}}\n{source.removesuffix(chr(10))}{{{{ '' }}}}{{% endset %}}"
        "{%- set stripped = namespace(text=rendered) %}"
        f"{{%- for marker, before, after in {listed} if marker in rendered %}}"
        "{%- set parts = stripped.text.split(marker) %}{%- set stripped.text = '' %}"
        "{%- for part in parts %}"
        "{%- set start = part.lstrip() if after and not loop.first else part %}"
        "{%- set kept = start.rstrip() if before and not loop.last else start %}"
        "{%- set stripped.text = stripped.text ~ kept ~ ('' if loop.last else marker) %}"
        "{%- endfor %}{%- endfor %}{{- stripped.text }}"
    )


def model_name(name: str) -> str:
    """Respells names such as phi-3, since llama.cpp changes its tokenization when a model's name contains them."""
    return re.sub(r"(?i)(phi)-?(3)", r"\1 \2", re.sub(r"(?i)(modern)-(bert)", r"\1 \2", name))
