// Reads a block as 32-bit words along K: one fp32 value each, or two 16-bit ones.
// Packing and transposing then need no knowledge of the element type.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

constexpr int64_t kChunkWords = 16;  // a cache line
constexpr int64_t kChunkBytes = 4 * kChunkWords;

// The least nonzero magnitude among the bf16 values that it has seen.
class SmallestBf16 {
 public:
  // Doubling drops the sign, and subtracting one sends zero to the top.
  MP_INLINE U32 note(U32 words) {
    keys_ = lane_min(keys_, as<U16>(words) + as<U16>(words) - 1);
    return words;
  }

  void lower(uint16_t& smallest) const {
    const U32 keys = as<U32>(keys_);
    const int32_t key = -max_lanes(-as<I32>(lane_min(keys & 0xFFFF, keys >> 16)));
    const int32_t bits = (key + 1) / 2;
    if (bits < smallest) smallest = static_cast<uint16_t>(bits);
  }

 private:
  U16 keys_ = ~U16{};
};

template <int64_t ElementBytes>
class WordReader {
 public:
  static constexpr int64_t kPerWord = 4 / ElementBytes;

  explicit WordReader(const mp_block& block)
      : data_(static_cast<const char*>(block.data)),
        rows_(block.rows),
        depth_(block.depth),
        line_bytes_(block.stride * ElementBytes) {}

  [[nodiscard]] int64_t words() const { return ceil_div(depth_, kPerWord); }

  [[nodiscard]] int64_t whole_words() const { return depth_ / kPerWord; }

  // Whether `rows` x `words` from this corner lie inside, so that reads need no checks.
  [[nodiscard]] MP_INLINE bool covers(int64_t row_end, int64_t word_end) const {
    return row_end <= rows_ && word_end * kPerWord <= depth_;
  }

  // kLanes words of one row, from a block that is not transposed. Outside it is zero.
  MP_INLINE U32 along(int64_t row, int64_t word) {
    const char* from = data_ + row * line_bytes_ + word * 4;
    return row < rows_ ? note(load_partial(from, depth_ * ElementBytes - word * 4)) : U32{};
  }

  // Calls visit(the byte within its chunk, kLanes words) for the first `words` of a row, which are
  // whole chunks.
  template <class Visit>
  MP_INLINE void visit_row(int64_t row, int64_t words, Visit visit) {
    const int64_t ahead = 16 * line_bytes_;
    const char* from = data_ + row * line_bytes_;
    for (const char* const end = from + 4 * words; from < end; from += kChunkBytes) {
      __builtin_prefetch(from + ahead, 0, 2);
      MP_UNROLL
      for (int64_t at = 0; at < kChunkBytes; at += kVectorBytes)
        visit(at, note(load<U32>(from + at)));
    }
  }

  // One word of kLanes rows, from a transposed block. Outside it is zero.
  MP_INLINE U32 across(int64_t row, int64_t word) {
    if constexpr (ElementBytes == 4) return line(row, word);
    return note(line(row, 2 * word) | (line(row, 2 * word + 1) << 16));
  }

  // Where `next` starts, to read what `across` or `along` would give from this corner on.
  template <bool Transposed>
  [[nodiscard]] MP_INLINE const char* corner(int64_t row, int64_t word) const {
    return Transposed ? data_ + word * kPerWord * line_bytes_ + row * ElementBytes
                      : data_ + row * line_bytes_ + word * 4;
  }

  // Reads with no checks, and moves on to the next word if transposed, or else to the next row.
  template <bool Transposed>
  MP_INLINE U32 next(const char*& from) {
    const auto take = [&]() MP_INLINE_LAMBDA {
      __builtin_prefetch(from + (Transposed ? 32 : 16) * line_bytes_, 0, 2);
      return step_past(from, line_bytes_);
    };
    if constexpr (!Transposed || ElementBytes == 4) return note(load<U32>(take()));
    const U32 low = load_widened_u16(take());
    return note(low | load_widened_u16(take()) << 16);
  }

  void lower_smallest(uint16_t* smallest) const {
    if (smallest != nullptr) smallest_.lower(*smallest);
  }

 private:
  [[nodiscard]] MP_INLINE U32 line(int64_t row, int64_t k) const {
    const char* from = data_ + k * line_bytes_ + row * ElementBytes;
    if (k >= depth_) return U32{};
    const U32 raw = load_partial(from, (rows_ - row) * ElementBytes);
    return ElementBytes == 4 ? raw : load_widened_u16(&raw);
  }

  MP_INLINE U32 note(U32 value) { return ElementBytes == 2 ? smallest_.note(value) : value; }

  const char* data_;
  int64_t rows_, depth_, line_bytes_;
  SmallestBf16 smallest_;
};

// The `scan` of mp_direct_kernel. It leaves the rows in the near caches.
inline void scan_rows(const mp_block* src, uint16_t* smallest) {
  WordReader<2> reader(*src);
  for (int64_t row = 0; row < src->rows; ++row) {
    const int64_t whole = reader.whole_words() / kChunkWords * kChunkWords;
    reader.visit_row(row, whole, [](int64_t, U32) {});
    for (int64_t word = whole; word < reader.words(); word += kLanes) reader.along(row, word);
  }
  reader.lower_smallest(smallest);
}

// The square at (row, word), transposed from how it lies in memory.
template <bool Transposed, class Reader>
MP_INLINE void read_flipped(Reader& reader, int64_t row, int64_t word, U32 (&square)[kLanes]) {
  if (reader.covers(row + kLanes, word + kLanes)) {
    const char* from = reader.template corner<Transposed>(row, word);
    MP_UNROLL
    for (U32& words : square) words = reader.template next<Transposed>(from);
  } else if (!reader.covers(row + 1, 0)) {  // all padding
    MP_UNROLL
    for (U32& words : square) words = U32{};
    return;
  } else {
    U32 edge[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      edge[i] = Transposed ? reader.across(row, word + i) : reader.along(row + i, word);
    }
    MP_UNROLL
    for (int64_t i = 0; i < kLanes; ++i) square[i] = edge[i];
  }
  transpose_lanes(square);
}

template <int64_t ElementBytes>
void transpose_elements(const mp_transpose_args& args) {
  const int64_t cols = args.cols;
  const int64_t row_bytes = args.rows * ElementBytes;
  const int64_t dst_bytes = args.dst_stride * ElementBytes;
  void* const dst = args.dst;
  WordReader<ElementBytes> reader({args.src, cols, args.rows, args.src_stride, MP_F32, 1});
  for (int64_t line = 0; line < reader.words(); line += kChunkWords) {
    for (int64_t col = 0; col < cols; col += kLanes) {
      for (int64_t word = line; word < min(line + kChunkWords, reader.words()); word += kLanes) {
        U32 square[kLanes];
        read_flipped<true>(reader, col, word, square);
        char* to = advance(dst, col * dst_bytes + word * 4);
        if (reader.covers(col + kLanes, word + kLanes)) {
          MP_UNROLL
          for (const U32 words : square) store(step_past(to, dst_bytes), words);
        } else {
          MP_UNROLL
          for (int64_t i = 0; i < kLanes; ++i) {
            if (col + i < cols)
              store_partial(step_past(to, dst_bytes), square[i], row_bytes - word * 4);
          }
        }
      }
    }
  }
}

inline void transpose(const mp_transpose_args* args) {
  if (args->element_bytes == 4) {
    transpose_elements<4>(*args);
  } else {
    transpose_elements<2>(*args);
  }
}

}  // namespace
}  // namespace mp
