load("//bazel:part.bzl", "cc_part")

cc_part(
    name = "ops_info",
    files = "**/*",
    hot = True,
    units = 2,
    deps = [
        "//base",
        "//graph",
    ],
)
