import sys

# `make test-windows` runs it.
collect_ignore = [] if sys.platform == "win32" else ["test_windows.py"]
