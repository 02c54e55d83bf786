"""Images reach the model as they do in transformers."""

import base64
import io

import openai
import pytest
import torch

from tests.support.serving import serving
from tests.support.vision_models import hf_inputs, hf_processor, image_chat, picture, vision_model, write_vision_model


def part(content):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(content).decode()}}


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def asking(*contents, text="red cat"):
    return [{"role": "user", "content": [*map(part, contents), {"type": "text", "text": text}]}]


@pytest.mark.parametrize(
    "family", ["idefics3", *(pytest.param(each, marks=pytest.mark.long) for each in ("qwen3_5", "gemma3"))]
)
def test_a_chat_with_images_has_the_log_probabilities_of_transformers(family, tmp_path):
    write_vision_model(tmp_path, family)
    pictures = [picture(0), picture(1, 20, 40)]
    inputs = hf_inputs(hf_processor(tmp_path), image_chat("red cat", images=2), pictures, add_generation_prompt=True)
    with torch.no_grad():
        expected = vision_model(family)(**inputs).logits[0, -1].log_softmax(0)
    with serving(tmp_path) as served:
        completion = served.ask(asking(*map(png, pictures)), max_tokens=1, logprobs=True, top_logprobs=5, temperature=0)
        chat_format = served.loaded.chat_format
        assert completion.usage.prompt_tokens == inputs["input_ids"].shape[1]
        found = [entry.logprob for entry in completion.choices[0].logprobs.content[0].top_logprobs]
        assert found == pytest.approx(expected[: chat_format.tokenizer.vocab_size].topk(5).values.tolist(), abs=2e-4)

        typed = chat_format.image_processor.placeholder + chat_format.image_processor.feature_token
        assert served.ask(asking(png(pictures[0]), text=typed), max_tokens=1).usage.completion_tokens == 1
        for contents, message in (([png(pictures[0])[:200]], "damaged"), ([b""] * 33, "limit of 32 images")):
            with pytest.raises(openai.BadRequestError, match=message):
                served.ask(asking(*contents))
