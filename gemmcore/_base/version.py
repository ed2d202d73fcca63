"""The release's number, which every layer and the build may read."""

__version__ = "0.1.0"
