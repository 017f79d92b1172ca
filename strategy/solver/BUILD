load("//bazel:part.bzl", "cc_part")

# Minimises a cost graph under a memory limit. It knows nothing of tensors.
cc_part(
    name = "solver",
    alone = [
        "min_plus.cc",
        "portfolio/lanes.cc",
        "portfolio/message_passing.cc",
        "table_sums.cc",
    ],
    files = "**/*",
    hot = True,
    units = 2,
    deps = [
        "//base",
        "@conda//:boost",
        "@conda//:highway",
    ],
)
