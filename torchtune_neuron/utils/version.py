"""The package's version. The build reads it from here, so a checkout that is not installed knows it too."""

__version__ = "0.1.0"
