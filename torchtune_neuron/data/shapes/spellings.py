"""Other tools' names for the parts of a chat. Keys are matched in lower case, and the first one present is used.

The tables cover OpenAI's two APIs, Anthropic, Gemini, Bedrock, ShareGPT, LangChain, LLaMA-Factory, ms-swift, axolotl
and torchtune. The modules `messages`, `tools` and `cells` translate with them, so later code sees only our names.
"""

import re
from typing import Any


def _meanings(**spellings: str) -> dict[str, str]:
    return {spelling: meaning for meaning, listed in spellings.items() for spelling in listed.split()}


# Messages
ROLE_KEYS = ("role", "from", "type")
ROLES = _meanings(
    system="system developer",
    user="user human prompter",
    assistant="assistant gpt model bot ai chatgpt bing bard function_call tool_call",
    tool="tool function observation ipython tool_response function_response function_call_output environment",
)
CALLING_ROLES = ("function_call", "tool_call")  # their content is the call
CONTENT_KEYS = ("content", "value", "text", "parts", "output")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALLS_KEYS = ("tool_calls", "function_call", "tool_call", "toolcalls", "functioncall")
THINKING_SWITCHES = ("enable_thinking", "thinking")  # chat template variables

# Other message keys that carry meaning. The row is refused unless the chat template reads them.
TEXT_KEYS = (
    "function_calls", "functions", "tools", "documents", "context", "tool_plan", "thought", "thoughts", "analysis",
    "content_blocks", "response_format",
)  # fmt: skip
IMAGE_KEYS = ("image", "images", "image_url")  # these images go before the message's text
MEDIA_KEYS = ("audio", "audios", "video", "videos", "files", "attachments")
REASONING_DETAILS_KEYS = ("reasoning_details", "thinking_blocks")  # redundant if the message has plain reasoning
USUAL_VALUES: dict[str, tuple[Any, ...]] = {  # the values with which each key has no effect
    "channel": ("final",),
    "recipient": ("all", "user", "assistant"),
    "eot": (True,),
    "end_turn": (True,),
    "ipython": (False,),
    "prefix": (False,),
    "partial": (False,),
    "train_on_eos": ("turn", "all"),
}

# Keys that weight or mask a turn's loss
WEIGHT_KEYS = (
    "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "loss", "compute_loss", "train", "training",
    "trainable", "train_on", "learn",
)  # fmt: skip
UNTRAINED_KEYS = ("masked", "mask", "ignore", "skip_loss", "no_loss")
PARTLY_TRAINED_KEYS = ("train_detail", "training_detail", "train_details", "training_details")
TRUTHS = {"true": True, "yes": True, "on": True, "enabled": True, "false": False, "no": False, "off": False}
TRUTHS |= {"disabled": False, "none": False}
EFFORTS = ("minimal", "low", "medium", "high", "xhigh")

# Content blocks are identified by their `type` or, if they have none, by their only key
BLOCK_TYPES = _meanings(
    text="text input_text output_text",
    reasoning="thinking reasoning",
    call="tool_use tool_call function_call",
    result="tool_result",
    image="image image_url input_image",
)
BLOCK_KEYS = _meanings(
    text="text",
    call="functioncall function_call tooluse",
    result="functionresponse function_response toolresult",
    image="image image_url inline_data inlinedata",
)
# Where an image's block, or a cell of `datasets`, has the image. Each may be another such object.
IMAGE_REFERENCE_KEYS = (
    "bytes", "image", "image_url", "url", "path", "base64", "data", "source", "inline_data", "inlinedata", "value",
    "content",
)  # fmt: skip
BLOCK_TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning")
BLOCK_NOTES = {"cache_control", "citations", "annotations", "thought", "thoughtsignature", "thought_signature"}
RESULT_KEYS = ("content", "response", "output", "value")

# Tool calls and tool schemas
NAME_KEYS = ("name", "function", "tool_name", "tool")
ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input", "params", "kwargs", "tool_input")
CALL_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "tooluseid", "id")
CALL_NOTES = {"type", "index", "status"}
TOOL_LIST_KEYS = ("function_declarations", "functiondeclarations", "tools", "toolspec")
SCHEMA_KEYS = ("input_schema", "inputschema", "parametersjsonschema")

# The text that opens and closes a reasoning block
THOUGHT_MARKS = (("<think>", "\n</think>\n\n"), ("<|channel>thought", "\n<channel|>"), ("[THINK]", "[/THINK]"))

# Matches the start of a turn in text that a chat template has already rendered
TURN_OPENING = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>)?\s*"  # noqa: RUF001
    r"(<\|(im_start|start_header_id|system|user|assistant)\|>|<start_of_turn>|\[INST\]|<｜(User|Assistant)｜>)"  # noqa: RUF001
)


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)
