load("//bazel:part.bzl", "cc_part")

# Fetches a config.json from the Hugging Face hub.
cc_part(
    name = "hub",
    deps = [
        "//base",
        "//formats/io",
        "@conda//:curl",
        "@conda//:re2",
    ],
)
