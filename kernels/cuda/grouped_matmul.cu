// The grouped matmul: each block finds its tile, and runs CUTLASS's main loop and epilogue on it.
// CUTLASS's own GemmGrouped has the same two parts, but needs a further launch to write its table
// of problems, and reads out of bounds for the weight gradient of an expert with no rows.
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>

#include <type_traits>

#include "kernels/cuda/grouped_tiles.cuh"

namespace zerotrain {
namespace cuda {

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <class Element, GroupedForm Form>
struct GroupedGemm {
  using Left = std::conditional_t<Form == GroupedForm::kWeightGradient, ColumnMajor, RowMajor>;
  using Right = std::conditional_t<Form == GroupedForm::kOutIn, ColumnMajor, RowMajor>;
  using Output =
      cutlass::epilogue::thread::LinearCombination<Element, kGroupedAlignment, float, float>;
  // Three stages take 48 KiB of shared memory, so two blocks fit on capabilities 8.6 and 8.9 too.
  using Parts = cutlass::gemm::kernel::DefaultGemm<
      Element, Left, kGroupedAlignment, Element, Right, kGroupedAlignment, Element, RowMajor, float,
      cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
      GemmShape<kGroupedTile, kGroupedTile, kGroupedStep>, GemmShape<64, 64, kGroupedStep>,
      GemmShape<16, 8, 16>, Output, cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>,
      /*Stages=*/3, /*SplitKSerial=*/false, cutlass::arch::OpMultiplyAdd>;
  using Mma = typename Parts::Mma;
  using Epilogue = typename Parts::Epilogue;
  using SharedStorage = typename Parts::GemmKernel::SharedStorage;

  static constexpr int kThreads = Parts::GemmKernel::kThreadCount;
  static constexpr int kTerms = Form == GroupedForm::kWeightGradient ? 1 : 2;
};

template <class Element, GroupedForm Form>
__global__ void __launch_bounds__(GroupedGemm<Element, Form>::kThreads, 2)
    grouped_matmul_kernel(const GroupedMatmul given) {
  using Gemm = GroupedGemm<Element, Form>;
  using Mma = typename Gemm::Mma;
  using OutputIterator = typename Gemm::Epilogue::OutputTileIterator;
  // CUTLASS's storage has constructors, which a shared variable may not have.
  __shared__ __align__(128) char bytes[sizeof(typename Gemm::SharedStorage)];
  auto& shared = *reinterpret_cast<typename Gemm::SharedStorage*>(bytes);

  GroupedMatmul op = given;
  op.form = Form;
  const GroupedTile tile(op, blockIdx.x);
  if (tile.is_idle()) return;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = cutlass::canonical_warp_idx_sync();
  const int lane = thread % kWarp;

  typename Mma::FragmentC sums;
  sums.clear();
#pragma unroll 1
  for (int term = 0; term < Gemm::kTerms; ++term) {
    const TileOperands in = term == 0 ? tile.operands(op.term) : tile.operands(op.low_rank);
    if (in.depth == 0) break;
    const typename Mma::IteratorA left(typename Gemm::Left(in.left_stride),
                                       reinterpret_cast<Element*>(in.left), {tile.rows(), in.depth},
                                       thread, {tile.first_row(), 0});
    const typename Mma::IteratorB right(
        typename Gemm::Right(in.right_stride), reinterpret_cast<Element*>(in.right),
        {in.depth, tile.columns()}, thread, {0, tile.first_column()});
    // The main loop ends with a barrier, after which the shared memory is free again.
    Mma(shared.main_loop, thread, warp, lane)((in.depth + kGroupedStep - 1) / kGroupedStep, sums,
                                              left, right, sums);
  }

  const typename OutputIterator::Params stride{RowMajor(tile.columns())};
  const OutputIterator out(stride, reinterpret_cast<Element*>(tile.out()),
                           {tile.rows(), tile.columns()}, thread,
                           {tile.first_row(), tile.first_column()});
  const typename Gemm::Output::Params factors(/*alpha=*/1, /*beta=*/op.adds ? 1 : 0);
  typename Gemm::Epilogue epilogue(shared.epilogue, thread, warp, lane);
  epilogue(typename Gemm::Output(factors), out, sums, out);
}

template <class Element, GroupedForm Form>
void launch_in_form(const GroupedMatmul& op) {
  launch(grouped_matmul_kernel<Element, Form>, blocks_for(op), GroupedGemm<Element, Form>::kThreads,
         op);
}

template <class Element>
void launch_in_type(const GroupedMatmul& op) {
  if (op.form == GroupedForm::kOutIn) return launch_in_form<Element, GroupedForm::kOutIn>(op);
  if (op.form == GroupedForm::kInOut) return launch_in_form<Element, GroupedForm::kInOut>(op);
  launch_in_form<Element, GroupedForm::kWeightGradient>(op);
}

}  // namespace cuda

bool has_cutlass() { return true; }

void cutlass_grouped_matmul(const GroupedMatmul& op) {
  op.out.dtype == DType::kBf16 ? cuda::launch_in_type<cutlass::bfloat16_t>(op)
                               : cuda::launch_in_type<cutlass::half_t>(op);
}

}  // namespace zerotrain
