"""The compiler and libraries of the conda build environment, as the repository @conda."""

def _conda_impl(ctx):
    prefix = ctx.os.environ.get("SHARDWRIGHT_BUILD_ENV")
    if not prefix:
        fail("SHARDWRIGHT_BUILD_ENV is not set: run Bazel as ./dev bazel")
    ctx.symlink(prefix + "/bin", "bin")
    ctx.symlink(prefix + "/include", "include")

    # Abseil is some 90 shared objects. Name them all, and let --as-needed keep those in use.
    names = [f.basename for f in ctx.path(prefix + "/lib").readdir()]
    absl = [
        "-l" + name.removeprefix("lib").removesuffix(".so")
        for name in sorted(names)
        if name.startswith("libabsl_") and name.endswith(".so") and "mock" not in name and "matchers" not in name
    ]

    # The prefix holds a hash of the environment file, so a new pin changes every command line.
    ctx.template("BUILD", Label("//bazel:conda.BUILD"), {"%{prefix}": prefix, "%{absl}": " ".join(absl)})

conda_repository = repository_rule(_conda_impl, environ = ["SHARDWRIGHT_BUILD_ENV"], local = True)
