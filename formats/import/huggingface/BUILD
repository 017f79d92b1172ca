load("//bazel:part.bzl", "cc_part")

# config.json.
cc_part(
    name = "huggingface",
    deps = [
        "//base",
        "//formats/import/builder",
        "//protos:messages",
        "@conda//:protobuf",
    ],
)
