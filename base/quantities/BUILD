load("//bazel:part.bzl", "cc_part")

# Counts, durations and prices, as people write them.
cc_part(
    name = "quantities",
    deps = [
        "//base",
        "@conda//:re2",
    ],
)
