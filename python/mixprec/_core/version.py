"""The installed version of mixprec."""

from importlib import metadata

try:
    VERSION = metadata.version("mixprec")
except metadata.PackageNotFoundError:  # A source tree that was built in place.
    VERSION = "unknown"
