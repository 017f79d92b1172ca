"""Runs arithmetic and the activation after it as the one operator that a plan has for them."""

import dataclasses

from torch import fx

from shardwright._capture.ir import Op
from shardwright._runtime.op_context import Site


def fused(first: Op, activation: Op) -> Op:
    def kernel(site: Site, *inputs: fx.Node) -> fx.Node:
        after = dataclasses.replace(site, inputs=site.outputs, input_dtypes=site.output_dtypes)
        return activation.kernel(after, first.kernel(site, *inputs))

    return dataclasses.replace(first, outputs=activation.outputs, kernel=kernel)
