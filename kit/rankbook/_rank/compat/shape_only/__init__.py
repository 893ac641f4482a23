"""Tensors with a shape and no values, for a plan. Import it only where the probe "plan" holds.

A shape-only tensor is a plain CPU tensor over addresses that nothing ever writes, so the system
gives it no memory. An operator on one only has its shapes worked out, on the meta device. torch's
own fake tensors would not do: DDP's reducer cannot use them, and DTensor, the functional
collectives and transformers take other paths when they see one.

Small tensors that follow from constants alone are really computed, such as a mesh's ranks, a
sampler's indices, positions and an optimizer's count of steps. Where the code reads a value that
there is not, it gets a placeholder.
"""
