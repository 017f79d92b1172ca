load("//bazel:part.bzl", "cc_part")

cc_part(
    name = "graph",
    hot = True,
    deps = [
        "//base",
        "@conda//:boost",
    ],
)
