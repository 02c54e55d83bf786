"""A tiny random model that calls tools often, since each call is one token and the model favours those tokens."""

import json

import tokenizers
import torch

from tests.support import tiny


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


ADD, ADD_MORE, UNKNOWN = call_of("add", a=1, b=2), call_of("add", a=30, b=4), call_of("nothing")
BROKEN = '<tool_call>\n{"name": "add", "argum'
END = "<|im_end|>"


def write_model(folder, family="llama", calls=(ADD, ADD_MORE), letters="re"):
    """Writes a model that samples only `calls`, `letters` and the end of its turn. It needs chat_template=chatml."""
    folder.mkdir(parents=True)
    tiny.write_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(calls))
    tokenizer.save(str(folder / "tokenizer.json"))
    model = tiny.hf_model(family, max_position_embeddings=4096, tie_word_embeddings=False)
    with torch.no_grad():
        # The first feature stays at 1 in every layer, so the head's first column acts as a bias.
        model.get_input_embeddings().weight[:, 0] = 1
        for name, weight in model.named_parameters():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                weight[0] = 0
        head = model.get_output_embeddings().weight
        head *= 0.3
        head[:, 0] = -100
        head[[tokenizer.token_to_id(text) for text in (*calls, *letters, END)], 0] = 0
        head[tokenizer.token_to_id(END), 0] = 0.5
    model.save_pretrained(folder)
    return folder


def rollouts(output):
    return [json.loads(line) for line in (output / "rollouts.jsonl").read_text().splitlines()]
