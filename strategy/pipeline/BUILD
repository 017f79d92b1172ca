load("//bazel:part.bzl", "cc_part")

# Stage partitioning and recomputation.
cc_part(
    name = "pipeline",
    hot = True,
    deps = [
        "//base",
        "//costmodel/step",
        "//passes",
        "//strategy/baselines",
        "//strategy/space",
    ],
)
