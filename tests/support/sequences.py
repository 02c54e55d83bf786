"""Random token sequences, and a reference loss that runs them one at a time."""

from types import SimpleNamespace

import numpy as np
import torch

from torchtune_neuron.data import Sample, TokenSequence


def random_samples(seed, count=7, longest=40, vocabulary=300):
    """Returns samples with duplicates, prefixes of other samples, partial overlaps, and some that share nothing."""
    draw, made = np.random.RandomState(seed), []
    for _ in range(count):
        fresh = draw.randint(vocabulary, size=draw.randint(2, longest))
        earlier = made[draw.randint(len(made))] if made else fresh
        part = earlier[: draw.randint(2, len(earlier) + 1)]
        made.append([fresh, earlier, part, np.r_[part, fresh][:longest]][draw.randint(4)])
    samples = []
    for index, tokens in enumerate(made):
        weights = (draw.rand(len(tokens)) < draw.rand()) * draw.choice([1.0, 0.5])
        weights[0], weights[draw.randint(1, len(tokens))] = 0, 1
        samples.append(Sample([TokenSequence(tokens, weights.astype(np.float32))], index))
    return samples


def summed_loss(logits_of, samples, device="cpu"):
    total = 0
    for sequence in (member for sample in samples for member in sample.sequences):
        ids = torch.tensor(np.array(sequence.tokens), device=device).long()
        losses = torch.nn.functional.cross_entropy(logits_of(ids[None])[0, :-1].float(), ids[1:], reduction="none")
        total = total + (losses * torch.tensor(sequence.weights[1:], device=device)).sum()
    return total


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}


def prepared(**settings):
    from tests.support.running import overrides
    from torchtune_neuron.config import DistributedConfig, load_config
    from torchtune_neuron.job.job import prepare

    job, data, batches = prepare(load_config(DistributedConfig, None, overrides(settings)), rows="chats or pairs")
    return SimpleNamespace(**vars(job), data=data, batches=batches)
