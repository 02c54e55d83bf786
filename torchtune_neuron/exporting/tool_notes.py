"""Tells the user where a server's prompts with tools will differ from those of training."""

import json
from typing import Any

from torchtune_neuron.exporting.go_template import GoTemplate
from torchtune_neuron.exporting.trained_tools import as_ollama_passes
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.message_form import CALLING, QUESTION
from torchtune_neuron.tokenizers.template import TemplateRefusal
from torchtune_neuron.utils.console import log

_NUMBERS = "In earlier calls, both servers write 2.0 as 2, and llama-server keeps six digits of a decimal."
_REMEDY = "For the exact prompts of training, use `tune serve`."
# How Ollama's renderer for Gemma 4 ends a prompt with `CALLING` and its result.
_GEMMA4_RESULT = 'call:f{a:<|"|>b<|"|>}<tool_call|><|tool_response>response:f{value:<|"|>R<|"|>}<tool_response|>'


def announce_template_tools(template: GoTemplate, known: list[Any]) -> None:
    if template.tools_problem:
        log.warning(
            f"Ollama will refuse requests with tools: {template.tools_problem}. "
            "Serve the model with `llama-server --jinja`, or train it with chat_template=chatml."
        )
    elif template.writes_tools:
        recorded = f"Ollama and llama-server write the tools of training ({len(known)}) as they were trained. "
        which = "any other tool" if known else "a tool"
        if template.writes_new_tools:
            others = f"Ollama reorders the schema of {which}, and drops keys such as 'default'."
        else:
            others = f"Ollama will refuse a request with {which}."
        order = "Ollama puts a call's arguments in the order of the schema."
        log.info(f"{recorded if known else ''}{others} {order} {_NUMBERS} {_REMEDY}")
    if template.parser == "olmo3":
        log.warning("llama-server cannot read this model's tool calls. For tools, use Ollama or `tune serve`.")


def announce_gemma4_tools(chat_format: ChatFormat, known: list[Any]) -> None:
    """Ollama has its own code for Gemma 4's prompts, which no Modelfile can correct."""

    def text(tools: list[Any], *turns: dict[str, Any]) -> str:
        try:
            return chat_format.render([QUESTION, *turns], tools, prompt=True)
        except TemplateRefusal:
            return ""

    passed = [{"type": "function", "function": json.loads(as_ollama_passes(tool))} for tool in known]
    changed = [new["function"]["name"] for old, new in zip(known, passed, strict=True) if text([old]) != text([new])]
    problems = [f"drops part of the schema of {', '.join(changed)}"] if changed else []
    if _GEMMA4_RESULT not in text(known, CALLING, {"role": "tool", "name": "f", "content": "R"}):
        problems.append("writes calls and results differently from this chat template")
    if problems:
        log.warning(f"Ollama {' and '.join(problems)}. For tools, use `llama-server --jinja` or `tune serve`.")
    elif known:
        log.info(f"{_NUMBERS} Ollama writes null as <nil>, and needs each result's tool_name. {_REMEDY}")
