load("//bazel:part.bzl", "cc_part")

# From a plan to what other programs read.
cc_part(
    name = "export",
    deps = [
        "//base",
        "//costmodel/step",
        "//formats/import/huggingface",
        "//formats/import/onnx",
        "//formats/io",
        "//formats/proto",
        "//formats/text",
        "//graph",
        "//ops_info",
        "//passes",
        "//protos:messages",
        "//strategy/baselines",
        "//strategy/space",
        "//strategy/trainers",
        "@conda//:boost",
        "@conda//:protobuf",
    ],
)
