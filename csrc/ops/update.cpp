#include "ops/update.h"

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"

namespace mp {
namespace {

// A piece takes longer than waking a thread, and there are enough to even out a slow one.
constexpr int64_t kMinPiece = int64_t{1} << 14;
constexpr int64_t kPiecesPerThread = 8;

mp_update_args piece_of(mp_update_args args, int64_t first, int64_t count) {
  const auto skip = [&](auto*& array) {
    if (array != nullptr) array += first;
  };
  skip(args.weight);
  skip(args.low);
  skip(args.mean);
  skip(args.square);
  skip(args.peak);
  args.gradient = advance(args.gradient, first * size_of(args.gradient_type));
  args.noise += static_cast<uint32_t>(first);
  args.count = count;
  return args;
}

// The moments are fp32 only while they are in the L1 cache.
void update_coded(const Backend& backend, const Update& whole, int64_t first, int64_t count) {
  constexpr int64_t kChunk = int64_t{4} * MP_MOMENT_BLOCK;
  alignas(64) float values[2][kChunk];
  for (const int64_t end = first + count; first < end; first += kChunk) {
    mp_update_args args = piece_of(whole.args, first, min(kChunk, end - first));
    args.mean = values[0];
    args.square = values[1];
    const auto recode = [&](int encodes) {
      for (const int which : {0, 1}) {
        const MomentCodes& moment = which == 0 ? whole.mean : whole.square;
        // The weights and the two moments each get draws of their own.
        const mp_moments_args each{values[which],
                                   moment.codes + first,
                                   moment.tops + first / MP_MOMENT_BLOCK,
                                   ceil_div(args.count, MP_MOMENT_BLOCK),
                                   1 - which,
                                   encodes,
                                   args.noise + (1 + which) * 0x55555555U};
        backend.moments(&each);
      }
    };
    recode(0);
    backend.update(&args);
    recode(1);
  }
}

}  // namespace

void update_all(const Context& context, const std::vector<Update>& updates) {
  struct Piece {
    const Update& whole;
    int64_t first, count;
  };
  int64_t total = 0;
  for (const Update& whole : updates) total += whole.args.count;
  const int64_t limit = max(kMinPiece, total / (kPiecesPerThread * context.threads));
  std::vector<Piece> pieces;
  for (const Update& whole : updates) {
    const int64_t count = whole.args.count;
    const int64_t length = even_piece(count, limit, MP_MOMENT_BLOCK);
    for (int64_t first = 0; first < count; first += length)
      pieces.push_back({whole, first, min(length, count - first)});
  }
  parallel_for(static_cast<int64_t>(pieces.size()), total > kMinPiece ? context.threads : 1,
               [&](int64_t index) {
                 const auto& [whole, first, count] = pieces[index];
                 if (whole.mean.codes != nullptr)
                   return update_coded(context.backend, whole, first, count);
                 const mp_update_args args = piece_of(whole.args, first, count);
                 context.backend.update(&args);
               });
}

}  // namespace mp
