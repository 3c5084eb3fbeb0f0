// A product as the engine sees it: out(m, n) = sum over k of a(m, k) * b(n, k), for each batch
// entry.
#pragma once

#include "backends/context.h"
#include "gemm/sink.h"
#include "gemm/source.h"

namespace mp {

// How rows become the integers that meet int8 weights.
struct Coding {
  enum class Rule : uint8_t {
    kDynamic,  // `round_i16`
    kPerRow,   // `round_i8`, with a scale for each row
    kGiven,    // `round_i8`, with `scale` and `zero`
    kImage,    // they are patches of codes, from `round_image`
    kRotated,  // `rotate`, for B's floats too, with a scale for each MP_ROTATED_DEPTH of K
  };

  Rule rule;
  float scale = 1.0F;
  int32_t zero = 0;  // the signed code that stands for 0, also in rows that are codes already

  // Short of the rows and their destination.
  [[nodiscard]] mp_round_i8_args arguments() const {
    mp_round_i8_args args{};
    args.rule = rule == Rule::kGiven ? MP_GIVEN_SCALE : MP_ROW_SCALE;
    args.scale = scale;
    args.zero = zero;
    args.least = -128;
    return args;
  }
};

struct Product {
  const Source& a;
  const Source& b;
  const Sink& out;
  int64_t batch, m, n, k;
  // If given, B is int8, and the sums are exact integers. The few float steps after them have a
  // fixed order, so the bits then depend on neither backend, threads nor batch. Only rotated
  // sources may be transposed, and the sink may have no scale.
  const Coding* coding = nullptr;

  [[nodiscard]] bool rotates() const {
    return coding != nullptr && coding->rule == Coding::Rule::kRotated;
  }
};

void multiply(const Context& context, const Product& product);

// Only that part of the output, on this thread.
void multiply_tile(const Context& context, const Product& product, const Tile& tile);

}  // namespace mp
