"""The differentiable operators that lie between the products of a compiled training step.

Each computes in fp32, rounds its result to `dtype`, and keeps little for its backward pass.
"""
