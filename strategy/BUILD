cc_library(
    name = "strategy",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:formats_and_below"],
    deps = [
        "//base",
        "//costmodel",
        "//graph",
        "//ops_info",
        "//passes",
        "//strategy/solver",
    ],
)
