package(default_visibility = ["//:service_and_below"])

cc_library(
    name = "files",
    srcs = [
        "file.cc",
        "json.cc",
    ],
    hdrs = [
        "file.h",
        "json.h",
    ],
    deps = [
        "//base",
        "@conda//:boost",
        "@conda//:protobuf",
        "@conda//:simdjson",
    ],
)

# From what users have on disk to the protos.
cc_library(
    name = "readers",
    srcs = ["readers.cc"] + glob([
        "huggingface/*.cc",
        "onnx/*.cc",
    ]),
    hdrs = [
        "graph_writer.h",
        "readers.h",
        "version.h",
    ] + glob([
        "huggingface/*.h",
        "onnx/*.h",
    ]),
    deps = [
        ":files",
        "//ops_info",
        "//protos:messages",
        "@conda//:onnx",
    ],
)

# Between the protos and the planner's own types.
cc_library(
    name = "convert",
    srcs = glob(["convert/*.cc"]),
    hdrs = glob(["convert/*.h"]) + ["version.h"],
    deps = [
        "//protos:messages",
        "//strategy",
    ],
)

# From the protos to text for people.
cc_library(
    name = "text",
    srcs = glob(["text/*.cc"]),
    hdrs = glob(["text/*.h"]),
    deps = [
        "//base",
        "//protos:messages",
    ],
)
