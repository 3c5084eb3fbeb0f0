import os

# These tests need what `make test-isa` builds, and it names the folder.
collect_ignore_glob = [] if "ISA_BUILD" in os.environ else ["test_*.py"]
