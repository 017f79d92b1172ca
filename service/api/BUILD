load("//bazel:part.bzl", "cc_part")

# The interface that local and remote calls share.
cc_part(
    name = "api",
    deps = [
        "//base",
        "//formats/io",
        "//protos:messages",
        "@conda//:openssl",
        "@conda//:protobuf",
    ],
)
