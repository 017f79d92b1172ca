package(default_visibility = ["//:service_and_below"])

cc_library(
    name = "temporary_file",
    srcs = ["temporary_file.cc"],
    hdrs = ["temporary_file.h"],
    deps = ["//base"],
)

cc_library(
    name = "files",
    srcs = [
        "byte_stream.cc",
        "csv.cc",
        "file.cc",
        "json.cc",
        "json_writer.cc",
    ],
    hdrs = [
        "byte_stream.h",
        "csv.h",
        "file.h",
        "json.h",
    ],
    implementation_deps = [":temporary_file"],
    deps = [
        "//base",
        "@conda//:boost",
        "@conda//:protobuf",
        "@conda//:simdjson",
        "@conda//:zlib",
    ],
)

# The jobs of a batch.
cc_library(
    name = "jobs",
    srcs = ["jobs.cc"],
    hdrs = ["jobs.h"],
    deps = [":files"],
)

# The solver's problems, in and out.
cc_library(
    name = "iopddl",
    srcs = glob(["iopddl/*.cc"]),
    hdrs = glob(["iopddl/*.h"]),
    deps = [
        ":files",
        "//strategy/solver",
    ],
)

# From what users have on disk to the protos.
cc_library(
    name = "readers",
    srcs = [
        "graph_builder.cc",
        "readers.cc",
    ] + glob([
        "huggingface/*.cc",
        "measured/*.cc",
        "mindspore/*.cc",
        "onnx/*.cc",
        "paddle/*.cc",
    ]),
    hdrs = [
        "fields.h",
        "graph_builder.h",
        "graph_writer.h",
        "readers.h",
        "version.h",
    ] + glob([
        "huggingface/*.h",
        "measured/*.h",
        "mindspore/*.h",
        "onnx/*.h",
        "paddle/*.h",
    ]),
    deps = [
        ":files",
        "//costmodel",
        "//ops_info",
        "//protos:foreign",
        "//protos:messages",
        "@conda//:onnx",
    ],
)

# Between the protos and the planner's own types.
cc_library(
    name = "convert",
    srcs = glob(["convert/*.cc"]),
    hdrs = glob(["convert/*.h"]) + [
        "fields.h",
        "version.h",
    ],
    deps = [
        "//calibration",
        "//protos:messages",
        "//strategy",
    ],
)

# From a plan to what other programs read.
cc_library(
    name = "export",
    srcs = glob(["export/*.cc"]),
    hdrs = glob(["export/*.h"]),
    deps = [
        ":convert",
        ":readers",
    ],
)

# The graph that a plan carries.
cc_library(
    name = "packed_graph",
    srcs = ["packed_graph.cc"],
    hdrs = ["packed_graph.h"],
    deps = [":readers"],
)

# From the protos to text for people.
cc_library(
    name = "text",
    srcs = glob(["text/*.cc"]),
    hdrs = glob(["text/*.h"]),
    visibility = ["//:formats_and_below"],
    deps = [
        "//base",
        "//protos:messages",
    ],
)
