"""Turns loops of expressions into CUDA kernels. Nothing here needs a GPU until the launch.

`geometry` chooses which thread does what, `elementwise` and `reduction` write that as CUDA, and
`launches` starts it. Sizes, strides and a client's numbers are arguments of a kernel and never
part of its source. So one kernel serves many shapes, and no text from the wire is compiled.
"""
