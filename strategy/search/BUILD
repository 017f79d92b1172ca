load("//bazel:part.bzl", "cc_part")

# Which parallel configurations to search, and how the search stands.
cc_part(
    name = "search",
    hot = True,
    deps = [
        "//base",
        "//costmodel/collectives",
        "//costmodel/kernels",
        "//ops_info",
        "//strategy/baselines",
        "//strategy/intra_op",
        "//strategy/pipeline",
        "//strategy/space",
        "@conda//:boost",
    ],
)
