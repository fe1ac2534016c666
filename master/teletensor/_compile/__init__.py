"""`tt.compile`."""

from teletensor._compile.compiled import CompiledFunction, compile

__all__ = ["CompiledFunction", "compile"]
