load("//bazel:part.bzl", "cc_part")

# Admission, the cache and the workers. It needs no gRPC, and none of the planner.
cc_part(
    name = "core",
    deps = [
        "//base",
        "//formats/io",
        "//service/api",
        "@conda//:protobuf",
    ],
)
