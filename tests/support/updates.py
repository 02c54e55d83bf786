"""How much of an update is left after rounding."""

import torch


def share_kept(base, exact, rounded):
    """The rounded update's component along the exact one, as a share of it. Each argument maps names to tensors."""
    names = sorted(base.keys() & exact.keys())
    start, wanted, found = (torch.cat([each[x].double().flatten() for x in names]) for each in (base, exact, rounded))
    return ((found - start) @ (wanted - start) / (wanted - start).square().sum()).item()


def nearest(weights, dtype=torch.bfloat16):
    return {name: each.to(dtype) for name, each in weights.items()}
