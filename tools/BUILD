exports_files(["envs/build.yml"])
