// One instruction set's kernels and their table. Included inside that set's namespace, after
// `kLanes`, the number of floats in one of its vectors.

namespace {
// clang-format off
#include "cc/kernels/loops.inc"
#include "cc/kernels/flat.inc"
#include "cc/kernels/update.inc"
#include "cc/kernels/loss.inc"
#include "cc/kernels/layers.inc"
#include "cc/kernels/tiles.inc"
#include "cc/kernels/product.inc"
#include "cc/kernels/attention.inc"
// clang-format on
}  // namespace

constinit const CpuKernels kKernels = {
    {
        .accumulate = Accumulate,
        .round = Round,
        .reduce = Reduce,
        .sum_squares = SumSquares,
        .adam = Update<AdamRule>,
        .sgd = Update<SgdRule<false>>,
        .sgd_momentum = Update<SgdRule<true>>,
        .lamb_measure = Update<LambRule<false>>,
        .lamb_apply = Update<LambRule<true>>,
        .loss_statistics = LossStatistics,
        .loss_gradient = WriteLossGradient,
        .activation = Activate,
        .rotary = Rotary,
    },
    ApplyDropout,
    CopyAside,
    RmsNorm,
    Product,
    Attention,
};
