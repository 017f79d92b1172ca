cc_library(
    name = "solver",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    visibility = ["//:strategy_and_below"],
    deps = [
        "//base",
        "@conda//:boost",
        "@conda//:highway",
    ],
)
