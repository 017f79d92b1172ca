exports_files([
    "common_headers.h",
    "parser_sanitizers.flags",
    "sanitizer_prelude.h",
])

[
    config_setting(
        name = name,
        define_values = values,
        visibility = ["//visibility:public"],
    )
    for name, values in {
        "with_precompiled": {"prelude": "precompiled"},
        "with_prelude": {"prelude": "sanitizer"},
        "without_unity": {"unity": "off"},
    }.items()
]
