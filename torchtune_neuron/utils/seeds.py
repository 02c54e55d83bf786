"""Derives each random seed from its purpose, so that no generator state needs saving."""

import hashlib


def derive_seed(*purpose: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(purpose).encode(), digest_size=7).digest(), "little")
