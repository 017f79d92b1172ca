load("//bazel:part.bzl", "cc_part")

# The time of a kernel, and an operator's CompOpCost.
cc_part(
    name = "kernels",
    hot = True,
    deps = [
        "//base",
        "//costmodel/collectives",
        "//costmodel/hardware",
        "//ops_info",
    ],
)
