"""Plans for jobs with images: their memory against torch's tracker, their FLOPs, and what is refused."""

import json
import shutil

import pytest
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.support import tiny
from tests.support.fake_cluster import first_rank, first_run
from tests.support.image_runs import ROWS, vision_folder, write_image_rows
from tests.support.running import train
from tests.support.vision_models import image_chat, picture
from torchtune_neuron import UserError

TOWER, LORA, RECOMPUTED = {"vision.train_tower": True}, {"lora": True}, {"activation_checkpointing": True}
TEXT = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 8192, "max_position_embeddings": 8192}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 12, 12]}
TEXT_OF = {
    "qwen2_5_vl": {"num_attention_heads": 16, "rope_parameters": _ROPE},
    "gemma4": {"vocab_size_per_layer_input": 8192},
}
_WIDE = {"hidden_size": 768, "intermediate_size": 3072}
_BLOCKS = _WIDE | {"num_hidden_layers": 6, "num_attention_heads": 12, "patch_size": 16}
_QWEN = {"vision_config": _WIDE | {"depth": 6, "num_heads": 12, "out_hidden_size": 1024, "patch_size": 16}}
_QWEN_PIXELS = {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 1 << 20}}
# Changes to config.json, preprocessor_config.json and processor_config.json that give towers their usual widths.
REAL_WIDTHS = {
    "idefics3": (
        {"vision_config": _BLOCKS | {"image_size": 512}, "scale_factor": 4},
        {"size": {"longest_edge": 1024}, "max_image_size": {"longest_edge": 512}},
        {"image_seq_len": 64},
    ),
    "qwen3_vl": (_QWEN, _QWEN_PIXELS, {}),
    "qwen2_5_vl": ({"vision_config": _QWEN["vision_config"] | {"window_size": 128}}, _QWEN_PIXELS, {}),
    "gemma3": (
        {"vision_config": _BLOCKS | {"image_size": 1024}, "mm_tokens_per_image": 256},
        {"size": {"height": 1024, "width": 1024}},
        {"image_seq_length": 256},
    ),
    "gemma4": (
        {"vision_config": _BLOCKS | {"num_key_value_heads": 12, "head_dim": 64}},
        {"patch_size": 16, "max_soft_tokens": 280},
        {"image_seq_length": 280},
    ),
    "mistral3": (
        {"vision_config": _BLOCKS | {"image_size": 1024, "head_dim": 64}},
        {"patch_size": 16, "size": {"longest_edge": 1024}},
        {"patch_size": 16},
    ),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for index in range(8):
        picture(index, 16, 12).resize((768, 576)).save(folder / f"{index}.jpg")
    rows = [{"messages": image_chat(word, "yes"), "images": [f"{n}.jpg"]} for n in range(8) for word in ("a", "b")]
    return tiny.write_rows(folder / "rows.jsonl", rows)


@pytest.fixture
def job_of(tmp_path_factory, tmp_path, photos):
    def job(family):
        folder = tmp_path / "model"
        shutil.copytree(vision_folder(tmp_path_factory, family), folder, ignore=shutil.ignore_patterns("*.safetensors"))
        sizes, pixels, processor = REAL_WIDTHS[family]
        config = json.loads((folder / "config.json").read_text())
        text = config["text_config"] | TEXT | TEXT_OF.get(family, {})
        if family != "gemma4":
            text |= {key: 3 * text[key] for key in ("num_hidden_layers", "layer_types") if text.get(key)}
        sizes = sizes | {"text_config": text}
        sizes["vision_config"] = config["vision_config"] | sizes["vision_config"]
        for name, changes in (("", sizes), ("preprocessor_", pixels), ("processor_", processor)):
            file = folder / f"{name}config.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | changes))
        settings = {"device": "cuda", "dtype": "bf16", "activation_checkpointing": False, "tokens_per_pass": 8192}
        return {"model": folder, "dataset": photos, "global_batch_size": 16, "epochs": 1} | settings

    return job


METHODS = [
    (1, {}),
    (1, TOWER),
    (1, LORA),
    (1, TOWER | RECOMPUTED),
    (1, TOWER | LORA),
    (1, TOWER | {"dtype": "mixed"}),
    (2, TOWER | {"tokens_per_pass": 1024}),
    (4, {}),
]


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        pytest.param(family, *method, marks=[] if row == column < 2 else [pytest.mark.long])
        for row, family in enumerate(REAL_WIDTHS)
        for column, method in enumerate(METHODS)
    ],
    ids=str,
)
def test_the_estimate_is_within_10_percent(job_of, tmp_path, family, ranks, settings):
    with first_rank(tmp_path / "run", ranks, **job_of(family) | settings) as rank:
        peak, planned = rank.peak_memory(), rank.run.plan.memory.peak
        print(f"{family} on {ranks} with {settings}: {peak >> 20} MiB measured, and {planned / peak - 1:+.1%} planned")
        assert planned == pytest.approx(peak, rel=0.1)
        assert rank.run.plan.trained_parameters == pytest.approx(
            sum(parameter.numel() for parameter in rank.optimizer.parameters.values()), abs=10
        )


@pytest.mark.parametrize("settings", [{}, TOWER], ids=str)
def test_the_plan_counts_the_towers_flops(job_of, tmp_path, settings):
    with first_rank(tmp_path / "run", **job_of("idefics3") | settings) as rank, sdpa_kernel(SDPBackend.MATH):
        rank.step(counter := FlopCounterMode(display=False))
        assert rank.run.plan.flops == pytest.approx(counter.get_total_flops(), rel=0.03)


def test_later_epochs_cost_a_frozen_tower_nothing_if_its_outputs_fit_the_disk(job_of, tmp_path):
    def plan(name, **settings):
        with first_run(tmp_path / name, **job | settings) as run:
            return run.plan

    job = job_of("idefics3")
    one, kept, not_kept = plan("one"), plan("kept", epochs=3), plan("not kept", epochs=3, vision__cache_gib=0)
    assert not_kept.flops == pytest.approx(3 * one.flops, rel=0.01)
    once = one.memory_inputs.architecture.vision.tower_flops([(512, 512)] * 8 * 5)
    assert not_kept.flops - kept.flops == pytest.approx(2 * once, rel=0.01)
    assert "60.0 MiB" in kept.notes[0]  # 8 images of 5 tiles, each with 1,024 patches of 768 numbers
    assert "keeps 0%" in not_kept.notes[0]


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (2, {"parallel.tensor": 2}, "parallel.tensor=2"),
        (2, {"parallel.context": 2}, "parallel.context=2 does not work with images"),
        (2, {"parallel.pipeline": 2}, "parallel.pipeline=2 does not work with images"),
        (1, {"device": "neuron"}, "Train on images with a CPU or a GPU"),
    ],
    ids=str,
)
def test_layouts_that_cannot_take_images_are_refused_without_weights(job_of, tmp_path, ranks, settings, message):
    with pytest.raises(UserError, match=message), first_run(tmp_path / "run", ranks, **job_of("idefics3") | settings):
        pass


def test_a_reward_model_and_a_teacher_that_cannot_read_the_images_are_refused(tmp_path_factory, tmp_path):
    def as_pair(row):
        return {"chosen": row.messages(), "rejected": row._replace(answer="no").messages()}

    model = vision_folder(tmp_path_factory, "gemma3")
    with pytest.raises(UserError, match="reward model cannot be trained on images"):
        train(tmp_path / "run", "reward_model", model=model, dataset=write_image_rows(tmp_path / "a", ROWS, as_pair))
    teacher, rows = shutil.copytree(model, tmp_path / "teacher"), write_image_rows(tmp_path / "b")
    pixels = json.loads((teacher / "preprocessor_config.json").read_text())
    (teacher / "preprocessor_config.json").write_text(json.dumps(pixels | {"image_std": [0.3] * 3}))
    with pytest.raises(UserError, match="normalises an image differently"):
        train(tmp_path / "run", "distill", model=model, dataset=rows, distill__teacher=teacher)
    (teacher / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text())["text_config"]))
    with pytest.raises(UserError, match="takes none"):
        train(tmp_path / "run", "distill", model=model, dataset=rows, distill__teacher=teacher)
