import json

import pytest

from torchtune_neuron.cli import main
from torchtune_neuron.generation.sampler import Completion


@pytest.fixture
def scored(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["eval", *map(str, arguments), "--dtype=fp32"])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


@pytest.fixture
def says(monkeypatch):
    """Makes every model write `script(prompt)`, as far as its limit lets it."""

    def use(script):
        begun = {}

        def complete(loaded, prompts, limits, images):
            tokenizer, completions = loaded.chat_format.tokenizer, []
            for prompt, limit in zip((each.tolist() for each in prompts), limits, strict=True):
                ids = begun.get(tuple(prompt)) or tokenizer.encode(script(tokenizer.decode(prompt)) + "<eos>")
                begun[(*prompt, *ids[:limit])] = ids[limit:]
                completions.append(Completion(ids[:limit], ending="length" if ids[limit:] else "stop"))
            return completions

        monkeypatch.setattr("torchtune_neuron.evaluation.scoring.complete", complete)

    return use
