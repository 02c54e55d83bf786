"""A chat template for the GGUF file, with which llama.cpp gives the token ids of training."""

import re

from torchtune_neuron.tokenizers import ChatFormat, Tokenizer
from torchtune_neuron.tokenizers.exported_template import literal, reads
from torchtune_neuron.tokenizers.json_tokenizer import JsonTokenizer
from torchtune_neuron.utils.files import read_json

_QUESTION = [{"role": "user", "content": "Hello"}]


def gguf_templates(chat_format: ChatFormat) -> dict[str, str]:
    """The exported templates by name, guarded against what llama.cpp does otherwise than transformers."""
    templates = chat_format.exported_templates()
    markers = swallowing_markers(chat_format.tokenizer)
    return {name: _undoing_defaults(chat_format, x) + _swallowing(x, markers) for name, x in templates.items()}


def _undoing_defaults(chat_format: ChatFormat, source: str) -> str:
    """llama.cpp sets some variables in every request, so a template cannot tell them from a client's choice."""
    lines = [f"{{%- set {name} = not_given %}}\n" for name in ("date_string", "datetime") if reads(source, name)]
    for name in ("tools", "documents"):  # and it leaves these undefined, where transformers gives None
        if reads(source, name):
            lines.append(f"{{%- if {name} is not defined %}}{{%- set {name} = none %}}{{%- endif %}}\n")
    thinking = chat_format.render(_QUESTION, prompt=True, variables={"enable_thinking": True})
    if thinking != chat_format.render(_QUESTION, prompt=True):  # it turns thinking on, so clients get another switch
        lines.append("{%- set enable_thinking = think %}\n")
    return "".join(lines)


def swallowing_markers(tokenizer: Tokenizer) -> dict[str, tuple[bool, bool]]:
    """The added tokens that take the white space beside them: for each, whether before it, and whether after it."""
    if not isinstance(tokenizer, JsonTokenizer):
        return {}
    stored = {each["id"]: each for each in read_json(tokenizer.file).get("added_tokens", ())}
    sides = {
        each["content"]: (bool(each.get("lstrip")), bool(each.get("rstrip")))
        for each in (tokenizer.declared_tokens() | stored).values()
    }
    return {text: each for text, each in sides.items() if any(each)}


def swallowed(text: str, markers: dict[str, tuple[bool, bool]]) -> str:
    """The text without the white space that `markers` take."""
    for marker, (before, after) in markers.items():
        if marker in text:
            pattern = (r"\s*" if before else "") + re.escape(marker) + (r"\s*" if after else "")
            text = marker.join(re.split(pattern, text))
    return text


def _swallowing(source: str, markers: dict[str, tuple[bool, bool]]) -> str:
    """A GGUF file cannot say that a token takes white space, so the template removes it."""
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
    """llama.cpp splits text differently for a model whose name holds one of a few words."""
    return re.sub(r"(?i)(phi)-?(3)", r"\1 \2", re.sub(r"(?i)(modern)-(bert)", r"\1 \2", name))
