"""Real torch_xla, on virtual CPU devices. Set XLA_PYTHON to the Python of an environment that has torch_xla."""

import json
import os
import subprocess

import pytest
import torch

from tests.support.running import (
    DISTRIBUTED,
    assert_same_run,
    column,
    environment,
    metrics,
    our_model,
    overrides,
    train,
)

PYTHON = os.environ.get("XLA_PYTHON")
pytestmark = [pytest.mark.xdist_group("xla"), pytest.mark.skipif(not PYTHON, reason="XLA_PYTHON is not set")]

XLA_ON_CPU = {"PJRT_DEVICE": "CPU", "XLA_FLAGS": "--xla_backend_optimization_level=0"}  # compiling dominates the time
# 18 rows in steps of 4, so an epoch's last step is short.
LONG = {"global_batch_size": 4, "max_steps": 20, "run_val_every_n_steps": 3, "save_every_n_steps": 7}
# Name -> the family, the settings that decide the result, and the settings that must not change it.
SPMD = {
    "llama": ("llama3", LONG, {"parallel.tensor": 2, "log_every_n_steps": 5}),
    "mistral": ("mistral", {}, {"packing": "none", "activation_checkpointing": True}),
    "gemma": ("gemma", {}, {"parallel.tensor": 4, "parallel.fuse": True, "packing": "tree"}),
    "lora": ("gemma2", {"lora": {"dora": True, "train_tokens": ["<|im_end|>"]}}, {"parallel.tensor": 2}),
    "dpo": ("qwen3", {"recipe": "dpo"}, {}),
    "distill": ("llama", {"recipe": "distill"}, {"parallel.tensor": 2}),
}
PROCESSES = {
    "llama": ("llama3", LONG, {"packing": "tree"}),
    "gemma": ("gemma", {}, {"packing": "none"}),
    "lora": ("mistral", {"lora": True}, {}),
}
STYLES = {"spmd": SPMD, "processes": PROCESSES}
NOT_IN_CI = [("spmd", "mistral"), ("spmd", "distill"), ("processes", "gemma")]
NEWER = {
    **{
        family: (family, {})
        for family in ("gemma4", "olmo3", "phi3", "granite", "smollm3", "ministral3", "muse_glimmer")
    },
    "orpo": ("llama", {"recipe": "dpo", "dpo.loss": "orpo"}),
    "reward model": ("llama", {"recipe": "reward_model"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("xla")


@pytest.fixture(scope="module")
def settings_of(model_of, chats, pairs):
    def settings(style, job):
        family, own, _ = STYLES[style][job]
        special = {"dpo": {"dataset": pairs}, "distill": {"distill": model_of("mistral")}}.get(job, {})
        return {"model": model_of(family), "dataset": chats, "dataset_val": 0.2} | own | special

    return settings


def run_jobs(folder, style, jobs):
    """Runs all jobs in one launch, and returns what was observed in each."""
    listed = {
        name: [job.pop("recipe", "full_finetune_xla"), overrides({"output_dir": folder / name, "device": "xla", **job})]
        for name, job in jobs.items()
    }
    folder.mkdir(exist_ok=True)
    (folder / "jobs.json").write_text(json.dumps(listed))
    launcher = [] if style == "spmd" else ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    if style == "hosts":
        launcher.append("--nproc-per-node=2")
    done = subprocess.run(
        [PYTHON, *launcher, "-m", "tests.support.xla_worker", folder / "jobs.json"],
        capture_output=True,
        text=True,
        timeout=900,
        env=environment(**XLA_ON_CPU, CPU_NUM_DEVICES="4" if style == "spmd" else "1", STYLE=style),
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((folder / "observed.json").read_text())


@pytest.fixture(scope="module")
def observed(folder, settings_of, pytestconfig):
    made, left_out = {}, [] if pytestconfig.getoption("long") else NOT_IN_CI

    def get(style):
        if style not in made:
            jobs = {
                job: settings_of(style, job) | layout
                for job, (_, _, layout) in STYLES[style].items()
                if (style, job) not in left_out
            }
            jobs["resumed"] = jobs["llama"] | {"resume_from_checkpoint": folder / style / "llama/step_7"}
            jobs["diverges"] = jobs["llama"] | {"optimizer.lr": 1e30}
            if style == "spmd":
                jobs |= {dtype: jobs["llama"] | {"dtype": dtype, "max_steps": 4} for dtype in ("mixed", "bf16")}
            else:
                jobs["precompile"] = jobs["llama"] | {"max_steps": 8}
            made[style] = None  # so that later tests do not repeat a failed launch
            made[style] = run_jobs(folder / style, style, jobs)
        return made[style]

    return get


@pytest.mark.parametrize(
    ("style", "job"),
    [
        pytest.param(style, job, marks=[pytest.mark.long] if (style, job) in NOT_IN_CI else [])
        for style, jobs in STYLES.items()
        for job in jobs
    ],
)
def test_losses_and_weights_equal_the_cpus(observed, folder, settings_of, tmp_path, style, job):
    """This environment has no XLA, so the comparison also shows that the output loads without it."""
    seen = observed(style)[job]
    assert (seen["error"], seen["fallbacks"]) == (None, [])
    train(tmp_path, **{"recipe": DISTRIBUTED} | settings_of(style, job))
    assert_same_run(folder / style / job, tmp_path, 1e-3)
    if (tmp_path / "adapter").is_dir():
        assert_same_run(folder / style / job, tmp_path, 1e-3, "adapter")


@pytest.mark.parametrize("style", STYLES)
def test_nothing_compiles_after_warm_up_and_a_resume_is_the_same_program(observed, folder, style):
    """Step 3 is the first to validate, and step 7 the first to save."""
    whole, resumed = observed(style)["llama"], observed(style)["resumed"]
    assert whole["compilations"][0] > 0
    assert set(whole["compilations"][3:]) == {whole["compilations"][3]}
    assert set(resumed["compilations"]) in ({0}, {1})  # in its first step, if at all
    assert resumed["transfers"][1:-1] == whole["transfers"][8:-1]
    assert_same_run(folder / style / "resumed", folder / style / "llama", 0)


def test_the_host_waits_only_to_log(observed):
    transfers = observed("spmd")["llama"]["transfers"]
    assert transfers[0] == transfers[1] == 0 < transfers[4]


@pytest.mark.parametrize("dtype", ["mixed", "bf16"])
def test_low_precision_tracks_fp32(observed, folder, dtype):
    assert (observed("spmd")[dtype]["error"], observed("spmd")[dtype]["fallbacks"]) == (None, [])
    ours, exact = (column(metrics(folder / "spmd" / job)) for job in (dtype, "llama"))
    assert ours[:2] == pytest.approx(exact[:2], rel=0.02)


@pytest.mark.parametrize("style", STYLES)
def test_a_loss_that_is_not_finite_stops_the_run(observed, style):
    assert "so the run stops" in observed(style)["diverges"]["error"]


def test_two_hosts_count_each_result_once(settings_of, tmp_path):
    """Virtual devices cannot span hosts, so both hosts compute everything, and only their messages are real."""
    job = settings_of("spmd", "dpo") | {"max_steps": 2, "save_every_n_steps": 1}
    run_jobs(tmp_path, "hosts", {"hosts": dict(job)})
    train(tmp_path / "alone", **job)
    assert_same_run(tmp_path / "hosts", tmp_path / "alone", 1e-3)


def test_spmd_shards_weights_over_both_axes_and_the_residual_stream_along_the_sequence(observed):
    assert observed("spmd")["llama"]["stream"].startswith("{devices=[2,2,1]")
    assert observed("spmd")["llama"]["sharding"].startswith("{devices=[2,2]")


def test_one_process_per_core_shards_its_state_by_collectives(observed, folder):
    seen = observed("processes")
    assert {"reduce-scatter", "all-gather"} <= set(seen["llama"]["collectives"])
    assert seen["precompile"]["error"] is None
    assert not (folder / "processes/precompile").exists()


def test_transformers_4_reads_the_output_as_we_do(observed, folder, tmp_path):
    """XLA's environment has transformers 4, and the base model was written with transformers 5."""
    code = (
        "import sys, torch, transformers; assert transformers.__version__ < '5'\n"
        "load = transformers.AutoModelForCausalLM.from_pretrained\n"
        "models = [load(each, attn_implementation='eager') for each in sys.argv[2:]]\n"
        "torch.save([model(torch.arange(40)[None]).logits for model in models], sys.argv[1])"
    )
    finals = [folder / "spmd" / job / "final" for job in SPMD if job in observed("spmd")]
    subprocess.run([PYTHON, "-c", code, tmp_path / "logits.pt", *finals], check=True, env=environment())
    for final, theirs in zip(finals, torch.load(tmp_path / "logits.pt"), strict=True):
        torch.testing.assert_close(our_model(final)(torch.arange(40)[None]), theirs, atol=1e-4, rtol=1e-4)


def test_the_oldest_torch_trains_with_no_optional_package(settings_of, tmp_path):
    job = settings_of("spmd", "gemma")
    run = [PYTHON, "-m", "torchtune_neuron", "run", "--nproc_per_node=2", DISTRIBUTED]
    subprocess.run([*run, *overrides(job | {"output_dir": tmp_path / "old"})], check=True, env=environment())
    train(tmp_path / "new", **job)
    assert_same_run(tmp_path / "old", tmp_path / "new", 2e-4)


@pytest.mark.long
def test_the_doctor_passes():
    variables = environment(**XLA_ON_CPU)
    done = subprocess.run([PYTHON, "-m", "torchtune_neuron", "doctor"], capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Training a tiny model on xla" in done.stdout


@pytest.mark.long
def test_the_newer_families_and_methods_equal_the_cpus(model_of, pairs, tmp_path):
    short = {"dataset": pairs, "max_steps": 2, "optimizer.lr": 1e-3}
    jobs = {name: {"model": model_of(family)} | short | own for name, (family, own) in NEWER.items()}
    run_jobs(tmp_path / "xla", "spmd", {name: dict(job) for name, job in jobs.items()})
    for name, job in jobs.items():
        train(tmp_path / name, **job)
        assert_same_run(tmp_path / "xla" / name, tmp_path / name, 2e-4)
