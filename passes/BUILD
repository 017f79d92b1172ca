load("//bazel:part.bzl", "cc_part")

cc_part(
    name = "passes",
    hot = True,
    deps = [
        "//base",
        "//graph",
        "//ops_info",
        "@conda//:boost",
    ],
)
