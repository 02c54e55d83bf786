"""Times one run of TRL, at the micro-batch size and attention implementation that are fastest on this machine."""

import os
import time
from itertools import pairwise

import datasets
import peft
import torch
import transformers
import trl
from common import given_job, read_rows, report

job = given_job()
is_dpo, batch = job["method"] == "dpo", job["batch"]
dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[job["dtype"]]
rows = read_rows(job["rows"])
# As prompt and completion, so that TRL also trains only on the answers.
rows = rows if is_dpo else [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows]


def synchronised_time():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_begin(self, *arguments, **options):
        if job.get("only_start"):
            report(start=time.time() - job["launched"])
            os._exit(0)
        self.times = self.times or [synchronised_time()]

    def on_step_end(self, *arguments, **options):
        self.times.append(synchronised_time())


def load(attention):
    return transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype, attn_implementation=attention)


def build(micro_batch, attention):
    model = load(attention)
    arguments = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
        job["output"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch // micro_batch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        max_length=None,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # no autocast: the weights have the dtype already
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    # `all-linear` would leave out the experts, which we adapt.
    experts = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
    targets = {"target_modules": "all-linear", "target_parameters": experts or None}
    lora = peft.LoraConfig(r=16, lora_alpha=32, **targets) if job["method"] == "lora" else None
    reference = {"ref_model": load(attention)} if is_dpo else {}
    trainer = trl.DPOTrainer if is_dpo else trl.SFTTrainer
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(job["model"])
    data = datasets.Dataset.from_list(rows)
    return trainer(model, args=arguments, train_dataset=data, processing_class=tokenizer, peft_config=lora, **reference)


def seconds_per_sample(trainer, size):
    """Times forward and backward on the first rows, after one call to warm up."""
    examples = [trainer.train_dataset[index] for index in range(max(size, 4))]
    batches = [
        trainer._prepare_inputs(trainer.data_collator(examples[at : at + size])) for at in range(0, len(examples), size)
    ]
    trainer.compute_loss(trainer.model.train(), trainer._prepare_inputs(trainer.data_collator(examples[:1]))).backward()
    start = synchronised_time()
    for inputs in batches:
        trainer.compute_loss(trainer.model, dict(inputs)).backward()
    return (synchronised_time() - start) / len(examples)


if job.get("search"):
    trainers = {attention: build(1, attention) for attention in ("sdpa", "eager")}
    timings = {(1, attention): seconds_per_sample(trainer, 1) for attention, trainer in trainers.items()}
    attention = min(timings, key=timings.get)[1]
    for size in (2, 4, 8, 16):  # until two sizes in succession are no faster
        if size <= 4 * min(timings, key=timings.get)[0]:
            timings[size, attention] = seconds_per_sample(trainers[attention], size)
    micro_batch, attention = min(timings, key=timings.get)
    report(micro_batch=micro_batch, attention=attention)
else:
    trainer, clock = build(job.get("micro_batch", 4), job.get("attention", "sdpa")), Clock()
    trainer.add_callback(clock)
    trainer.train()
    report(
        seconds=[end - start for start, end in pairwise(clock.times)],
        samples=[batch] * (len(clock.times) - 1),
        grad_norms=[float(line["grad_norm"]) for line in trainer.state.log_history if "grad_norm" in line],
        note=f"micro-batch {job['micro_batch']}, {job['attention']}",
    )
