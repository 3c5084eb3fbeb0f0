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

}  // namespace

void update_all(const Context& context, const std::vector<mp_update_args>& updates) {
  int64_t total = 0;
  for (const mp_update_args& whole : updates) total += whole.count;
  const int64_t limit = max(kMinPiece, total / (kPiecesPerThread * context.threads));
  std::vector<mp_update_args> pieces;
  for (const mp_update_args& whole : updates) {
    const int64_t length = even_piece(whole.count, limit, 64);
    for (int64_t first = 0; first < whole.count; first += length) {
      pieces.push_back(piece_of(whole, first, min(length, whole.count - first)));
    }
  }
  parallel_for(static_cast<int64_t>(pieces.size()), total > kMinPiece ? context.threads : 1,
               [&](int64_t piece) { context.backend.update(&pieces[piece]); });
}

}  // namespace mp
