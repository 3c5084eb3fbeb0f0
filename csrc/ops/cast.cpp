#include "ops/cast.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"

namespace mp {

void cast(const Context& context, const Array& from, const Array& to, float divisor,
          float multiplier, float* amax) {
  constexpr int64_t kMinPiece = 16384;  // a few microseconds of work, like waking a thread
  constexpr int64_t kMaxPieces = 256;
  const int64_t pieces =
      std::clamp<int64_t>(from.count / kMinPiece, 1, min(context.threads, kMaxPieces));
  const int64_t length = round_up(ceil_div(from.count, pieces), 64);
  std::array<float, kMaxPieces> peaks;
  parallel_for(pieces, context.threads, [&](int64_t piece) {
    const int64_t first = min(piece * length, from.count);
    peaks[piece] = 0.0F;
    mp_convert_args args{};
    args.src = advance(from.data, first * size_of(from.type));
    args.dst = to.data == nullptr ? nullptr : advance(to.data, first * size_of(to.type));
    args.rows = 1;
    args.cols = min(length, from.count - first);
    args.src_type = from.type;
    args.format = args.dst_type = to.type;
    args.divisor = divisor;
    args.multiplier = multiplier;
    args.amax = amax == nullptr ? nullptr : &peaks[piece];
    if (args.cols > 0) context.backend.convert(&args);
  });
  if (amax != nullptr) *amax = *std::max_element(peaks.begin(), peaks.begin() + pieces);
}

const float* widen_bias(const Context& context, const std::optional<Array>& bias,
                        Scratch& scratch) {
  if (!bias) return nullptr;
  if (bias->type == MP_F32) return static_cast<const float*>(bias->data);
  auto* wide = scratch.take<float>(bias->count);
  cast(context, *bias, {wide, MP_F32, bias->count});
  return wide;
}

float finite_amax(const Context& context, const Array& values) {
  float amax = 0.0F;
  cast(context, values, {nullptr, values.type, 0}, 1.0F, 1.0F, &amax);
  return amax;
}

}  // namespace mp
