load("//bazel:part.bzl", "cc_part")

# Cost graphs in the IOPDDL format.
cc_part(
    name = "iopddl",
    hot = True,
    deps = [
        "//base",
        "//formats/io",
        "//strategy/solver",
    ],
)
