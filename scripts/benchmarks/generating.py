"""Times greedy generation, by our sampler or by transformers' batched `generate`. Loading is not timed."""

import time

from common import given_job, read_rows, report

PEER_BATCH = 64
job = given_job()
prompts = [row["messages"][:-1] for row in read_rows(job["rows"])[: job["prompts"]]]


def ours():
    from torchtune_neuron.generation.answering import complete, encode_prompt
    from torchtune_neuron.generation.loading import SavedModel

    loaded = SavedModel(job["model"]).load("auto", job["dtype"])
    start = time.perf_counter()
    answers = complete(loaded, [encode_prompt(loaded, item).ids for item in prompts], [job["tokens"]] * len(prompts))
    report(seconds=time.perf_counter() - start, tokens=sum(len(item.tokens) for item in answers))


def peer():
    import torch
    import transformers

    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[job["dtype"]]
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    start, tokens = time.perf_counter(), 0
    for first in range(0, len(prompts), PEER_BATCH):
        inputs = tokenizer.apply_chat_template(
            prompts[first : first + PEER_BATCH], add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        new = model.generate(**inputs, do_sample=False, max_new_tokens=job["tokens"])[:, inputs["input_ids"].shape[1] :]
        tokens += int(((new != tokenizer.pad_token_id).sum(1) + 1).clamp(max=new.shape[1]).sum())
    report(seconds=time.perf_counter() - start, tokens=tokens)


{"ours": ours, "peer": peer}[job["side"]]()
