"""Times `classify` on Banking77's 77 labels, beside transformers scoring each label as its own sequence.

    python scripts/benchmarks/classifying.py DATA

The folder contains banking77_train.jsonl and banking77_test.jsonl (see docs/performance.md). Loading and a first small
call are not timed. transformers gets padded batches, and computes logits only where an answer needs them. It is timed
on the first text with evenly spaced labels, and its time is scaled to all labels. `--peer-labels 77` times them all.
"""

import argparse
import sys
import time
from pathlib import Path

from common import SMOLLM, given_job, measure, read_rows, report

PEER_BATCH = 4


def ours(job, chats, labels, some):
    from torchtune_neuron import load

    model = load(job["model"], dtype=job["dtype"])
    model.classify("Hello", some)
    start = time.perf_counter()
    first, *_ = model.classify(chats, labels)
    seconds, total = time.perf_counter() - start, sum(first[label] for label in some)
    report(texts_per_second=len(chats) / seconds, probabilities=[first[label] / total for label in some])


def peer(job, chats, labels, some):
    import torch
    import transformers

    from torchtune_neuron.utils.hub import ModelFiles

    dtype, folder = {"fp32": torch.float32, "bf16": torch.bfloat16}[job["dtype"]], ModelFiles.find(job["model"]).folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)  # which follows tokenizer.json, as we do

    @torch.no_grad()
    def log_probs(chat, names):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        wholes = [[*chat, {"role": "assistant", "content": name}] for name in names]
        texts = [text.rstrip("\n") for text in tokenizer.apply_chat_template(wholes, tokenize=False)]
        batch = tokenizer(texts, add_special_tokens=False, padding=True, padding_side="right", return_tensors="pt")
        ids, is_real = batch.input_ids.to(model.device), batch.attention_mask.to(model.device)
        # Padding comes last, so causal attention needs no mask.
        logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - len(prompt), use_cache=False).logits
        picked = logits.float().log_softmax(-1).gather(2, ids[:, len(prompt) :, None])[..., 0]
        return (picked * is_real[:, len(prompt) :]).sum(1).cpu()

    log_probs([{"role": "user", "content": "Hello"}], some[:2])
    start = time.perf_counter()
    found = torch.cat([log_probs(chats[0], some[at : at + PEER_BATCH]) for at in range(0, len(some), PEER_BATCH)])
    seconds = (time.perf_counter() - start) * len(labels) / len(some)
    report(texts_per_second=1 / seconds, probabilities=found.double().softmax(0).tolist())


def time_one_side():
    job = given_job()
    labels = sorted({row["messages"][-1]["content"] for row in read_rows(Path(job["data"], "banking77_train.jsonl"))})
    chats = [row["messages"][:-1] for row in read_rows(Path(job["data"], "banking77_test.jsonl"))[: job["texts"]]]
    count = min(job["peer_labels"], len(labels))
    some = [labels[index * len(labels) // count] for index in range(count)]
    {"ours": ours, "peer": peer}[job["side"]](job, chats, labels, some)


def compare():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--texts", type=int, default=40, help="how many texts classify gets")
    parser.add_argument("--peer-labels", type=int, default=24, help="how many labels transformers scores")
    job = vars(parser.parse_args())
    own, theirs = (measure("classifying.py", job | {"side": side}) for side in ("ours", "peer"))
    difference = max(abs(a - b) for a, b in zip(own["probabilities"], theirs["probabilities"], strict=True))
    speeds = own["texts_per_second"], theirs["texts_per_second"]
    print(f"Texts a second: ours {speeds[0]:.3f}, transformers {speeds[1]:.4f}. Speed-up: {speeds[0] / speeds[1]:.1f}x")
    print(f"Peak GiB: ours {own['peak_memory'] / 2**30:.1f}, transformers {theirs['peak_memory'] / 2**30:.1f}")
    print(f"Largest difference in a probability, over the labels that both scored: {difference:.1e}")


if __name__ == "__main__":
    time_one_side() if "".join(sys.argv[1:2]).startswith("{") else compare()
