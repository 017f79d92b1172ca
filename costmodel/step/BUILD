load("//bazel:part.bzl", "cc_part")

# The time and the memory of a whole step: the evaluator.
cc_part(
    name = "step",
    hot = True,
    deps = [
        "//base",
        "//costmodel/collectives",
        "//costmodel/hardware",
        "//costmodel/kernels",
        "//graph",
        "//ops_info",
        "//passes",
    ],
)
