exports_files([
    "common_headers.h",
    "parser_sanitizers.flags",
    "sanitizer_prelude.h",
])

config_setting(
    name = "with_precompiled",
    define_values = {"prelude": "precompiled"},
    visibility = ["//visibility:public"],
)

config_setting(
    name = "with_prelude",
    define_values = {"prelude": "sanitizer"},
    visibility = ["//visibility:public"],
)

config_setting(
    name = "without_unity",
    define_values = {"unity": "off"},
    visibility = ["//visibility:public"],
)
