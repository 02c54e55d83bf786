"""Layers with a sliding window store only the keys that the window can reach."""

import pytest
import torch

from tests.generation.test_open_sampler import PLENTY, SAMPLINGS, assert_as_without_a_cache, load
from torchtune_neuron.generation.request import Request
from torchtune_neuron.generation.sampler import Sampler
from torchtune_neuron.modules.attention.kv_cache import KVCache
from torchtune_neuron.modules.cache_size import CacheShape


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gemma4"])
def test_a_window_bounds_the_cache_and_the_budget_counts_what_is_allocated(model_of, family):
    architecture = load(model_of(family)).model.architecture
    shape = CacheShape(groups=2, size=3, common=100, prompt=200, own=300)
    layers = KVCache(architecture, torch.empty(0), shape).layers
    lengths = {architecture.layers[index].attention.window: stored for index, stored in layers.items()}
    assert [part.shape[-2] for part in lengths[8]] == [8, 8, 24]
    scores = shape.rows * 3 * 4 * architecture.num_heads * 600
    without_tokens = CacheShape(2, 3, 0, 0, 0).bytes(architecture, 4)
    allocated = sum(part.nbytes for stored in layers.values() for part in stored)
    assert shape.bytes(architecture, 4) - without_tokens - scores == allocated


@pytest.mark.parametrize("burst", [1, 16])
@pytest.mark.parametrize("family", ["gemma2", "gemma4"])
def test_every_part_wraps_around_without_changing_a_token(model_of, monkeypatch, family, burst):
    model = load(model_of(family))
    monkeypatch.setattr(model.backend, "tokens_between_waits", burst)
    sampler, requests, found = Sampler(model, PLENTY), {}, {}

    def add(prompt, limit, **options):
        request = Request(prompt, limit, [len(requests)], SAMPLINGS[1], **options)
        requests[sampler.add(request)] = request

    def run(steps):
        for token in (token for _ in range(steps) for token in sampler.step()):
            found.setdefault(token.request, []).append(token)

    prefix = [*range(30, 51)]
    add([*prefix, 7, 8], 27, keep_cache=True)
    add([*prefix, *range(60, 73)], 70)
    run(1)
    add([*prefix[:18], 9], 5)  # the common part gets shorter by less than a window,
    run(2)
    add([*prefix[:3], 9], 5)  # and then by more
    run(70)
    add([*requests[0].prompt, *(token.id for token in found[0]), *range(100, 160)], 9, continues=(0, 0))
    run(9)
    monkeypatch.setattr("tests.generation.test_open_sampler.STOP_TOKENS", frozenset())
    for id, request in requests.items():
        assert len(found[id]) == request.limit
        assert_as_without_a_cache(model, request, id, found[id])
