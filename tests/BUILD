load("//bazel:part.bzl", "unity_sources")

cc_library(
    name = "support",
    testonly = True,
    srcs = unity_sources(
        name = "support",
        srcs = glob(["support/*.cc"]),
    ),
    hdrs = glob(["support/*.h"]),
    copts = ["-O1"],
    deps = [
        "//calibration",
        "//formats/import",
        "//formats/proto",
        "//service/server/core",
        "//strategy",
        "//strategy/allocation",
        "//strategy/trainer_search",
        "@conda//:gtest_main",
    ],
)

# One test for each folder. The Python tests beside them drive the binary, and run under pytest.
[
    cc_test(
        name = folder.replace("/", "_"),
        srcs = unity_sources(
            name = folder.replace("/", "_"),
            srcs = glob([folder + "/*_test.cc"]),
        ),
        copts = ["-O1"],
        data = ["//:examples"],
        deps = [":support"],
    )
    for folder in [
        "base",
        "calibration",
        "costmodel",
        "graph",
        "ops_info",
        "passes",
        "service/server",
        "strategy",
        "strategy/solver",
        "strategy/trainers",
    ]
]
