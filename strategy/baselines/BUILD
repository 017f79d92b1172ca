load("//bazel:part.bzl", "cc_part")

# Conventional layouts, and the sweep over them.
cc_part(
    name = "baselines",
    hot = True,
    deps = [
        "//base",
        "//costmodel/step",
        "//strategy/space",
        "//strategy/trainers",
    ],
)
