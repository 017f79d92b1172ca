load("//bazel:part.bzl", "cc_part")

# Files, JSON and CSV.
cc_part(
    name = "io",
    hot = True,
    deps = [
        "//base",
        "@conda//:boost",
        "@conda//:openssl",
        "@conda//:protobuf",
        "@conda//:re2",
        "@conda//:zlib",
    ],
)
