load("//bazel:part.bzl", "cc_part")

# Tells a file's format, and reads it.
cc_part(
    name = "import",
    deps = [
        "//base",
        "//base/quantities",
        "//costmodel/profiles",
        "//formats/import/hub",
        "//formats/import/huggingface",
        "//formats/import/mindspore",
        "//formats/import/onnx",
        "//formats/import/paddle",
        "//formats/io",
        "//formats/proto",
        "//protos:messages",
        "@conda//:protobuf",
        "@conda//:re2",
    ],
)
