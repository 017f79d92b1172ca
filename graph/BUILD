cc_library(
    name = "graph",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:ops_info_and_below"],
    deps = [
        "//base",
        "@conda//:boost",
    ],
)
