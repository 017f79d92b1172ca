load("//bazel:part.bzl", "cc_part")

# What Megatron and torchtitan can run.
cc_part(
    name = "trainers",
    hot = True,
    deps = [
        "//base",
        "//costmodel/step",
        "//passes",
        "//strategy/space",
    ],
)
