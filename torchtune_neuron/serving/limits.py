"""How much one request may ask for. docs/serving.md states each limit."""

BODY_BYTES = 16 << 20
BODY_SECONDS = 60  # to send a body
NESTING = 64  # levels of JSON
VALUES = 200_000  # in the body's JSON
CHARACTERS_PER_TOKEN = 32  # a longer prompt cannot fit the context, so it is not even tokenized
SCHEMA_BYTES = 64 << 10
SCHEMA_OBJECTS = 2000  # in all of a request's enforced schemas. This bounds how deeply llguidance recurses.
PATTERNS, PATTERN_CHARACTERS = 128, 1000
GRAMMAR_CHARACTERS = 2 << 20
IMAGES = 32
TOOLS = 128
ARGUMENT_FORMS = 256  # alternatives and references in the schema of one argument
CHOICES = 16
STOP_STRINGS, STOP_CHARACTERS = 16, 256
