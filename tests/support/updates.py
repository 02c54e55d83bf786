"""How much of an update is left after rounding."""

import torch


def share_kept(base, exact, rounded):
    """Returns the fraction of the exact update that the rounded one keeps. Each argument maps names to tensors."""
    names = sorted(base.keys() & exact.keys())
    start, wanted, found = (
        torch.cat([weights[x].double().flatten() for x in names]) for weights in (base, exact, rounded)
    )
    return ((found - start) @ (wanted - start) / (wanted - start).square().sum()).item()


def nearest(weights, dtype=torch.bfloat16):
    return {name: weight.to(dtype) for name, weight in weights.items()}
