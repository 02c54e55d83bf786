"""What q4_0 costs a finetune on Banking77, and how much of that quantization-aware training wins back.

It trains twice with the same settings, and scores three GGUF files in llama-server, which must be on the PATH.

    PYTHONPATH=. python scripts/benchmarks/four_bits.py DATA FOLDER
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np

from tests.support.programs import llama_server
from torchtune_neuron import Engine, export, finetune


def rows_of(file: Path, count: int) -> list[dict]:
    return random.Random(0).sample([json.loads(line) for line in file.read_text().splitlines()], count)


def in_llama_cpp(file: Path, sequences: list) -> np.ndarray:
    """Returns each row's summed loss, its number of trained tokens, and whether greedy decoding gives its answer."""
    found = []
    with llama_server(file, context=2048) as post:
        for sequence in sequences:
            loss, is_right, tokens = 0.0, True, sequence.tokens.tolist()
            for at in sequence.targets:  # the bias picks the token, and the reported probability is the unbiased one
                options = {"n_predict": 1, "n_probs": 1, "temperature": 0, "logit_bias": [[tokens[at], 1000]]}
                (picked,) = post("completion", prompt=tokens[:at], **options)["completion_probabilities"]
                assert picked["id"] == tokens[at]
                loss, is_right = loss - picked["logprob"], is_right and picked["top_logprobs"][0]["id"] == tokens[at]
            found.append((loss, len(sequence.targets), is_right))
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with banking77_train.jsonl and banking77_test.jsonl")
    parser.add_argument("folder", type=Path, help="for the runs; finished ones are not trained again")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=960)
    parser.add_argument("--test-rows", type=int, default=200)
    given = parser.parse_args()

    train = rows_of(given.data / "banking77_train.jsonl", given.rows)
    test = rows_of(given.data / "banking77_test.jsonl", given.test_rows)
    settings = {"global_batch_size": 32, "dtype": "fp32", "dataset_val": test, "val_answers": 0}
    for name, qat in (("plain", None), ("qat", "q4_0")):
        if not (given.folder / name / "final").is_dir():
            finetune(
                given.model, train, qat=qat, output_dir=given.folder / name, resume_from_checkpoint=True, **settings
            )
    with Engine.open(str(given.folder / "plain/final"), lora=True) as engine:
        sequences = [sample.sequences[0] for sample in engine.tokenize(test)]

    scored = []
    for name, quantize in (("plain", "bf16"), ("plain", "q4_0"), ("qat", "q4_0")):
        file = export(given.folder / name, given.folder / f"{name}-{quantize}.gguf", quantize=quantize)
        scored.append(rows := in_llama_cpp(file, sequences))
        print(
            f"{name}, {quantize}: loss {rows[:, 0].sum() / rows[:, 1].sum():.4f}, exact match {rows[:, 2].mean():.1%}"
        )

    def won_back(chosen: np.ndarray) -> float:
        unrounded, rounded, trained = (rows[chosen, 0].sum() for rows in scored)
        return (rounded - trained) / (rounded - unrounded)

    draws = np.random.default_rng(0).integers(len(test), size=(1000, len(test)))
    low, high = np.percentile(list(map(won_back, draws)), [2.5, 97.5])
    print(f"Won back: {won_back(np.arange(len(test))):.0%} (95% interval over test rows: {low:.0%} to {high:.0%})")


if __name__ == "__main__":
    main()
