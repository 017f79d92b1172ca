load("//bazel:part.bzl", "cc_part")

# The scripts and configs of Megatron, DeepSpeed and Accelerate.
cc_part(
    name = "trainers",
    deps = [
        "//base",
        "//costmodel/profiles",
        "//formats/import/shell",
        "//formats/io",
        "//protos:messages",
        "//strategy/baselines",
        "//strategy/space",
        "@conda//:re2",
        "@conda//:yaml",
    ],
)
