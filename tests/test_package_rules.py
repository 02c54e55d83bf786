"""Rules about which package may do what, which the import contracts cannot check."""

import ast
import copy
import pickle
import re

from tests.support.running import ROOT, overrides
from torchtune_neuron.checkpoint.run_folder import RunFolder, SweepFolder
from torchtune_neuron.config import DistillConfig, load_config
from torchtune_neuron.training import Run


def test_no_code_outside_the_backends_tests_for_a_device_by_name():
    package = ROOT / "torchtune_neuron"
    asks = re.compile(
        r"""["'](cuda|xla|neuron|mps|xpu|hpu)["']|\.is_(cuda|xla|mps)\b|torch\.(cuda|mps|xpu)|backend\.name [=!]="""
    )
    naming = {str(file.relative_to(package)) for file in package.rglob("*.py") if asks.search(file.read_text())}
    assert {name for name in naming if not name.startswith("backends/")} == {
        "config/schema.py",  # it lists the values of the `device` key
        # These are kernels that a GPU's backend installs. They pick a variant by the compute capability.
        "modules/attention/triton_step.py",
        "modules/experts/grouped.py",
    }


def test_only_run_folder_spells_the_names_of_a_runs_files():
    """Messages may mention the names. Any string with a space in it counts as a message."""
    run, sweep = RunFolder(ROOT), SweepFolder(ROOT)
    files = [*run.records, run.scores_file, run.lock_file, sweep.record_file, *run.result_folders]
    names = "|".join(re.escape(file.name) for file in files)
    spells = re.compile(rf"(^|/)({names}|(step|epoch)_(\d+|\*)?)($|/)")
    found = {
        (file.relative_to(ROOT).as_posix().removeprefix("torchtune_neuron/"), node.value)
        for folder in ("torchtune_neuron", "recipes")
        for file in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if " " not in node.value and spells.search(node.value)
    }
    assert {("checkpoint/run_folder.py", "final"), ("checkpoint/run_folder.py", "step_")} <= found
    # Chat formats and the names of data files use the word "final", and other tools and an argument "adapter".
    others = {
        (file, text) for file, text in found if not (text == "final" and file.startswith(("data/", "tokenizers/")))
    }
    others -= {(file, "adapter") for file in ("checkpoint/hf_checkpointer.py", "config/trl_keys.py", "cli/merge.py")}
    others.discard(("data/token_cache.py", ".lock"))  # the suffix of the cache's own lock files
    assert {(file, text) for file, text in others if file != "checkpoint/run_folder.py"} == set()


def test_a_run_leaves_the_users_config_unchanged_and_its_plan_can_be_pickled(model_of, chats, tmp_path):
    settings = {"model": model_of(), "dataset": chats, "distill": model_of(), "lora": True, "output_dir": tmp_path}
    config = load_config(DistillConfig, None, overrides(settings | {"dtype": ..., "optimizer.lr": ...}))
    asked = copy.deepcopy(config)
    with Run(config) as run:
        assert config == asked
        assert (run.job.config.tokens_per_pass, run.job.config.optimizer.lr) == ("auto", 2e-3)
        assert run.config.tokens_per_pass == run.plan.packer.tokens_per_pass
        assert pickle.loads(pickle.dumps(run.plan)) == run.plan
