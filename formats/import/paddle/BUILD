load("//bazel:part.bzl", "cc_part")

# Paddle's programs and clusters.
cc_part(
    name = "paddle",
    deps = [
        "//base",
        "//costmodel/hardware",
        "//costmodel/profiles",
        "//formats/import/builder",
        "//formats/io",
        "//ops_info",
        "//protos:foreign",
        "//protos:messages",
        "@conda//:protobuf",
    ],
)
