"""Mixers that see earlier tokens through a recurrent state: short convolutions and the gated delta rule."""
