load("//bazel:part.bzl", "cc_part")

# The gRPC server.
cc_part(
    name = "server",
    deps = [
        "//base",
        "//formats/io",
        "//protos:grpc",
        "//protos:messages",
        "//service/api",
        "//service/handlers",
        "//service/server/core",
        "@conda//:grpc",
        "@conda//:prometheus",
        "@conda//:protobuf",
    ],
)
