#include "gemm/product.h"

#include "base/cpu.h"
#include "gemm/gemv.h"
#include "gemm/plan.h"
#include "gemm/rounds.h"
#include "gemm/trace.h"

namespace mp {
namespace {

// With K = 0 only the bias is left.
void store_zeros(const Backend& backend, const Product& product) {
  static constexpr int64_t kRun = 256;
  static constexpr float kZeros[kRun] = {};
  for (int64_t batch = 0; batch < product.batch; ++batch) {
    for (int64_t col = 0; col < product.n; col += kRun) {
      product.out.store(backend, {batch, 0, product.m, col, min(kRun, product.n - col)}, kZeros, 0);
    }
  }
}

Problem problem_of(const Context& context, const Product& product, const Tile& region,
                   int64_t batches) {
  return {batches,
          region.rows,
          region.cols,
          product.k,
          product.a,
          product.b,
          product.coding != nullptr,
          context.exact,
          context.threads,
          this_cpu().l2_bytes,
          product.rotates()};
}

void run(const Context& context, const Plan& plan, const Product& given, Tile region,
         int64_t batches) {
  const TransposingSink crossed(given.out);
  const Product product =
      plan.swaps ? Product{given.b, given.a, crossed, given.batch, given.n, given.m, given.k}
                 : given;
  if (plan.swaps) region = {region.batch, region.col, region.cols, region.row, region.rows};
  int64_t redone = 0;
  if (plan.route.unit == Unit::kGemv) {
    run_gemv(context.backend, plan, product, region, batches);
  } else {
    redone = run_rounds(context.backend, plan, product, region, batches);
  }
  if (context.traces == nullptr) return;
  const double share =
      static_cast<double>(redone) / static_cast<double>(batches * region.rows * region.cols);
  context.traces->push_back(trace_product(context.backend, given, plan, share));
}

}  // namespace

void multiply(const Context& context, const Product& product) {
  if (product.batch * product.m * product.n == 0) return;
  if (product.k == 0) return store_zeros(context.backend, product);
  const Tile whole{0, 0, product.m, 0, product.n};
  run(context, plan_for(context.backend, problem_of(context, product, whole, product.batch)),
      product, whole, product.batch);
}

void multiply_tile(const Context& context, const Product& product, const Tile& tile) {
  Problem problem = problem_of(context, product, tile, 1);
  problem.threads = 1;
  run(context, make_plan(context.backend, problem), product, tile, 1);
}

}  // namespace mp
