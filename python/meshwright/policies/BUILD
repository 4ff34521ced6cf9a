# Tables that say how a model's layers divide among tensor-parallel ranks.

py_library(
    name = "policies",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = [
        "//python/meshwright:base",
        "//python/meshwright/hf",
    ],
)
