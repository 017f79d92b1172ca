load("//bazel:part.bzl", "cc_part")

# MindIR.
cc_part(
    name = "mindspore",
    deps = [
        "//base",
        "//formats/import/builder",
        "//graph",
        "//ops_info",
        "//protos:foreign",
        "//protos:messages",
    ],
)
