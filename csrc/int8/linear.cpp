#include "int8/linear.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "formats/formats.h"
#include "int8/rows.h"
#include "runtime/arithmetic.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace mp {
namespace {

constexpr int64_t kMaxGemvRows = 4;  // the limit of mp_few_rows_i8_args

// Fills in the input's side of the GEMV kernel's arguments.
mp_few_rows_i8_args gemv_arguments(const RoundedRows& rounded, const Coding& coding, int64_t rows,
                                   int64_t depth, Scratch& scratch) {
  const int flip = coding.is_unsigned() ? 0 : 128;
  const int zero = coding.zero + flip;
  const int64_t span = coding.span();
  auto* const x = scratch.take_zeroed<int16_t>(rows * rounded.stride);
  auto* const multipliers = scratch.take_zeroed<int16_t>(rows * rounded.stride / 2);
  auto* const totals = scratch.take_zeroed<int32_t>(ceil_div(depth, span) * rows);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < depth; k += MP_INT8_GROUP) {
      const int64_t at = row * rounded.stride + k;
      const auto multiplier = static_cast<int16_t>(
          coding.is_grouped() ? rounded.multipliers[row * rounded.groups + k / MP_INT8_GROUP] : 1);
      int16_t values[MP_INT8_GROUP];
      for (int64_t i = 0; i < MP_INT8_GROUP; ++i) {
        values[i] = static_cast<int16_t>(((rounded.codes[at + i] ^ flip) - zero) * multiplier);
      }
      std::memcpy(x + at, values, sizeof(values));
      std::fill_n(multipliers + at / 2, MP_INT8_GROUP / 2, multiplier);
      totals[k / span * rows + row] += std::accumulate(values, values + MP_INT8_GROUP, 0);
    }
  }
  mp_few_rows_i8_args args{};
  args.x = x;
  args.rows = rows;
  args.depth = args.weights_stride = depth;
  args.span = span;
  args.x_stride = rounded.stride;
  if (coding.rule != MP_GIVEN_SCALE) args.codes = reinterpret_cast<const int8_t*>(rounded.codes);
  args.multipliers = multipliers;
  args.totals = totals;
  return args;
}

// The float steps are those of finish_i8, in its order.
void multiply_gemv(const Context& context, const RowSource& source, const Coding& coding,
                   int64_t rows, const Int8Layer& layer, const Int8Output& output) {
  constexpr int64_t kMaxChannels = 256;
  constexpr int64_t kMinTaskBytes = 32768;  // a few microseconds of reading, like waking a thread
  const int64_t spans = ceil_div(layer.depth, coding.span());
  Scratch shared;
  const RoundedRows rounded(shared, rows, layer.depth);
  auto* const scales = shared.take<float>(spans * rows);
  source.round(0, rows, rounded, scales, rows);
  const mp_few_rows_i8_args input = gemv_arguments(rounded, coding, rows, layer.depth, shared);

  const auto finish_piece = [&](int64_t first, int64_t count, int32_t* sums, float* totals) {
    mp_few_rows_i8_args args = input;
    args.weights = layer.weights + first * layer.depth;
    args.channels = count;
    args.sums = sums;
    args.sums_stride = kMaxChannels;
    context.backend.gemm_i8->few_rows(&args);
    for (int64_t part = 0; part < spans * rows; ++part, sums += kMaxChannels) {
      const float scale = scales[coding.is_grouped() ? part : part % rows];
      float* total = totals + part % rows * kMaxChannels;
      if (part < rows) std::fill_n(total, count, -0.0F);
      for (int64_t n = 0; n < count; ++n) {
        total[n] += static_cast<float>(sums[n]) * layer.scales[first + n] * scale;
      }
    }
    const mp_epilogue_args result{
        totals,       advance(output.data, first * size_of(output.type)),
        rows,         count,
        kMaxChannels, layer.channels,
        output.type,  {1.0F, 1.0F},
        nullptr,      layer.bias != nullptr ? layer.bias + first : nullptr};
    context.backend.epilogue(&result);
  };
  const int64_t workers =
      std::clamp<int64_t>(layer.channels * layer.depth / kMinTaskBytes, 1, context.threads);
  const int64_t share = round_up(ceil_div(layer.channels, workers), 16);
  parallel_for(ceil_div(layer.channels, share), context.threads, [&](int64_t task) {
    Scratch scratch;
    auto* const sums = scratch.take<int32_t>(spans * rows * kMaxChannels);
    auto* const totals = scratch.take<float>(rows * kMaxChannels);
    const int64_t end = min(layer.channels, (task + 1) * share);
    for (int64_t first = task * share; first < end; first += kMaxChannels) {
      finish_piece(first, min(kMaxChannels, end - first), sums, totals);
    }
  });
}

}  // namespace

void int8_linear(const Context& context, const InputRows& input, const Coding& coding,
                 const Int8Layer& layer, const Int8Output& output) {
  const RowSource source(
      context.backend, {input.data, input.count, layer.depth, layer.depth, input.type, 0}, coding);
  const bool is_gemv = input.count <= kMaxGemvRows && layer.scales != nullptr;
  if (is_gemv) {
    multiply_gemv(context, source, coding, input.count, layer, output);
  } else {
    multiply_codes(context, source, coding, input.count, layer, output);
  }
  trace_int8(context, coding, is_gemv);
}

}  // namespace mp
