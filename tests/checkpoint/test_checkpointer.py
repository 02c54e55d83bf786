import os
import random
import shutil

import pytest
import torch

from tests.support.running import our_model, tensors, their_model
from torchtune_neuron import UserError
from torchtune_neuron.checkpoint.reading import StoredTensors
from torchtune_neuron.checkpoint.weight_map import Shard, WeightMap
from torchtune_neuron.checkpoint.writing import Header, write_tensors
from torchtune_neuron.modules import Fused, Piece, Renamed
from torchtune_neuron.training import FullModelHFCheckpointer, ModelType


@pytest.mark.parametrize("size", ["5GB", "30KB"])
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_every_format_round_trips_and_loads_in_transformers(model_of, tmp_path, family, safe, size):
    checkpointer = FullModelHFCheckpointer(
        model_of(family), ["model.safetensors"], ModelType.GEMMA2, tmp_path, safe_serialization=safe
    )
    loaded = checkpointer.load_checkpoint()
    our_model(model_of(family)).load_state_dict(loaded["model"])
    folder = checkpointer.save_checkpoint(loaded, epoch=0, max_shard_size=size)
    assert folder == tmp_path / "epoch_0"
    assert (len(list(folder.glob("*.safetensors" if safe else "*.bin"))) > 1) == (size == "30KB")
    torch.testing.assert_close(FullModelHFCheckpointer(folder).load_checkpoint(), loaded, rtol=0, atol=0)
    torch.testing.assert_close(our_model(folder).state_dict(), loaded["model"], rtol=0, atol=0)
    torch.testing.assert_close(
        their_model(folder).state_dict(), their_model(model_of(family)).state_dict(), rtol=0, atol=0
    )


def test_recipe_state_comes_back_from_the_newest_checkpoint(model_of, tmp_path):
    checkpointer = FullModelHFCheckpointer(model_of(), output_dir=tmp_path, keep_last_n_checkpoints=2)
    for epoch in range(3):
        checkpointer.save_checkpoint(
            checkpointer.load_checkpoint() | {"epochs_run": epoch}, epoch, intermediate_checkpoint=True
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch_1", "epoch_2"]
    assert (
        FullModelHFCheckpointer(model_of(), output_dir=tmp_path, should_load_recipe_state=True).load_checkpoint()[
            "epochs_run"
        ]
        == 2
    )


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_other_formats_and_damaged_files_are_refused_by_name(model_of, tmp_path):
    contents = {
        "Meta's format": ("consolidated.00.pth", {"layers.0.attention.wq.weight": torch.ones(2, 2)}),
        "torchtune's format": ("pytorch_model.bin", {"layers.0.sa_norm.scale": torch.ones(2)}),
        "could run code": ("pytorch_model.bin", {"model.norm.weight": RunsCode(tmp_path / "ran")}),
        "not a complete safetensors file": ("model.safetensors", {}),
        "lacks the tensor": ("pytorch_model.bin", {}),
        "which this model does not have": ("pytorch_model.bin", tensors(model_of()) | {"score.weight": torch.ones(1)}),
    }
    for index, (message, (name, content)) in enumerate(contents.items()):
        folder = shutil.copytree(model_of(), tmp_path / str(index), ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(content, folder / name)
        with pytest.raises(UserError, match=message):
            our_model(folder)
    assert not (tmp_path / "ran").exists()


def test_regions_written_by_different_processes_make_one_ordinary_checkpoint(tmp_path):
    whole = {
        "a": torch.randn(7, 6),
        "b": torch.randn(5).bfloat16(),
        "c": torch.arange(12, dtype=torch.uint8).view(3, 4),
    }
    headers = {name: Header(tuple(tensor.shape), tensor.dtype) for name, tensor in whole.items()}
    writers = [
        [("a", (slice(0, 4), slice(2, 6))), ("b", (slice(3, 5),))],
        [("a", (slice(0, 4), slice(0, 2))), ("a", (slice(4, 7), slice(0, 6))), ("b", (slice(0, 3),)), ("c", ())],
    ]
    for rank, regions in enumerate(writers):
        parts = [(name, region, whole[name][region]) for name, region in regions]
        write_tensors(tmp_path / "model.safetensors", headers, parts, is_main=rank == 1, limit=170)
    torch.testing.assert_close(tensors(tmp_path), whole, rtol=0, atol=0)
    assert StoredTensors.find(tmp_path).shapes == {name: header.shape for name, header in headers.items()}


class Reversed:
    """A user's own spec."""

    def pieces(self, rows):
        return [Piece("backwards", row, rows - 1 - row, 1) for row in range(rows)]


def with_module(model, rows, spec):
    module = torch.nn.Linear(6, rows, bias=False)
    module.weight_specs = lambda: {"weight": spec}
    model.layers[0].mlp.extra = module
    return "layers.0.mlp.extra.weight", module.weight


def test_every_spec_followed_by_its_inverse_is_the_identity(model_of, tmp_path):
    model, draw = our_model(model_of()), random.Random(0)
    for trial in range(60):
        groups, padding = draw.randint(1, 4), draw.randint(0, 3)
        parts = {f"part{index}": groups * draw.randint(1, 4) for index in range(draw.randint(1, 3))}
        spec = [Fused(parts, groups), Renamed("other", padding), Reversed()][trial % 3]
        rows = sum(parts.values()) + (padding if isinstance(spec, Renamed) else 0)
        name, weight = with_module(model, rows, spec)
        layout = WeightMap(model)
        stored = {key: torch.randn(shape) for key, shape in layout.shapes_of([name]).items()}
        row, column, file = draw.randint(0, rows), draw.randint(0, 6), tmp_path / str(trial) / "model.safetensors"
        file.parent.mkdir()
        for region in [(r, c) for r in (slice(0, row), slice(row, rows)) for c in (slice(0, column), slice(column, 6))]:
            shard = Shard(weight.detach()[region], region)
            layout.load(name, shard, lambda key, region, stored=stored: stored[key][region])
            layout.save(file, {name: shard}, None, is_main=True)
        torch.testing.assert_close(tensors(file.parent), stored, rtol=0, atol=0)
        assert weight.count_nonzero() == sum(tensor.numel() for tensor in stored.values())


@pytest.mark.parametrize(
    "spec",
    [
        Renamed("up_proj.weight"),
        Fused({"a": 5}),
        type("Gap", (), {"pieces": lambda self, rows: [Piece("a", 0, 1, 4)]})(),
    ],
)
def test_a_spec_with_no_inverse_is_refused(model_of, spec):
    with_module(model := our_model(model_of()), 4, spec)
    with pytest.raises(UserError, match="weight spec"):
        WeightMap(model)


def test_a_licence_that_links_out_of_the_folder_is_not_copied(model_of, tmp_path):
    base = shutil.copytree(model_of(), tmp_path / "base")
    (tmp_path / "private").write_text("not a licence")
    (base / "LICENSE").symlink_to(tmp_path / "private")
    (base / "NOTICE").write_text("a notice")
    checkpointer = FullModelHFCheckpointer(base, output_dir=tmp_path / "out")
    folder = checkpointer.save_checkpoint(checkpointer.load_checkpoint(), epoch=0)
    assert [(folder / name).exists() for name in ("LICENSE", "NOTICE")] == [False, True]
