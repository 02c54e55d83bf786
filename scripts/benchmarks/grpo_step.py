"""Times the second step of GRPO, ours or TRL's. Every completion has full length, and no group's rewards tie."""

import time
from unittest import mock

from common import given_job, read_rows, report

GROUP, STEPS = 8, 2
job = given_job()
rows = [{"prompt": row["messages"][:-1]} for row in read_rows(job["rows"])[: STEPS * job["prompts"]]]
lengths = []


def by_position(completion_ids, **others):
    lengths.append(sum(map(len, completion_ids)))
    return [float(place % GROUP) for place in range(len(completion_ids))]


def ours():
    from torchtune_neuron import finetune

    section = {"rewards": [by_position], "group_size": GROUP, "max_new_tokens": job["tokens"]}
    settings = {"global_batch_size": job["prompts"], "shuffle": False, "dtype": job["dtype"]}
    with mock.patch("torchtune_neuron.engine.sampling.stop_tokens", return_value=frozenset()):
        last = finetune(job["model"], rows, grpo=section, output_dir=job["output"], **settings).metrics[-1]
    assert last["grad_norm"] > 0
    report(seconds=last["seconds"], tokens=lengths[-1])


def peer():
    import datasets
    import torch
    import transformers
    import trl

    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **options):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter())

    micro_batch = 2  # TRL still generates for the whole step at once
    arguments = trl.GRPOConfig(
        job["output"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job["prompts"] * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=job["tokens"],
        generation_kwargs={"min_new_tokens": job["tokens"]},
        model_init_kwargs={"dtype": {"fp32": "float32", "bf16": "bfloat16"}[job["dtype"]]},
        max_steps=STEPS,
        shuffle_dataset=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # no autocast: the weights have the dtype already
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
    )
    trl.GRPOTrainer(
        job["model"], [by_position], arguments, datasets.Dataset.from_list(rows), callbacks=[Clock()]
    ).train()
    report(seconds=times[-1] - times[-2], tokens=lengths[-1])


{"ours": ours, "peer": peer}[job["side"]]()
