"""Every private name of torch that mixprec uses. Each has a test in tests/torch_internals."""
