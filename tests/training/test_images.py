"""Training on images gives the losses and weights of transformers running each sample alone."""

import re

import numpy as np
import peft
import pytest
import torch

from tests.support.image_runs import BATCH, PLAIN_SGD, ROWS, Peer, is_tower, vision_folder, write_image_rows
from tests.support.running import ROOT, assert_same_run, column, metrics, their_model, train, train_on_ranks
from tests.support.vision_models import VISION_FAMILIES, picture, write_vision_model
from torchtune_neuron import UserError
from torchtune_neuron.engine import Engine
from torchtune_neuron.images import Image

long = pytest.mark.long
TOWER = {"vision.train_tower": True}


def grid(cases, quick):
    return [pytest.param(*case, marks=[] if case in quick else [long]) for case in cases]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_image_rows(tmp_path_factory.mktemp("rows"))


@pytest.fixture
def job(tmp_path_factory, rows):
    return {"model": vision_folder(tmp_path_factory, "idefics3"), "dataset": rows}


@pytest.fixture
def decoded(monkeypatch, tmp_path):
    """Lists the images whose pixels go through a tower. The test starts with an empty cache."""
    monkeypatch.setenv("TORCHTUNE_NEURON_CACHE", str(tmp_path / "cache"))
    keys, pixels = [], Image.pixels
    monkeypatch.setattr(Image, "pixels", lambda image: keys.append(image.key) or pixels(image))
    return keys


def assert_equals_transformers(run, model, train_tower=False):
    peer = Peer(model, train_tower=train_tower)
    assert column(metrics(run)) == pytest.approx(peer.train(), rel=2e-5)
    peer.assert_weights(run / "final")


@pytest.mark.parametrize(
    ("family", "train_tower"),
    grid(
        [(family, train_tower) for family in VISION_FAMILIES for train_tower in (False, True)],
        quick=[("idefics3", False), ("qwen3_vl", True), ("gemma3", False), ("gemma4", True)],
    ),
)
def test_a_full_finetune_equals_transformers(tmp_path_factory, rows, tmp_path, family, train_tower):
    model = vision_folder(tmp_path_factory, family)
    lines = train(tmp_path, model=model, dataset=rows, vision={"train_tower": train_tower}, **PLAIN_SGD)
    assert lines[0]["tokens_computed"] < 0.9 * lines[0]["tokens"]
    assert_equals_transformers(tmp_path, model, train_tower)


@pytest.mark.parametrize(
    "families", [("idefics3",), pytest.param(VISION_FAMILIES[1:], marks=long)], ids=["SmolVLM", "the others"]
)
def test_fsdp_equals_transformers_where_a_rank_has_no_image(tmp_path_factory, rows, tmp_path, families):
    jobs = {
        f"{family}-{train_tower}": {"model": vision_folder(tmp_path_factory, family), "vision.train_tower": train_tower}
        for family in families
        for train_tower in (False, True)
    }
    train_on_ranks(tmp_path, 2, {name: job | {"dataset": rows} | PLAIN_SGD for name, job in jobs.items()})
    for name, job in jobs.items():
        assert_equals_transformers(tmp_path / name, job["model"], job["vision.train_tower"])


@long
def test_other_layouts_equal_one_rank(job, tmp_path):
    held_out = write_image_rows(tmp_path / "held out", [row._replace(question="so") for row in ROWS[3:5]])
    job |= {"global_batch_size": BATCH, "shuffle": False, "dataset_val": held_out, "val_answers": 1}
    job |= {"run_val_every_n_steps": 3}
    of_experts = {"model": write_vision_model(tmp_path / "model", "qwen3_5_moe", text={"num_experts": 4})}
    cases = {
        "replicas": ({}, {"parallel.replicate": 2}),
        "resharded": (TOWER, {"parallel.reshard_after_forward": True, "activation_checkpointing": True}),
        "many passes": (TOWER, {"tokens_per_pass": 1}),
        "offloaded": ({}, {"parallel.cpu_offload": True}),
        "lora": ({"lora": True}, {}),
        "lora with the tower": ({"lora": True} | TOWER, {}),
        "qlora": ({"lora.quantize_base": True}, {}),
        "experts": (of_experts, {"parallel.expert": 2}),
    }
    train_on_ranks(tmp_path, 2, {name: job | method | layout for name, (method, layout) in cases.items()})
    for name, (method, _) in cases.items():
        train(tmp_path / f"{name} alone", **job | method)
        assert_same_run(tmp_path / name, tmp_path / f"{name} alone", 1e-3)


@pytest.mark.parametrize(
    "change",
    grid(
        [
            ({"tokens_per_pass": 1},),
            ({"packing": "none"},),
            ({"activation_checkpointing": True},),
            ({"activation_checkpointing": "selective"},),
            ({"activation_offloading": True},),
            ({"compile": True},),
        ],
        quick=[({"packing": "none"},), ({"activation_checkpointing": True},)],
    ),
    ids=str,
)
def test_scheduling_does_not_change_the_result(tmp_path_factory, rows, tmp_path, change):
    model = vision_folder(tmp_path_factory, "gemma3")
    train(tmp_path, model=model, dataset=rows, **PLAIN_SGD, **TOWER, **change)
    assert_equals_transformers(tmp_path, model, train_tower=True)


@pytest.mark.parametrize("dtype", ["bf16", "mixed", pytest.param("fp16", marks=long)])
def test_16_bit_dtypes_stay_close_to_fp32(job, tmp_path, dtype):
    lines = train(tmp_path, **job, **PLAIN_SGD, dtype=dtype)
    assert column(lines) == pytest.approx(Peer(job["model"]).train(), rel=0.02)


@pytest.mark.parametrize(
    ("family", "settings"),
    grid(
        [
            *((family, own) for family in VISION_FAMILIES for own in ({}, TOWER)),
            ("idefics3", {"lora.dora": True}),
        ],
        quick=[("idefics3", {})],
    ),
    ids=str,
)
def test_lora_equals_peft_and_adapts_only_what_is_asked(tmp_path_factory, rows, tmp_path, family, settings):
    job = {"model": vision_folder(tmp_path_factory, family), "dataset": rows, "lora.rank": 2} | PLAIN_SGD | settings
    train(tmp_path / "first", **job)
    lines = train(tmp_path / "second", **job, lora__init_from=tmp_path / "first/adapter")
    peer = Peer(job["model"])
    peer.model = peft.PeftModel.from_pretrained(peer.model, tmp_path / "first/adapter", is_trainable=True)
    trained = [name for name, parameter in peer.model.named_parameters() if parameter.requires_grad]
    assert any(map(is_tower, trained)) == ("vision.train_tower" in settings)
    assert column(lines) == pytest.approx(peer.train(), rel=2e-5)
    peer.model = peer.model.merge_and_unload()
    peer.assert_weights(tmp_path / "second/final")


@pytest.mark.parametrize(
    ("patterns", "trained"),
    [(["*connector*"], "text_model|lm_head"), (["*embed_tokens*", "*layers*"], "connector|text_model.norm|lm_head")],
)
def test_freeze_selects_among_the_text_and_the_projector(job, tmp_path, patterns, trained):
    lines, peer = train(tmp_path, **job, **PLAIN_SGD, freeze=patterns), Peer(job["model"])
    for name, parameter in peer.model.named_parameters():
        parameter.requires_grad_(bool(re.search(trained, name)))
    assert column(lines) == pytest.approx(peer.train(), rel=2e-5)
    peer.assert_weights(tmp_path / "final")


def test_qlora_learns_from_the_images(job, tmp_path):
    lines = train(tmp_path, **job, **PLAIN_SGD, lora__quantize_base=True)
    assert lines[0]["loss"] == pytest.approx(Peer(job["model"]).token_loss(ROWS[:BATCH]).item(), rel=0.02)
    assert all(np.array(column(lines, "grad_norm")) > 0)


@pytest.mark.parametrize("settings", [{}, {"lora": True}, {"dtype": "bf16"}], ids=str)
def test_a_frozen_tower_runs_once_for_each_image_and_its_cache_changes_nothing(job, tmp_path, decoded, settings):
    job |= {"epochs": 2, "global_batch_size": 2} | settings
    train(tmp_path / "cold", **job)
    assert len(decoded) == len(set(decoded)) == 3
    train(tmp_path / "warm", **job)
    assert len(decoded) == 3
    train(tmp_path / "without", **job, vision__cache_gib=0)
    assert len(decoded) >= 3 + 6
    for name in ("cold", "warm"):
        assert_same_run(tmp_path / name, tmp_path / "without", 0)


def test_the_cache_tells_towers_dtypes_and_contents_apart(tmp_path_factory, job, tmp_path, decoded):
    job |= {"dataset": write_image_rows(tmp_path / "rows"), "max_steps": 2} | PLAIN_SGD
    other = vision_folder(tmp_path_factory, "idefics3", seed=1)
    for run, change in enumerate([{}, {"model": other}, {"dtype": "mixed"}], 1):
        train(tmp_path / str(run), **job | change)
        assert len(decoded) == 3 * run
    picture(9).save(tmp_path / "rows/0.png")
    assert column(train(tmp_path / "redrawn", **job)) != column(metrics(tmp_path / "1"))
    assert len(decoded) == 10


@pytest.mark.parametrize("settings", [{}, pytest.param(TOWER, marks=long), pytest.param({"lora": True}, marks=long)])
def test_resuming_is_bit_identical(job, tmp_path, settings):
    job |= {"epochs": 2, "global_batch_size": BATCH, "save_every_n_steps": 2, "keep_last_n": None} | settings
    train(tmp_path / "whole", **job)
    lines = train(tmp_path / "rest", **job, resume_from_checkpoint=tmp_path / "whole/step_2")
    assert column(lines)[-4:] == column(metrics(tmp_path / "whole"))[2:]
    ours, expected = (their_model(tmp_path / name / "final").state_dict() for name in ("rest", "whole"))
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def test_resuming_notices_a_changed_image(job, tmp_path):
    job |= {"dataset": write_image_rows(tmp_path / "rows"), "save_every_n_steps": 1}
    train(tmp_path / "whole", **job)
    picture(9).save(tmp_path / "rows/0.png")
    with pytest.raises(UserError, match="resume_with_changed"):
        train(tmp_path / "rest", **job, resume_from_checkpoint=tmp_path / "whole/step_1")


def worse(row):
    return row._replace(answer="not at all")


def as_pair(row):
    *prompt, chosen = row.messages()
    return {"prompt": prompt, "chosen": [chosen], "rejected": worse(row).messages()[-1:]}


@pytest.mark.parametrize("reference_seed", [0, 1])
def test_dpo_equals_its_formula_with_the_references_own_tower(tmp_path_factory, job, tmp_path, reference_seed):
    reference = vision_folder(tmp_path_factory, "idefics3", seed=reference_seed)
    job |= {"dataset": write_image_rows(tmp_path / "rows", as_record=as_pair), "dpo.beta": 0.2}
    job |= {"dpo.reference": reference} if reference_seed else {}
    lines = train(tmp_path / "run", "dpo", **job, **PLAIN_SGD)
    policy, frozen = Peer(job["model"]), Peer(reference)

    def log_ratio(row):
        return policy.log_probs(row).sum() - frozen.log_probs(row).sum().detach()

    def loss_of(rows):
        margins = torch.stack([log_ratio(row) - log_ratio(worse(row)) for row in rows])
        return -torch.nn.functional.logsigmoid(0.2 * margins).mean()

    assert column(lines) == pytest.approx(policy.train(loss_of=loss_of), rel=1e-4)
    policy.assert_weights(tmp_path / "run/final")


def test_a_released_recipe_that_would_drop_images_is_refused(job, tmp_path):
    def as_labelled(row):
        return {"prompt": row.messages()[:-1], "completion": row.messages()[-1:], "label": row.answer != "a dog"}

    job |= {"dataset": write_image_rows(tmp_path / "rows", ROWS[:BATCH], as_labelled)}
    with pytest.raises(UserError, match="an image's tokens, but not the image"):
        train(tmp_path / "run", ROOT / "tests/released/24f3eff/recipes/kto.py", **job)


@pytest.mark.parametrize("train_tower", [False, pytest.param(True, marks=long)])
def test_kto_pairs_each_prompt_and_its_images_with_another_answer(job, tmp_path, train_tower):
    rows = ROWS[:BATCH] * 3

    def is_good(row):
        return row.answer != "a dog"

    def as_labelled(row):
        return {"prompt": row.messages()[:-1], "completion": row.messages()[-1:], "label": is_good(row)}

    job |= {"dataset": write_image_rows(tmp_path / "rows", rows[:BATCH], as_labelled), "kto.beta": 0.2}
    lines = train(tmp_path / "run", "kto", **job | PLAIN_SGD | {"epochs": 3}, vision__train_tower=train_tower)
    policy, frozen, divergences = Peer(job["model"], train_tower=train_tower), Peer(job["model"]), []

    def log_ratios(rows):
        return torch.stack([policy.log_probs(row).sum() - frozen.log_probs(row).sum().detach() for row in rows])

    def loss_of(rows):
        unrelated = [row._replace(answer=rows[index - 1].answer) for index, row in enumerate(rows)]
        divergences.append(max(0, log_ratios(unrelated).mean().item()))
        signs = torch.tensor([1 if is_good(row) else -1 for row in rows])
        return (1 - (0.2 * signs * (log_ratios(rows) - divergences[-1])).sigmoid()).mean()

    assert column(lines) == pytest.approx(policy.train(rows, loss_of), rel=1e-4)
    assert column(lines, "kl") == pytest.approx(divergences, abs=1e-4)
    assert max(divergences) > 0.05
    policy.assert_weights(tmp_path / "run/final")


def test_a_teacher_sees_the_images_through_its_own_tower(tmp_path_factory, job, tmp_path, decoded):
    teacher = vision_folder(tmp_path_factory, "idefics3", seed=1)
    lines = train(tmp_path / "run", "distill", **job, **PLAIN_SGD, distill={"teacher": str(teacher), "ratio": 1.0})
    assert len(decoded) == 2 * 3
    student, master = Peer(job["model"]), Peer(teacher)

    def loss_of(rows):
        ours, theirs = (torch.cat([peer.logits(row)[0] for row in rows]).log_softmax(-1) for peer in (student, master))
        return torch.nn.functional.kl_div(ours, theirs.detach(), log_target=True, reduction="batchmean")

    assert column(lines) == pytest.approx(student.train(loss_of=loss_of), rel=1e-4)
    student.assert_weights(tmp_path / "run/final")


def test_an_engine_takes_images_if_it_is_opened_for_them(job, tmp_path):
    rows = [{"messages": row.messages(), "images": [picture(0)]} for row in ROWS[:2]]
    with Engine.open(job["model"], device="cpu", dtype="fp32", vision={"train_tower": False}) as engine:
        found, peer = engine.log_probs(engine.tokenize(rows)), Peer(job["model"])
    torch.testing.assert_close(found, [peer.log_probs(row).detach() for row in ROWS[:2]], atol=1e-4, rtol=0)
    with Engine.open(job["model"], device="cpu", dtype="fp32") as engine, pytest.raises(UserError, match="vision"):
        engine.forward_backward(engine.tokenize(rows))


def test_a_job_without_images_leaves_the_tower_and_the_projector_alone(job, tmp_path):
    job |= {"dataset": write_image_rows(tmp_path / "rows", ROWS[-BATCH:]), "optimizer.weight_decay": 0.1}
    train(tmp_path / "run", **job)
    before, after = (their_model(folder).state_dict() for folder in (job["model"], tmp_path / "run/final"))
    assert {name for name in before if torch.equal(before[name], after[name])} == {
        name for name in before if is_tower(name) or "connector" in name
    }
    with pytest.raises(UserError, match="no images"):
        train(tmp_path / "tower", **job, **TOWER)
