# Divides a model's layers among ranks, as its policy says.

py_library(
    name = "tensor_parallel",
    srcs = glob(["**/*.py"]),
    visibility = ["//python/meshwright:__subpackages__"],
    deps = [
        "//python/meshwright/mesh",
        "//python/meshwright/policies",
    ],
)
