"""Times one run of TRL on images, at one tile an image and with the tower frozen."""

import time
from itertools import pairwise
from pathlib import Path

import datasets
import torch
import transformers
import trl
from common import given_job, read_rows, report

job = given_job()
folder = Path(job["rows"]).parent
# As prompt and completion, so that TRL also trains only on the answers.
rows = [
    {"image": str(folder / row["image"]), "prompt": row["messages"][:-1], "completion": row["messages"][-1:]}
    for row in read_rows(job["rows"])
]
times = []


def note_the_time():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    times.append(time.perf_counter())


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *arguments, **options):
        note_the_time()

    def on_step_end(self, *arguments, **options):
        note_the_time()


dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[job["dtype"]]
model = transformers.AutoModelForImageTextToText.from_pretrained(job["model"], dtype=dtype, attn_implementation="sdpa")
model.model.vision_model.requires_grad_(False)
processor = transformers.AutoProcessor.from_pretrained(job["model"])
processor.image_processor.size.longest_edge = processor.image_processor.max_image_size["longest_edge"]  # one tile
arguments = trl.SFTConfig(
    job["output"],
    per_device_train_batch_size=job["micro_batch"],
    gradient_accumulation_steps=job["batch"] // job["micro_batch"],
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
data = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
trainer = trl.SFTTrainer(model, args=arguments, train_dataset=data, processing_class=processor, callbacks=[Clock()])
first = trainer.data_collator([trainer.train_dataset[0]])
trainer.train()
report(
    seconds=[end - start for start, end in pairwise(times)],
    samples=[job["batch"]] * (len(times) - 1),
    grad_norms=[float(line["grad_norm"]) for line in trainer.state.log_history if "grad_norm" in line],
    pixels=first["pixel_values"].double().sum().item(),
    image_tokens=int((first["input_ids"] == model.config.image_token_id).sum()),
)
