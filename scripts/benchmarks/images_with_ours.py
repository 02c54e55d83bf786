"""Times one run of torchtune-neuron on images, with default settings but for the cap on an image's tokens."""

from pathlib import Path

from common import given_job, read_rows, report

from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.images import ImageSource
from torchtune_neuron.training import launch
from torchtune_neuron.training.recipe import find_recipe, load_recipe

job = given_job()
settings = {"model": job["model"], "dataset": job["rows"], "output_dir": job["output"], "epochs": job["epochs"]}
settings |= {"global_batch_size": job["batch"], "dtype": job["dtype"], "vision.max_tokens": job["max_tokens"]}
launch(load_recipe(find_recipe("sft")), [f"{key}={value}" for key, value in settings.items()])
lines = read_rows(Path(job["output"], "metrics.jsonl"))
first = ImageSource.from_path(Path(job["rows"]).parent / read_rows(job["rows"])[0]["image"])
tiles = SavedModel(job["output"]).chat_format.require_image_processor().prepare(first).pixels()
report(
    seconds=[line["seconds"] for line in lines],
    samples=[line["samples"] for line in lines],
    grad_norms=[line["grad_norm"] for line in lines],
    pixels=sum(tile.double().sum().item() for tile in tiles),
)
