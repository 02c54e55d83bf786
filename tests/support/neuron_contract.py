"""Runs the Neuron backend's code on the CPU, and checks a contract: fixed shapes, no fp64, no reads by the host."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.nki import stand_in_kernels
from tests.support.stand_ins import NeuronOnCPU
from torchtune_neuron.backends import BACKENDS
from torchtune_neuron.config import load_config
from torchtune_neuron.modules.attention import dense
from torchtune_neuron.training import Trainer
from torchtune_neuron.training.recipe import find_recipe, load_recipe, schema_of
from torchtune_neuron.utils.host_group import HostGroup

_WIDE = (torch.float64, torch.complex64, torch.complex128)
_READS_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Contract(TorchDispatchMode):
    """Records each operator in `calls`, with its shapes and Python numbers. A change in those would recompile."""

    def __init__(self):
        super().__init__()
        self.calls, self.breaches = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*arguments, **options or {})
        given = tree_leaves((arguments, options))
        tensors = [value for value in (*given, *tree_leaves(result)) if isinstance(value, torch.Tensor)]
        is_by_integers = operator is torch.ops.aten.index.Tensor and all(value.dtype != torch.bool for value in tensors)
        if any(value.dtype in _WIDE for value in tensors) or (_READS_DATA & set(operator.tags) and not is_by_integers):
            self.breaches.add(str(operator))
        numbers = tuple(value for value in given if isinstance(value, int | float))
        self.calls.add((str(operator), tuple((tuple(value.shape), value.dtype) for value in tensors), numbers))
        return result


@contextmanager
def watched():
    """Yields a record of each step's new calls, of breaches of the contract, and of every attention's arguments."""
    stand_in_kernels()
    contract, seen = Contract(), {"new calls": [], "attention": []}
    steps, team_sum, attend = Trainer.steps, HostGroup.sum, dense.scaled_dot_product_attention

    def watched_steps(self):
        for step in steps(self):
            before = set(contract.calls)
            with contract:
                yield step
            seen["new calls"].append(sorted(map(str, contract.calls - before)))
        seen["breaches"] = sorted(contract.breaches)

    def on_the_host(group, values):
        with _disable_current_modes():
            return team_sum(group, values)

    def attention(q, k, v, mask=None, **options):
        call = {"q": list(q.shape), "k": list(k.shape), "v": list(v.shape), "masked": mask is not None}
        if call not in seen["attention"]:
            seen["attention"].append(call)
        return attend(q, k, v, mask, **options)

    with (
        mock.patch.dict(BACKENDS, neuron=NeuronOnCPU),
        mock.patch.object(Trainer, "steps", watched_steps),
        mock.patch.object(HostGroup, "sum", on_the_host),
        mock.patch.object(dense, "scaled_dot_product_attention", attention),
    ):
        yield seen


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, (recipe, overrides) in json.loads(Path(sys.argv[1]).read_text()).items():
        main = load_recipe(find_recipe(recipe))
        with watched() as seen:
            main(load_config(schema_of(main), None, overrides))
        Path(sys.argv[1]).with_name(f"{name} {dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
