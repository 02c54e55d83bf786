"""Counts the programs, graphs, waits and bytes of full-size decoding steps on a simulated GPU."""

import pytest

from tests.support import simulated_gpu
from tests.support.simulated_gpu.counting import count_decoding, distinct_requests
from tests.support.simulated_gpu.time_model import Cost
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampling import Sampling
from torchtune_neuron.modules.lora import LoRASpec

long = pytest.mark.long
pytestmark = pytest.mark.skipif(not simulated_gpu.is_possible(), reason=simulated_gpu.NEEDS)
QWEN = "qwen2_5.qwen2_5_1_5b_instruct"


def test_decoding_64_rows_of_512_tokens_takes_little_more_than_reading_the_weights_and_the_cache():
    counts = simulated_gpu.with_shapes("h100", count_decoding, QWEN, distinct_requests(64, 512))
    first, second = counts.bursts
    assert not counts.graph_breaks
    assert (first.graphs, first.recordings) == (3, 1)
    assert (second.graphs, second.recordings, second.replays, second.waits) == (0, 0, 16, 1)
    assert 1 < sum(second.costs().values(), Cost()).seconds / counts.least_seconds(second, rows=64) < 1.5


@long
@pytest.mark.parametrize(
    ("builder", "lora"),
    [
        (QWEN, LoRASpec(rank=16, alpha=32, targets=("q_proj", "v_proj", "down_proj"), tokens=(5, 9))),
        ("qwen3_5.qwen3_5_0_8b", None),
        ("granite.granite3_1_1b_a400m", None),
    ],
    ids=["lora", "delta", "experts"],
)
def test_decoding_compiles_once_and_records_again_only_when_the_rows_halve(builder, lora):
    sampling = Sampling(temperature=1.0, top_p=0.9)
    requests = [Request([7] * (50 + 9 * n) + [n], 20 + 10 * n, range(16), sampling) for n in range(6)]
    counts = simulated_gpu.with_shapes("h100", count_decoding, builder, requests, layers=4, lora=lora)
    first, *later = counts.bursts
    assert first.graphs and not counts.graph_breaks
    assert {(burst.graphs, burst.waits) for burst in later} == {(0, 1)}
    assert [burst.recordings for burst in counts.bursts] == [1, 0, 1, 0, 0]
    assert all(burst.replays >= burst.steps for burst in counts.bursts)
