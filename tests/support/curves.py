"""Rendering curves.png takes three quarters of a tiny run's time, so most runs leave it blank."""

from unittest import mock


def blank_curves():
    """The product still plots its figure, and the file is still written. Only the picture in it is empty."""
    from matplotlib.figure import Figure

    save = Figure.savefig
    return mock.patch.object(Figure, "savefig", lambda _, *words, **named: save(Figure((0.1, 0.1)), *words, **named))
