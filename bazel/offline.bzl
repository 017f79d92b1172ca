"""Stand-ins for the repositories that Bazel 7 would download though a C++ build needs only their names."""

def _files_impl(ctx):
    for path, text in ctx.attr.files.items():
        ctx.file(path, text)

_files = repository_rule(_files_impl, attrs = {"files": attr.string_dict()})

def _native_rules(package, rules):
    macros = ["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(rule) for rule in rules]
    return {package + "/BUILD": "", package + "/defs.bzl": "".join(macros)}

# buildifier: disable=unnamed-macro
def offline_repositories():
    """Declares rules_cc, rules_python and bazel_skylib."""
    _files(
        name = "rules_cc",
        files = _native_rules("cc", ["cc_binary", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"]),
    )
    _files(name = "rules_python", files = _native_rules("python", ["py_binary", "py_library", "py_test"]))
    _files(
        name = "bazel_skylib",
        files = {"BUILD": "", "bzl_library.bzl": "def bzl_library(name, **kwargs):\n    native.filegroup(name = name)\n"},
    )
