load("//bazel:part.bzl", "cc_part")

cc_part(
    name = "calibration",
    deps = [
        "//base",
        "//costmodel/collectives",
        "//costmodel/profiles",
        "//costmodel/step",
        "//strategy/baselines",
        "//strategy/space",
        "@conda//:eigen",
    ],
)
