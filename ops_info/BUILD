cc_library(
    name = "ops_info",
    srcs = glob([
        "*.cc",
        "families/*",
    ]),
    hdrs = glob(["*.h"]),
    visibility = ["//:passes_and_below"],
    deps = [
        "//base",
        "//graph",
    ],
)
