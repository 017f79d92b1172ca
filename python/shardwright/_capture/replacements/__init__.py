"""Puts fused operators in the place of transformers' loops and spelled-out kernels."""
