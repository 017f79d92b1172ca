load("//bazel:part.bzl", "cc_part")

# From one mesh to a cost graph, and from the solver's answer to a sharding.
cc_part(
    name = "intra_op",
    hot = True,
    deps = [
        "//base",
        "//costmodel/collectives",
        "//costmodel/kernels",
        "//costmodel/step",
        "//passes",
        "//strategy/baselines",
        "//strategy/pipeline",
        "//strategy/solver",
        "//strategy/space",
    ],
)
