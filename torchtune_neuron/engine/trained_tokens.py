"""Finds the tokens whose input and output embeddings are trained along with a LoRA adapter."""

from dataclasses import replace

from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.checkpoint.untrained import untrained_tokens
from torchtune_neuron.job.job import Job
from torchtune_neuron.modules.lora import LoRASpec
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError


def with_trained_tokens(job: Job, lora_spec: LoRASpec, resumed: StoredAdapter | None) -> LoRASpec:
    assert job.config.lora is not None
    if resumed:
        lora_spec = replace(lora_spec, tokens=resumed.lora_spec.tokens)
        if replace(resumed.lora_spec, dropout=lora_spec.dropout) != lora_spec:
            raise UserError(f"{resumed.files.name} was saved with other lora settings: {resumed.lora_spec}.")
        return lora_spec
    tokenizer, requested = job.chat_format.tokenizer, job.config.lora.train_tokens
    untrained = find_untrained(job)
    chosen = set(untrained) if requested == "auto" else {_token_id(job, text) for text in requested}
    new = range(job.base.original_vocab_size, job.base.architecture.vocab_size)
    tokens = tuple(sorted({*lora_spec.tokens, *chosen, *new}))
    if frozen := [tokenizer.decode([token]) for token in untrained if token not in tokens]:
        raise UserError(
            f"The data uses {', '.join(frozen)}, whose embeddings were never trained and would stay frozen. "
            "Add them to lora.train_tokens, or leave it at auto."
        )
    if tokens:
        log.info(f"The embeddings of these tokens are trained too: {_shown(job, tokens)}")
    return replace(lora_spec, tokens=tokens)


def find_untrained(job: Job) -> list[int]:
    tokens = untrained_tokens(job.base, job.chat_format.tokenizer, job.special_tokens)
    if tokens and job.base.files:
        log.info(f"The model was never trained on {_shown(job, tokens)}, so it learns them from this data.")
    return tokens


def _shown(job: Job, tokens: list[int] | tuple[int, ...]) -> str:
    shown = ", ".join(job.chat_format.tokenizer.decode([token]) for token in tokens[:12])
    return f"{shown}, ..." if len(tokens) > 12 else shown


def _token_id(job: Job, text: str) -> int:
    ids = job.chat_format.tokenizer.encode(text)
    if len(ids) != 1:
        raise UserError(
            f"lora.train_tokens: '{text}' is {len(ids)} tokens, not one. To make it one, list it in added_tokens."
        )
    return ids[0]
