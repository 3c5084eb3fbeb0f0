"""``mixprec.compile``. Its backend is imported on first use, since that imports Dynamo."""

from mixprec._compile.forward import CompiledForward, compile, uncompile

__all__ = ["CompiledForward", "compile", "uncompile"]
