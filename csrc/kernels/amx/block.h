// Both AMX kernels compute 2 x 2 blocks of tiles, which need one tile load for each multiply.
#pragma once

#include "kernels/amx/tiles.h"
#include "kernels/common/pack.h"

namespace mp {
namespace {

constexpr int64_t kTileSide = 16;  // in rows, and in words
constexpr int64_t kBlockSide = 2 * kTileSide;
constexpr int64_t kTileBytes = kTileSide * kChunkBytes;

static_assert(kBlockSide == kPair);

// Rows are finished this many at a time, or a multiple, which share the cost of a call. More would
// not fit the window in which the core looks ahead for the next tile instruction.
template <bool IsInt8>
constexpr int64_t kChoreRows = IsInt8 ? 4 : 8;

// Asks for the place of the block after the next, since the tiles leave no time to wait for it.
MP_INLINE void prefetch_place(const char* row, mp_dtype type) {
  __builtin_prefetch(row + 4 * kBlockSide, 1, 2);
  if (type == MP_F32) __builtin_prefetch(row + 6 * kBlockSide, 1, 2);
}

enum TileRegister { kTopLeft, kTopRight, kBottomLeft, kBottomRight, kTop, kBottom, kLeft, kRight };

// Where the two tiles of an operand lie.
struct TileOperand {
  const char* first;
  int64_t to_second, to_next, row_bytes;  // `to_next` leads along K
};

struct TileProduct {
  TileOperand a, b;
  int64_t steps;
  void* sums;
  int64_t sums_row_bytes;
  bool accumulates;
};

template <bool IsInt8, int Sums, int A, int B>
MP_INLINE void multiply_tiles() {
  IsInt8 ? multiply_int8_tiles<Sums, A, B>() : multiply_bf16_tiles<Sums, A, B>();
}

// A narrow edge leaves out the bottom or the right half. The tile unit works beside the vector
// units, so in each step `meanwhile` gives those two small pieces of work.
template <bool IsInt8, bool HasBottom, bool HasRight, class Work>
MP_INLINE void multiply_block(const TileProduct& product, Work& meanwhile) {
  TileOperand a = product.a;
  TileOperand b = product.b;
  const int64_t row_bytes = product.sums_row_bytes;
  char* const top = static_cast<char*>(product.sums);
  char* const bottom = top + kTileSide * row_bytes;
  if (product.accumulates) {
    load_tile<kTopLeft>(top, row_bytes);
    if constexpr (HasRight) load_tile<kTopRight>(top + kChunkBytes, row_bytes);
    if constexpr (HasBottom) load_tile<kBottomLeft>(bottom, row_bytes);
    if constexpr (HasBottom && HasRight) load_tile<kBottomRight>(bottom + kChunkBytes, row_bytes);
  } else {
    zero_tile<kTopLeft>();
    if constexpr (HasRight) zero_tile<kTopRight>();
    if constexpr (HasBottom) zero_tile<kBottomLeft>();
    if constexpr (HasBottom && HasRight) zero_tile<kBottomRight>();
  }
  // A stays in L1 for a whole run of blocks, while B streams from L2. Tiles are not renamed, so
  // each is loaded just before its first use, and stored while the next ones still multiply.
  for (int64_t left = product.steps; left > 0; --left, a.first += a.to_next, b.first += b.to_next) {
    load_tile<kTop>(a.first, a.row_bytes);
    stream_tile<kLeft>(b.first, b.row_bytes);
    multiply_tiles<IsInt8, kTopLeft, kTop, kLeft>();
    if constexpr (HasRight) {
      stream_tile<kRight>(b.first + b.to_second, b.row_bytes);
      multiply_tiles<IsInt8, kTopRight, kTop, kRight>();
    }
    meanwhile.prefetch();
    if (left == 1) store_tile<kTopLeft>(top, row_bytes);
    if constexpr (HasBottom) {
      load_tile<kBottom>(a.first + a.to_second, a.row_bytes);
      multiply_tiles<IsInt8, kBottomLeft, kBottom, kLeft>();
      if constexpr (HasRight) multiply_tiles<IsInt8, kBottomRight, kBottom, kRight>();
    }
    if (HasRight && left == 1) store_tile<kTopRight>(top + kChunkBytes, row_bytes);
    meanwhile.finish_rows();
  }
  if constexpr (HasBottom) store_tile<kBottomLeft>(bottom, row_bytes);
  if constexpr (HasBottom && HasRight) store_tile<kBottomRight>(bottom + kChunkBytes, row_bytes);
}

template <bool IsInt8, class Work>
MP_INLINE void multiply_block(const TileProduct& product, int64_t rows, int64_t cols,
                              Work& meanwhile) {
  if (rows > kTileSide) {
    cols > kTileSide ? multiply_block<IsInt8, true, true>(product, meanwhile)
                     : multiply_block<IsInt8, true, false>(product, meanwhile);
  } else {
    cols > kTileSide ? multiply_block<IsInt8, false, true>(product, meanwhile)
                     : multiply_block<IsInt8, false, false>(product, meanwhile);
  }
}

}  // namespace
}  // namespace mp
