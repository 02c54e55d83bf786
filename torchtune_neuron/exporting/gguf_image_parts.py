"""Makes a GGUF file's chat template place images as training did.

llama.cpp gives a template each message as one text, with a marker of its own where an image stands. It then replaces
the marker with the image's features and the tokens around them.
"""

from torchtune_neuron.images import ImageProcessor
from torchtune_neuron.tokenizers import ChatFormat
from torchtune_neuron.tokenizers.exported_template import literal

# Cuts each message at the markers, which are `<__media__>` or have a random word before their last underscores.
_INTO_PARTS = """
{%- set media = namespace(marker='', messages=[], text='', parts=[]) %}
{%- for message in messages %}
{%- set media.text = message.content if message.content is string else '' %}
{%- if message.content and message.content is not string and message.content | length == 1 %}
{%- set media.text = message.content[0].text or '' %}
{%- endif %}
{%- if '<__media' in media.text %}
{%- set media.marker = '<__media' ~ media.text.split('<__media')[1].split('__>')[0] ~ '__>' %}
{%- set media.parts = [] %}
{%- for text in media.text.split(media.marker) %}
{%- if not loop.first %}{%- set media.parts = media.parts + [{'type': 'image'}] %}{%- endif %}
{%- if text %}{%- set media.parts = media.parts + [{'type': 'text', 'text': text}] %}{%- endif %}
{%- endfor %}
{%- set media.messages = media.messages + [{'role': message.role, 'content': media.parts}] %}
{%- elif NEEDS_PARTS and message.content is string %}
{%- set media.messages = media.messages + [{'role': message.role, 'content': [{'type': 'text', 'text': media.text}]}] %}
{%- else %}
{%- set media.messages = media.messages + [message] %}
{%- endif %}
{%- endfor %}
{%- set messages = media.messages %}
""".replace("\n", "")


def with_images(source: str, chat_format: ChatFormat) -> str:
    """Wraps a template so that it gets each image as a part, and its placeholder becomes llama.cpp's marker again."""
    if not (processor := chat_format.image_processor):
        return source
    form, (before, after) = chat_format.image_form, margins(processor)
    if not form.knows_images:  # training wrote the image where it stood in the text, as llama.cpp does
        return source
    marker = f"{literal(before)} ~ media.marker ~ {literal(after)}"
    replaced = f"with_images.replace({literal(processor.marked_placeholder)}, {marker})"
    return (
        _INTO_PARTS.replace("NEEDS_PARTS", literal(form.needs_parts))
        + f"{{%- set with_images %}}\n{source.removesuffix(chr(10))}{{{{ '' }}}}{{% endset %}}"
        f"{{{{- {replaced} if media.marker else with_images }}}}"
    )


def margins(processor: ImageProcessor) -> tuple[str, str]:
    """Returns the white space that training wrote before and after an image, and that llama.cpp leaves out."""
    before, _, after = (text := processor.expansion(processor.layout(1, 1))).partition(text.strip())
    return before, after
