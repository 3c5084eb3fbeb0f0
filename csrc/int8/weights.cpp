#include "int8/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "formats/formats.h"
#include "int8/product.h"
#include "runtime/arithmetic.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace mp {

void round_weights(const Context& context, const Array& weights, int64_t rows, int8_t* codes,
                   float* scales) {
  const int64_t depth = weights.count / rows;
  const int64_t piece = ceil_div(65536, depth);
  const Context one_thread{context.backend};
  const Coding coding(*context.backend.gemm_i8, MP_GIVEN_SCALE, 1.0F, Coding::kSigned);
  parallel_for(ceil_div(rows, piece), context.threads, [&](int64_t task) {
    Scratch scratch;
    auto* const padded = scratch.take<uint8_t>(round_up(depth, MP_INT8_GROUP));
    for (int64_t row = task * piece; row < min(rows, (task + 1) * piece); ++row) {
      char* values = advance(weights.data, row * depth * size_of(weights.type));
      const float amax = finite_amax(one_thread, {values, weights.type, depth});
      mp_round_i8_args args = coding.arguments(values, weights.type);
      args.dst = padded;
      args.rows = 1;
      args.depth = depth;
      args.scale = amax == 0.0F ? 1.0F : std::max(amax / 127.0F, 0x1p-126F);
      args.scales = scales + row;
      context.backend.round_i8(&args);
      if (std::isnan(scales[row])) std::memset(padded, 0, depth);
      std::memcpy(codes + row * depth, padded, depth);
    }
  });
}

}  // namespace mp
