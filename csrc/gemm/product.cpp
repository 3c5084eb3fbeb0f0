#include "gemm/product.h"

#include <algorithm>
#include <atomic>

#include "gemm/blocked.h"
#include "gemm/gemv.h"
#include "gemm/matrix.h"
#include "gemm/partition.h"
#include "gemm/recompute.h"
#include "gemm/trace.h"
#include "runtime/arithmetic.h"
#include "runtime/threads.h"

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

// Each thread sums a part of K. The parts are added in order, and guarded as one.
int64_t multiply_split(const Context& context, const Route& route, const Product& product,
                       int64_t max_parts) {
  const int64_t depth = round_up(ceil_div(product.k, max_parts), block_depth(route, product.k));
  const int64_t parts = ceil_div(product.k, depth);
  const int64_t stride = round_up(product.n, 16);
  const int64_t area = product.m * stride;
  const Tile whole{0, 0, product.m, 0, product.n};
  Scratch scratch;
  auto* sums = scratch.take_zeroed<float>(parts * area);
  std::vector<Guard> guards;
  for (int64_t part = 0; part < parts; ++part) {
    guards.emplace_back(route.unit, product.out, product.m, product.n, scratch).begin(whole);
  }
  parallel_for(parts, context.threads, [&](int64_t part) {
    const MatrixSink out({sums + part * area, MP_F32}, stride);
    multiply_part(context.backend, route,
                  {product.a, product.b, out, 1, product.m, product.n, product.k}, part * depth,
                  min((part + 1) * depth, product.k), guards[part]);
  });
  for (int64_t part = 1; part < parts; ++part) {
    std::transform(sums, sums + area, sums + part * area, sums, std::plus<>());
    guards[0].merge(guards[part]);
  }
  guards[0].forget_sums();
  guards[0].measure(context.backend, whole, sums, stride);
  const Rejected rejected = guards[0].rejected();
  if (rejected.whole) {
    multiply_split(context, fma_route(context.backend), product, max_parts);
    return product.m * product.n;
  }
  product.out.store(context.backend, whole, sums, stride);
  return redo_lines(product, whole, rejected, [&](const Product& lines, const Tile&) {
    multiply_split(context, fma_route(context.backend), lines, max_parts);
  });
}

int64_t multiply_blocked(const Context& context, const Route& route, const Product& product) {
  const Partition shares = partition({product.batch, product.m, product.n, product.k},
                                     route.kernel->mr, route.kernel->nr, context.threads, true);
  if (shares.k_parts > 1) return multiply_split(context, route, product, shares.k_parts);
  std::atomic<int64_t> redone{0};
  parallel_for(shares.tiles(), context.threads, [&](int64_t index) {
    redone += multiply_region(context.backend, route, product, shares.tile(index));
  });
  return redone;
}

}  // namespace

void multiply(const Context& context, const Product& product) {
  const int64_t outputs = product.batch * product.m * product.n;
  if (outputs == 0) return;
  if (product.k == 0) return store_zeros(context.backend, product);

  if (product.a.transposed && product.b.transposed && product.n < min(product.m, 64) &&
      product.k > 8 * product.m) {
    // A narrow weight gradient. Packing a transposed B is a plain copy, while a transposed A needs
    // shuffles, so the operands swap sides to make the larger one B.
    const TransposingSink out(product.out);
    return multiply(context,
                    {product.b, product.a, out, product.batch, product.n, product.m, product.k});
  }

  const Route route = choose_route(context.backend, product, context.exact);
  int64_t redone = 0;
  if (route.unit == Unit::kGemv) {
    multiply_gemv(context, product);
  } else {
    redone = multiply_blocked(context, route, product);
  }
  if (context.traces != nullptr) {
    const auto share = static_cast<double>(min(redone, outputs)) / static_cast<double>(outputs);
    context.traces->push_back(trace_product(context.backend, product, route, share));
  }
}

}  // namespace mp
