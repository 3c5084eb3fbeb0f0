// Both AMX kernels compute 2 x 2 blocks of tiles, which need one tile load for each multiply.
#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int64_t kTileSide = 16;  // in rows, and in words
constexpr int64_t kBlockSide = 2 * kTileSide;
constexpr int64_t kBWordBytes = 4 * kBlockSide;

enum TileRegister { kTopLeft, kTopRight, kBottomLeft, kBottomRight, kTop, kBottom, kLeft, kRight };

// A block of 4-byte sums. A narrow edge leaves out its bottom or its right half.
template <bool HasBottom, bool HasRight>
struct SumBlock {
  void* corner;
  int64_t row_bytes;

  template <int Tile>
  static constexpr bool kHas = (HasBottom || Tile / 2 == 0) && (HasRight || Tile % 2 == 0);

  template <int Tile>
  [[nodiscard]] MP_INLINE char* at() const {
    return advance(corner, kTileSide * (Tile / 2 * row_bytes + Tile % 2 * int64_t{4}));
  }

  template <int Tile = kTopLeft>
  MP_INLINE void begin(bool accumulate) const {
    if constexpr (kHas<Tile>) {
      accumulate ? load_tile<Tile>(at<Tile>(), row_bytes) : zero_tile<Tile>();
    }
    if constexpr (Tile != kBottomRight) begin<Tile + 1>(accumulate);
  }

  template <int Tile = kTopLeft>
  MP_INLINE void end() const {
    if constexpr (kHas<Tile>) store_tile<Tile>(at<Tile>(), row_bytes);
    if constexpr (Tile != kBottomRight) end<Tile + 1>();
  }
};

}  // namespace
}  // namespace mp
