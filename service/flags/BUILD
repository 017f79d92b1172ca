load("//bazel:part.bzl", "cc_part")

# The flags of the command line.
cc_part(
    name = "flags",
    alone = ["arguments.cc"],
    deps = [
        "//base",
        "//base/quantities",
        "//costmodel/profiles",
        "//formats/proto",
        "//graph",
        "//protos:messages",
        "//strategy/space",
        "@conda//:boost",
        "@conda//:cli11",
        "@conda//:protobuf",
    ],
)
