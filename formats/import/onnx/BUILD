load("//bazel:part.bzl", "cc_part")

# ONNX.
cc_part(
    name = "onnx",
    deps = [
        "//base",
        "//formats/import/builder",
        "//graph",
        "//ops_info",
        "//protos:messages",
        "@conda//:onnx",
    ],
)
