load("//bazel:part.bzl", "cc_part")

cc_part(
    name = "base",
    hot = True,
    deps = [
        "@conda//:absl",
        "@conda//:boost",
        "@conda//:glog",
    ],
)
