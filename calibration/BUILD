cc_library(
    name = "calibration",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//:formats_and_below"],
    deps = [
        "//base",
        "//costmodel",
        "//strategy",
        "@conda//:boost",
    ],
)
