"""A C++ toolchain over the headers, libraries and linker of the conda build environment."""

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")

def conda_toolchain(name, prefix, compiler, flags = [], driver = None, driver_flags = [], includes = []):
    """Declares the toolchain `name`.

    Args:
      name: Of the toolchain.
      prefix: Of the build environment.
      compiler: "gcc" or "clang".
      flags: For compiling.
      driver: The program that compiles and links, if it is not the environment's g++.
      driver_flags: For compiling and for linking.
      includes: The folders of the driver's own headers.
    """
    tool = prefix + "/bin/x86_64-conda-linux-gnu-"
    native.filegroup(name = "nothing")
    cc_toolchain_config(
        name = compiler + "_config",
        abi_libc_version = "local",
        abi_version = "local",
        # The prebuilt Abseil is an NDEBUG build, and its headers must agree with it.
        compile_flags = driver_flags + ["-isystem", prefix + "/include", "-Wall", "-Wno-sign-compare"] + flags + ["-DNDEBUG"] + select({
            Label(":with_precompiled"): ["-include", "precompiled.h"],
            "//conditions:default": [],
        }),
        compiler = compiler,
        cpu = "k8",
        cxx_builtin_include_directories = [prefix] + includes,
        cxx_flags = ["-std=c++20"],
        dbg_compile_flags = ["-g"],
        host_system_name = "local",
        link_flags = driver_flags + [
            "-B" + prefix + "/bin",
            "-fuse-ld=lld",
            "-L" + prefix + "/lib",
            "-Wl,-rpath," + prefix + "/lib",
            "-Wl,--as-needed",
            "-Wl,--allow-shlib-undefined",
            "-pthread",
        ],
        opt_compile_flags = ["-O2"],
        supports_start_end_lib = True,
        target_libc = "glibc",
        target_system_name = "local",
        tool_paths = {each: tool + each for each in "ar cpp gcov ld nm objcopy objdump strip".split(" ")} | {
            "dwp": "/bin/false",
            "gcc": driver or tool + "g++",
            "llvm-cov": "/bin/false",
        },
        toolchain_identifier = "conda",
    )
    native.cc_toolchain(
        name = compiler,
        all_files = ":nothing",
        compiler_files = select({
            Label(":with_prelude"): Label(":sanitizer_prelude.h"),
            "//conditions:default": ":nothing",
        }),
        dwp_files = ":nothing",
        linker_files = ":nothing",
        objcopy_files = ":nothing",
        strip_files = ":nothing",
        toolchain_config = ":" + compiler + "_config",
    )
    native.toolchain(
        name = name,
        toolchain = ":" + compiler,
        toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
    )
