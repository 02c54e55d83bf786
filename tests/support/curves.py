"""Rendering curves.png takes three quarters of a tiny run's time, so most runs leave it blank."""

from unittest import mock


def blank_curves():
    """Saves an empty picture as curves.png. The package still plots its figure, and the file is still written."""
    from matplotlib.figure import Figure

    save = Figure.savefig
    return mock.patch.object(Figure, "savefig", lambda _, *words, **named: save(Figure((0.1, 0.1)), *words, **named))
