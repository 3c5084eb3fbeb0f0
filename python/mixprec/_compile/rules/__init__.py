"""The work for each call that a program can run.

A rule takes a `Site` and then torch's own arguments. It raises `Unsupported` to leave the call.
"""

from mixprec._compile.rules import attention, layers, pointwise, rows

POINTWISE = pointwise.RULES
# A program is worth starting for these.
HEAVY = layers.RULES | rows.RULES | attention.RULES
