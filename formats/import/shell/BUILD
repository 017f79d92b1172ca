load("//bazel:part.bzl", "cc_part")

# Works out which commands a shell script would run, and runs none.
cc_part(
    name = "shell",
    deps = [
        "//base",
        "//formats/io",
        "@conda//:re2",
    ],
)
