# Pipeline parallelism: cutting a stock model into stages, and running schedules over them.

py_library(
    name = "pipeline",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = [
        "//python/meshwright/hf",
        "//python/meshwright/mesh",
    ],
)
