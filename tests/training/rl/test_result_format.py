"""What follows a turn with calls, against transformers' rendering of the whole chat, in each family's template."""

import pytest
import tokenizers
import transformers

from tests.support import real, tiny
from torchtune_neuron import UserError
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.loading import load_tokenizer
from torchtune_neuron.tokenizers.replies import ReplyReader
from torchtune_neuron.training.rl.result_format import ResultFormat

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does.", "parameters": PARAMETERS}} for name in "fg"
]


def formats(folder, name, stop):
    tiny.write_tokenizer(folder, real.packaged("trl", f"chat_templates/{name}.jinja").read_text(encoding="utf-8"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([stop])
    backend.save(str(folder / "tokenizer.json"))
    chat_format = ChatFormat(load_tokenizer(folder))
    return ResultFormat(chat_format, [backend.token_to_id(stop)]), ReplyReader(chat_format)


@pytest.mark.parametrize(
    ("name", "stop", "called"),
    [
        ("qwen2_5", "<|im_end|>", "fg"),
        ("qwen3", "<|im_end|>", "fg"),  # which renders a turn differently once another follows it
        ("qwen3_5_think", "<|im_end|>", "fg"),
        ("lfm2_2_5", "<|im_end|>", "fg"),
        ("olmo3_instruct", "<|im_end|>", "fg"),
        ("llama3_1", "<|eot_id|>", "g"),
        ("gptoss", "<|call|>", "g"),
        ("gemma4", "<|tool_response>", "fg"),
        ("mistral_medium_3_5", "<eos>", "fg"),
    ],
)
def test_results_follow_the_stop_token_as_in_the_whole_chat(tmp_path, name, stop, called):
    ours, reader = formats(tmp_path, name, stop)
    ours.require_tools(reader, TOOLS)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    calls = [
        {"id": own * 9, "type": "function", "function": {"name": own, "arguments": {"a": "LAST"}}} for own in called
    ]
    results = [{"role": "tool", "name": own, "content": f"It is {own}."} for own in called]
    chat = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": calls}]
    chat += [result | {"tool_call_id": result["name"] * 9} for result in results]
    whole = theirs.apply_chat_template(chat, TOOLS, add_generation_prompt=True, tokenize=False)
    expected = whole.rpartition("LAST")[2].partition(stop)[2]
    assert "It is g." in expected
    assert ours.encode(results, TOOLS, None) == theirs.encode(expected, add_special_tokens=False)
    assert theirs.decode(ours.encode(results * 2, TOOLS, None)).count("It is g.") == 2


@pytest.mark.parametrize(
    ("name", "message"), [("smollm2", "chat_template=chatml"), ("gptoss", r"<\|call\|>.*add.*eos_token_id")]
)
def test_a_template_in_which_a_call_could_not_be_answered_is_refused(tmp_path, name, message):
    ours, reader = formats(tmp_path, name, "<|im_end|>")
    with pytest.raises(UserError, match=f"(?is){message}"):
        ours.require_tools(reader, TOOLS)
