cc_library(
    name = "support",
    testonly = True,
    srcs = glob(["support/*.cc"]),
    hdrs = glob(["support/*.h"]),
    deps = [
        "//formats:convert",
        "//formats:readers",
        "//strategy",
        "@conda//:gtest_main",
    ],
)

# One test for each folder. The Python tests beside them drive the binary, and run under pytest.
[
    cc_test(
        name = folder.replace("/", "_"),
        srcs = glob([folder + "/*_test.cc"]),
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
        "strategy",
        "strategy/solver",
    ]
]

cc_test(
    name = "service_server",
    srcs = glob(["service/server/*_test.cc"]),
    copts = ["-O1"],
    deps = [
        "//service/server:core",
        "@conda//:gtest_main",
    ],
)
