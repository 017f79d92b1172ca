cc_library(
    name = "passes",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:costmodel_and_below"],
    deps = [
        "//base",
        "//graph",
        "//ops_info",
        "@conda//:boost",
    ],
)
