"""What the import contracts cannot see."""

import copy
import pickle
import re

from tests.support.running import ROOT, overrides
from torchtune_neuron.config import DistillConfig, load_config
from torchtune_neuron.training import Run


def test_no_code_outside_the_backends_asks_for_its_device():
    package = ROOT / "torchtune_neuron"
    asks = re.compile(
        r"""["'](cuda|xla|neuron|mps|xpu|hpu)["']|\.is_(cuda|xla|mps)\b|torch\.(cuda|mps|xpu)|backend\.name [=!]="""
    )
    naming = {str(file.relative_to(package)) for file in package.rglob("*.py") if asks.search(file.read_text())}
    assert {name for name in naming if not name.startswith("backends/")} == {"config/schema.py"}  # the key's values


def test_a_run_leaves_the_users_config_as_it_was_and_its_plan_can_be_sent(model_of, chats, tmp_path):
    settings = {"model": model_of(), "dataset": chats, "distill": model_of(), "lora": True, "output_dir": tmp_path}
    config = load_config(DistillConfig, None, overrides(settings | {"dtype": ..., "optimizer.lr": ...}))
    asked = copy.deepcopy(config)
    with Run(config) as run:
        assert config == asked
        assert (run.job.config.tokens_per_pass, run.job.config.optimizer.lr) == ("auto", 2e-3)
        assert run.config.tokens_per_pass == run.plan.packer.tokens_per_pass
        assert pickle.loads(pickle.dumps(run.plan)) == run.plan
