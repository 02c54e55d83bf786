"""The names of the files that this package adds to a Hugging Face model or adapter folder."""

PROMPTING_FILE = "prompting.json"  # the prompt format of training
# What an adapter needs of its base model. These keys are not in adapter_config.json, since PEFT warns of unknown keys.
ADAPTER_RECORD = "adapter_base.json"
MODEL_RECORDS = (PROMPTING_FILE, ADAPTER_RECORD)
