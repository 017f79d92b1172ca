load("//bazel:part.bzl", "unity_sources")

# All of the fuzzer but libFuzzer, so that any build compiles it and clang-tidy sees it.
cc_library(
    name = "harness",
    testonly = True,
    srcs = unity_sources(
        name = "harness",
        srcs = glob(["*.cc"]),
    ),
    hdrs = glob(["*.h"]),
    copts = ["-O1"],
    deps = ["//service/cli"],
)

# ./dev fuzz builds and runs it.
cc_binary(
    name = "fuzzer",
    testonly = True,
    tags = ["manual"],
    deps = [
        ":harness",
        "@clang//:libfuzzer",
    ],
)
