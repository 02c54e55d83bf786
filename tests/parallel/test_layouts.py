"""Every layout gives the same run as one device. Ranks are real processes over gloo."""

import pytest

from tests.support import tiny
from tests.support.manual import example
from tests.support.running import DISTRIBUTED, assert_same_run, column, metrics, their_model, train, train_on_ranks

pytestmark = pytest.mark.xdist_group("layouts")

ZERO_2, ZERO_3 = {"parallel.reshard_after_forward": False}, {"parallel.reshard_after_forward": True}
TENSOR_2, TENSOR_4, FUSED = {"parallel.tensor": 2}, {"parallel.tensor": 4}, {"parallel.fuse": True}
ADAPTED = {"lora": {"rank": 3, "dora": True, "train_tokens": ["<|im_end|>", "red"]}}
FREEZE = ["*embed_tokens*", "model.layers.0.*norm*", "model.layers.0.self_attn.k_proj.*"]
# Name -> the family, and the other settings that decide the result. No degree divides the vocabulary of 331.
JOBS = {
    "tied, 1 kv head": ("gemma", {}),
    "untied, 2 kv heads": ("mistral", {}),
    "biases, 4 kv heads": ("llama_biased", {}),
    "qk norms": ("gemma3", {}),
    "caps": ("gemma2", {}),
    "one row": ("gemma", {"dataset.split": "train[:2]", "epochs": 2}),
    "scratch": ("llama", {}),
    "own recipe": ("qwen3", {"z_weight": 0.01}),
    "sgd": ("qwen2", {"optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1, "momentum": 0.9}}),
    "tuned": ("llama_biased", {"freeze": FREEZE, "optimizer.groups": [{"match": "*.1.*up_proj*", "lr_scale": 0.1}]}),
    "muon": ("mistral", {"optimizer.name": "muon", "optimizer.lr": 1e-3}),
    "best model": (
        "mistral",
        {"load_best_model_at_end": True, "save_only_model": True, "run_val_every_n_steps": 1, "optimizer.lr": 0.3},
    ),
    "dora": ("llama_biased", ADAPTED),
    "lora, tied": ("gemma", {"lora": {"train_tokens": ["<|im_end|>"]}}),
    "lora on the head": ("mistral", {"lora.targets": ["k_proj", "o_proj", "lm_head"]}),
    "qlora": ("llama", {"lora.quantize_base": True}),
    "dpo": ("qwen3", {"recipe": "dpo"}),
    "distill": ("gemma2", {"recipe": "distill"}),
    "kto": ("llama3", {"recipe": "kto", "lora": True}),
    "orpo": ("qwen3", {"recipe": "dpo", "dpo.loss": "orpo"}),
    "reward model": ("mistral", {"recipe": "reward_model"}),
    "delta and experts": ("qwen3_5_moe", {"router_loss_weight": 0.1}),
    "borrowed keys": ("gemma4", {"optimizer.lr": 1e-3}),
    "qlora on experts": ("gpt_oss", {"lora.quantize_base": True}),
}
NEWER = {
    f"{family}: {method}": (family, {"optimizer.lr": 1e-3} | own)
    for family in tiny.NEWER_FAMILIES
    for method, own in {"full": {}, "lora": {"lora": True}, "dpo": {"recipe": "dpo"}}.items()
}
LAYOUTS = {
    1: [("tied, 1 kv head", {}), ("untied, 2 kv heads", {})],
    2: [
        *((job, ZERO_3) for job in JOBS),
        *(
            (job, layout)
            for job in list(JOBS)[:2]
            for layout in (ZERO_2, {"parallel.replicate": 2}, {"parallel.cpu_offload": True})
        ),
        *((job, TENSOR_2 | fused) for job in (*list(JOBS)[:5], "dora", "qlora") for fused in ({}, FUSED)),
        *((job, TENSOR_2) for job in ("dpo", "distill", "lora on the head", "own recipe", "kto")),
        ("caps", TENSOR_2 | {"activation_checkpointing": True, "packing": "none"}),
        (
            "qk norms",
            {
                "activation_checkpointing": "selective",
                "parallel.sharding": {"layers.*.mlp": "apart", "layers.1": "gathered"},
            },
        ),
        ("borrowed keys", FUSED | {"activation_checkpointing": True}),
        ("delta and experts", FUSED | {"activation_checkpointing": True}),
        *((job, ZERO_3 if "lora" in job else FUSED) for job in NEWER),
        *((f"{family}: full", TENSOR_2) for family in ("ministral3", "granite", "muse_glimmer", "smollm3")),
        ("untied, 2 kv heads", TENSOR_2 | FUSED | {"compile": True, "activation_checkpointing": True}),
    ],
    3: [(job, {}) for job in (*list(JOBS)[:2], "one row", "dora", "delta and experts", "kto")],
    4: [
        *(
            (job, layout)
            for job in list(JOBS)[:2]
            for layout in (ZERO_3, {"parallel.replicate": 2}, TENSOR_2 | {"parallel.replicate": 2})
        ),
        *((job, tensor | fused) for job in list(JOBS)[:4] for tensor in (TENSOR_2, TENSOR_4) for fused in ({}, FUSED)),
        *(
            (job, TENSOR_2 | FUSED)
            for job in ("scratch", "dora", "dpo", "distill", "sgd", "best model", "tuned", "muon")
        ),
        ("lora, tied", TENSOR_4),
        ("one row", {}),
    ],
}
# Cases that run only with --long, because other cases cover both their job and their layout.
LONG = {
    2: [
        *((job, ZERO_3) for job in (*list(JOBS)[2:9], "lora on the head", "borrowed keys")),
        *(("untied, 2 kv heads", layout) for layout in (ZERO_2, {"parallel.replicate": 2})),
        ("tied, 1 kv head", {"parallel.cpu_offload": True}),
        *((job, TENSOR_2) for job in ("untied, 2 kv heads", "qk norms", "qlora", "dpo", "kto")),
        *((job, TENSOR_2 | FUSED) for job in ("tied, 1 kv head", "biases, 4 kv heads", "caps", "dora")),
    ],
    3: [(job, {}) for job in ("untied, 2 kv heads", "kto")],
    4: [
        *((job, ZERO_3) for job in list(JOBS)[:2]),
        ("tied, 1 kv head", TENSOR_2 | {"parallel.replicate": 2}),
        ("untied, 2 kv heads", {"parallel.replicate": 2}),
        *((job, TENSOR_2) for job in ("tied, 1 kv head", "biases, 4 kv heads", "qk norms")),
        *((job, TENSOR_2 | FUSED) for job in (*list(JOBS)[1:4], "distill", "best model", "muon")),
        *((job, TENSOR_4) for job in ("untied, 2 kv heads", "qk norms")),
        *((job, TENSOR_4 | FUSED) for job in ("tied, 1 kv head", "biases, 4 kv heads")),
        ("one row", {}),
    ],
}


def is_long(ranks, index):
    """Without --long, the tests skip LONG, compiled cases, and the newer families that are not in JOBS."""
    job, layout = LAYOUTS[ranks][index]
    return job in NEWER or "compile" in layout or (job, layout) in LONG.get(ranks, ())


CASES = [
    pytest.param(ranks, index, marks=[pytest.mark.long] if is_long(ranks, index) else [], id=f"{ranks} ranks: {case}")
    for ranks, cases in LAYOUTS.items()
    for index, case in enumerate(cases)
]
SAVING = {"epochs": 2, "save_every_n_steps": 4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def settings_of(model_of, chats, pairs, folder):
    def settings(job):
        family, own = (JOBS | NEWER)[job]
        sizes = {"llama_biased": {"num_key_value_heads": 4}, "llama": {"hidden_size": 128, "intermediate_size": 128}}
        given = {
            "model": model_of(family, **sizes.get(family, {})),
            "dataset": chats,
            "dataset_val": 0.2,
            "tokens_per_pass": 100,
        }
        builder = {
            "_component_": "torchtune_neuron.models.qwen2.qwen2_7b",
            "num_hidden_layers": 1,
            "hidden_size": 56,
            "intermediate_size": 48,
            "vocab_size": 331,
            "num_attention_heads": 4,
        }
        special = {
            **{name: {"dataset": pairs} for name in ("dpo", "kto", "orpo", "reward model")},
            "distill": {"distill": model_of("llama", num_key_value_heads=1)},
            "scratch": {"model": builder, "tokenizer": model_of()},
            "own recipe": {"recipe": example("mine.py", folder)},
        }
        return {"recipe": DISTRIBUTED} | given | own | special.get(job.rpartition(": ")[2], {})

    return settings


@pytest.fixture(scope="module")
def alone(folder, settings_of):
    def run(job, **more):
        if not (output := folder / f"{job} {more}").exists():
            train(output, **settings_of(job) | more)
        return output

    return run


@pytest.fixture(scope="module")
def on_ranks(folder, settings_of, alone, pytestconfig):
    """Returns a function that runs all cases for a number of ranks, once, and returns their folder."""

    def resumes(ranks):
        job, output = settings_of("biases, 4 kv heads") | SAVING, folder / f"ranks {ranks}"
        if ranks == 2:
            kinds = {
                "fp32": {},
                "bf16": {"dtype": "bf16", "parallel.replicate": 2},
                "mixed": {"dtype": "mixed"} | TENSOR_2,
            }
            kinds["lora"] = {"dtype": "bf16", "lora": {"dropout": 0.1, "dora": True}}
            runs = {f"whole {name}": job | kind for name, kind in kinds.items()}
            return runs | {
                f"resumed {name}": job | kind | {"resume_from_checkpoint": output / f"whole {name}/step_4"}
                for name, kind in kinds.items()
            }
        if ranks == 4:
            return {
                "from 2": job | {"resume_from_checkpoint": get(2) / "whole fp32/step_4"},
                "from 1": job
                | TENSOR_4
                | FUSED
                | {"resume_from_checkpoint": alone("biases, 4 kv heads", **SAVING) / "step_4"},
                "whole fused": job | TENSOR_4 | FUSED,
                "whole 2 x 2": job | TENSOR_2 | FUSED,
            }
        return {}

    def get(ranks):
        if not (output := folder / f"ranks {ranks}").exists():
            output.mkdir()
            jobs = {
                str(index): settings_of(job) | layout
                for index, (job, layout) in enumerate(LAYOUTS[ranks])
                if pytestconfig.getoption("long") or not is_long(ranks, index)
            }
            train_on_ranks(output, ranks, jobs | resumes(ranks))
        return output

    return get


@pytest.mark.parametrize(("ranks", "index"), CASES)
def test_losses_norms_and_weights_equal_one_devices(on_ranks, alone, ranks, index):
    job, output = LAYOUTS[ranks][index][0], on_ranks(ranks) / str(index)
    assert_same_run(output, alone(job), 3e-3 if job in ("best model", "muon") else 2e-4)
    if (output / "adapter").is_dir():
        assert_same_run(output, alone(job), 2e-4, "adapter")


@pytest.mark.parametrize("kind", ["fp32", "bf16", "mixed", "lora"])
def test_resuming_on_the_same_layout_is_bit_identical(on_ranks, kind):
    """The replicated bf16 case also shows that replicas round identically, since only one of them was saved."""
    assert_same_run(on_ranks(2) / f"resumed {kind}", on_ranks(2) / f"whole {kind}", 0)
    assert column(metrics(on_ranks(2) / f"whole {kind}"))[0] == pytest.approx(
        column(metrics(on_ranks(2) / "whole fp32"))[0], rel=0.01
    )


def test_a_run_resumes_on_any_other_layout(on_ranks, alone, settings_of, tmp_path):
    expected = alone("biases, 4 kv heads", **SAVING)
    for name in ("from 2", "from 1", "whole fused", "whole 2 x 2"):
        assert_same_run(on_ranks(4) / name, expected, 2e-4)
    for index, saved in enumerate(
        [on_ranks(2) / "whole fp32", on_ranks(4) / "whole fused", on_ranks(4) / "whole 2 x 2"]
    ):
        train(
            tmp_path / str(index), **settings_of("biases, 4 kv heads") | SAVING, resume_from_checkpoint=saved / "step_4"
        )
        assert_same_run(tmp_path / str(index), expected, 2e-4)


@pytest.mark.long
@pytest.mark.hub
def test_real_smollm_trains_on_two_ranks_and_reloads(tmp_path):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"messages": tiny.chat(f"Say {word}.", word)} for word in tiny.WORDS[:4]]
    )
    job = {"model": tiny.SMOLLM, "dataset": rows, "epochs": 2, "optimizer.lr": 1e-4}
    train_on_ranks(tmp_path, 2, {"run": job})
    first, second = column(metrics(tmp_path / "run"))
    assert second < first
    assert their_model(tmp_path / "run/final").num_parameters() == 134_515_008
