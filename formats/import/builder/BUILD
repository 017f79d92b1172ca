load("//bazel:part.bzl", "cc_part")

# Helps importers to fill in a Graph message.
cc_part(
    name = "builder",
    deps = [
        "//base",
        "//graph",
        "//protos:messages",
    ],
)
