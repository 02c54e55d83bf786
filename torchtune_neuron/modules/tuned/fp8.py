"""A linear layer whose matmuls run in fp8, through torchao. Unlike the other tuned modules, it changes the result."""

from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

from torchtune_neuron.modules.linear import Linear

# Each token has its own scale, and the weight's gradient stays in bf16. So no token's result depends on the others
# in its pass. torchao converts only `nn.Linear`, so the settings are taken from an empty one.
_CONVERTED = convert_to_float8_training(
    nn.Linear(16, 16, device="meta"), config=Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
)
_SETTINGS = _CONVERTED.linear_mm_config, _CONVERTED.config


class Float8Linear(Linear):
    def _matmul(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = matmul_with_hp_or_float8_args.apply(x, self._weight_as(x.dtype).T, *_SETTINGS)
        return y if bias is None else y + bias
