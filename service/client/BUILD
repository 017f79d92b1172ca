load("//bazel:part.bzl", "cc_part")

# Calls a server.
cc_part(
    name = "client",
    deps = [
        "//base",
        "//formats/io",
        "//formats/text",
        "//protos:service",
        "//service/api",
        "//service/flags",
        "@conda//:grpc",
    ],
)
