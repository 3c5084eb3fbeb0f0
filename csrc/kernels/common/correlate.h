// The `correlate` entry. Lanes are positions, so no number of filters wastes any.
#pragma once

#include "kernels/common/microkernel.h"

namespace mp {
namespace {

template <int64_t Filters, int64_t Vectors>
MP_INLINE void correlate_tile(const mp_correlate_args& args, int64_t first, int64_t position) {
  const int64_t filter_step = args.weights.transposed != 0 ? 1 : args.weights.stride;
  const int64_t k_step = args.weights.transposed != 0 ? args.weights.stride : 1;
  const float* weights = static_cast<const float*>(args.weights.data) + first * filter_step;
  const float* const input = args.input + position;
  F32 sums[Filters][Vectors] = {};
  for (int64_t k = 0; k < args.weights.depth; ++k, weights += k_step) {
    U32 values[Vectors];
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v)
      values[v] = load<U32>(input + args.offsets[k] + v * kLanes);
    MP_UNROLL
    for (int64_t filter = 0; filter < Filters; ++filter) {
      const U32 weight = splat<U32>(load<uint32_t>(weights + filter * filter_step));
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) {
        sums[filter][v] = FmaUnit::step(sums[filter][v], weight, values[v]);
      }
    }
  }
  MP_UNROLL
  for (int64_t filter = 0; filter < Filters; ++filter) {
    float* const to = args.sums + (first + filter) * args.sums_stride + position;
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) store(to + v * kLanes, sums[filter][v]);
  }
}

// The last tile of the filters overlaps the one before it, so there is no ragged end.
template <int64_t Filters, int64_t Vectors>
void correlate_from(const mp_correlate_args args, int64_t position) {
  if constexpr (Filters > 1) {
    if (args.weights.rows < Filters) return correlate_from<Filters / 2, Vectors>(args, position);
  }
  for (; position + Vectors * kLanes <= args.positions; position += Vectors * kLanes) {
    for (int64_t next = 0; next < args.weights.rows; next += Filters) {
      correlate_tile<Filters, Vectors>(args, min(next, args.weights.rows - Filters), position);
    }
  }
  if constexpr (Vectors > 1) correlate_from<Filters, Vectors - 1>(args, position);
}

inline void correlate(const mp_correlate_args* args) { correlate_from<4, 3>(*args, 0); }

}  // namespace
}  // namespace mp
