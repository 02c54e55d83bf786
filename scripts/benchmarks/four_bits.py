"""What q4_0 costs a finetune on Banking77, and how much of that quantization-aware training wins back.

It trains with and without `qat`, and also distils the unrounded finetune into a rounded copy of itself. It then
scores the GGUF files here and in llama-server, which must be on the PATH.

    PYTHONPATH=. python scripts/benchmarks/four_bits.py DATA FOLDER
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
import torch

from tests.support.programs import llama_server
from torchtune_neuron import Engine, export, finetune
from torchtune_neuron.exporting.gguf_reading import GGUFModel
from torchtune_neuron.forest import Sample
from torchtune_neuron.generation.answering import on_device


def rows_of(file: Path, count: int) -> list[dict]:
    return random.Random(0).sample([json.loads(line) for line in file.read_text().splitlines()], count)


def in_llama_cpp(file: Path, sequences: list) -> np.ndarray:
    """Returns each sequence's summed loss."""
    losses = np.zeros(len(sequences))
    with llama_server(file, context=2048) as post:
        for row, sequence in enumerate(sequences):
            tokens = sequence.tokens.tolist()
            for at in sequence.targets:  # the bias picks the token, and the reported probability is the unbiased one
                options = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[tokens[at], 1000]]}
                (picked,) = post("completion", prompt=tokens[:at], **options)["completion_probabilities"]
                assert picked["id"] == tokens[at]
                losses[row] -= picked["logprob"]
    return losses


@torch.no_grad()
def in_our_decoder(file: Path, sequences: list) -> np.ndarray:
    loaded = GGUFModel(file).load("cpu", "fp32")
    forest = on_device(loaded, [Sample([sequence], row) for row, sequence in enumerate(sequences)])
    return -forest.sum_by_answer(loaded.model(forest)).sum(1).numpy()


def won_back(unrounded, rounded, trained):
    return (rounded - trained) / (rounded - unrounded)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with banking77_train.jsonl and banking77_test.jsonl")
    parser.add_argument("folder", type=Path, help="for the runs; finished ones are not trained again")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=960)
    parser.add_argument("--test-rows", type=int, default=200)
    parser.add_argument("--llama-rows", type=int, default=40, help="how many of them llama.cpp scores too")
    given = parser.parse_args()

    train = rows_of(given.data / "banking77_train.jsonl", given.rows)
    test = rows_of(given.data / "banking77_test.jsonl", given.test_rows)
    settings = {"global_batch_size": 32, "dtype": "fp32", "dataset_val": test, "val_answers": 0}
    for name, qat in (("plain", None), ("qat", "q4_0")):
        if not (given.folder / name / "final").is_dir():
            finetune(
                given.model, train, qat=qat, output_dir=given.folder / name, resume_from_checkpoint=True, **settings
            )
    if not (given.folder / "distilled/final").is_dir():
        plain = given.folder / "plain/final"
        settings = {"global_batch_size": 32, "dtype": "fp32", "optimizer": {"lr": 1e-4}, "qat": "q4_0"}
        settings["distill"] = {"teacher": plain, "ratio": 1.0}
        finetune(plain, train[: len(train) // 3], output_dir=given.folder / "distilled", **settings)
    with Engine.open(str(given.folder / "plain/final"), lora=True) as engine:
        sequences = [sample.sequences[0] for sample in engine.tokenize(test)]

    files = {}
    for name, quantize in (("plain", "bf16"), ("plain", "q4_0"), ("qat", "q4_0"), ("distilled", "q4_0")):
        file = files[f"{name}, {quantize}"] = given.folder / f"{name}-{quantize}.gguf"
        if not file.exists():
            export(given.folder / name, file, quantize=quantize, measure=name == "plain")
    for score, chosen in ((in_our_decoder, sequences), (in_llama_cpp, sequences[: given.llama_rows])):
        losses = np.stack([score(file, chosen) for file in files.values()])
        means = losses.sum(1) / sum(len(sequence.targets) for sequence in chosen)
        print(
            f"{score.__name__}, {len(chosen)} rows:",
            {name: round(x, 4) for name, x in zip(files, means.tolist(), strict=True)},
        )
        draws = np.random.default_rng(0).integers(len(chosen), size=(1000, len(chosen)))
        for place, name in list(enumerate(files))[2:]:
            low, high = np.percentile(won_back(*losses[[0, 1, place]][:, draws].sum(2)), [2.5, 97.5])
            print(
                f"  {name} won back {won_back(*means[[0, 1, place]]):.0%} (95% interval: {low:.0%} to {high:.0%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
