// CUTLASS's row-major tf32 product on Hopper, behind a C function. tf32_product.py builds it as a peer.

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace cutlass::peer {

using cute::_1, cute::_2, cute::_32, cute::_128, cute::_256, cute::Shape;
using Rows = layout::RowMajor;
using Tile = Shape<_256, _128, _32>;
using Cluster = Shape<_2, _1, _1>;

// K is not contiguous in B, so CUTLASS exchanges the operands and its epilogue has to transpose.
using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, Tile, Cluster, epilogue::collective::EpilogueTileAuto,
    float, float, void, Rows, 4, float, Rows, 4, gemm::EpilogueTransposed>::CollectiveOp;
using MainLoop = gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, float, Rows, 4, float, Rows, 4, float, Tile, Cluster,
    gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>,
    gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Kernel = gemm::kernel::GemmUniversal<Shape<int, int, int>, MainLoop, Epilogue>;
using Product = gemm::device::GemmUniversalAdapter<Kernel>;

// Returns CUTLASS's status, which is 0 for success.
extern "C" int product(const float* a, const float* b, float* c, int m, int n, int k, cudaStream_t stream) {
  Product::Arguments arguments{
      gemm::GemmUniversalMode::kGemm, {m, n, k}, {a, {k, {}, 0}, b, {{}, n, 0}}, {{1.0f, 0.0f}, nullptr, {}, c, {n, {}, 0}}};
  Status status = Product::can_implement(arguments);
  return int(status == Status::kSuccess ? Product()(arguments, nullptr, stream) : status);
}

}  // namespace cutlass::peer
