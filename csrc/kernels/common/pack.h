// Packers for kernels that multiply 32-bit words.
//
// A panel of A is [chunk][row][16 words]: broadcasts have constant offsets, and 16 rows of a
// chunk are an AMX tile. A panel of B is [word][column], which is VNNI order. Both are padded
// with zeros to whole chunks.
#pragma once

#include "kernels/common/words.h"

namespace mp {
namespace {

template <int64_t ElementBytes, int64_t Rows>
void pack_a(const mp_pack_args* args) {
  WordReader<ElementBytes> reader(args->src);
  const int64_t rows = round_up(args->src.rows, Rows);
  const int64_t words = round_up(reader.words(), kChunkWords);
  const int64_t panel_bytes = args->panel_bytes;
  void* const dst = args->dst;
  const auto row_start = [&](uint64_t row) {
    return advance(dst, static_cast<int64_t>(row / Rows * panel_bytes + row % Rows * kChunkBytes));
  };
  const auto word_offset = [](uint64_t word) {
    return word / kChunkWords * Rows * kChunkBytes + word % kChunkWords * 4;
  };
  if (args->src.transposed != 0) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      char* starts[kLanes];
      for (int64_t i = 0; i < kLanes; ++i) starts[i] = row_start(min(row + i, rows - 1));
      for (int64_t word = 0; word < words; word += kLanes) {
        U32 square[kLanes];
        read_flipped<true>(reader, row, word, square);
        // Backwards, so that the last real row overwrites those that were clamped onto it.
        MP_UNROLL
        for (int64_t i = kLanes - 1; i >= 0; --i) store(starts[i] + word_offset(word), square[i]);
      }
    }
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      char* start = row_start(row);
      const int64_t whole =
          row < args->src.rows ? reader.whole_words() / kChunkWords * kChunkWords : 0;
      char* to = start;
      reader.visit_row(row, whole, [&](int64_t at, U32 words) MP_INLINE_LAMBDA {
        store(to + at, words);
        if (at + kVectorBytes == kChunkBytes) to += Rows * kChunkBytes;
      });
      for (int64_t word = whole; word < words; word += kLanes) {
        store(start + word_offset(word), reader.along(row, word));
      }
    }
  }
  reader.lower_smallest(args->smallest);
}

template <int64_t ElementBytes, int64_t Cols>
void pack_b(const mp_pack_args* args) {
  static_assert(Cols % kLanes == 0);
  constexpr int64_t kWordBytes = 4 * Cols;
  WordReader<ElementBytes> reader(args->src);
  const int64_t cols = round_up(args->src.rows, Cols);
  const int64_t words = round_up(reader.words(), kChunkWords);
  const bool transposed = args->src.transposed != 0;
  for (int64_t col = 0; col < cols; col += kLanes) {
    char* start = advance(args->dst, col / Cols * args->panel_bytes + col % Cols * 4);
    if (transposed) {
      int64_t word = 0;
      for (const char* from = reader.template corner<true>(col, 0);
           reader.covers(col + kLanes, word + 1); ++word) {
        store(start + word * kWordBytes, reader.template next<true>(from));
      }
      for (; word < words; ++word) {
        store(start + word * kWordBytes, reader.across(col, word));
      }
    } else {
      for (int64_t word = 0; word < words; word += kLanes) {
        U32 square[kLanes];
        read_flipped<false>(reader, col, word, square);
        MP_UNROLL
        for (int64_t i = 0; i < kLanes; ++i) store(start + (word + i) * kWordBytes, square[i]);
      }
    }
  }
  reader.lower_smallest(args->smallest);
}

}  // namespace
}  // namespace mp
