# Kills a training run again and again. The tests use its tiny model and its way to start commands.

py_library(
    name = "survival",
    srcs = glob(["*.py"]),
    visibility = ["//tests:__pkg__"],
    deps = ["//python/meshwright"],
)
