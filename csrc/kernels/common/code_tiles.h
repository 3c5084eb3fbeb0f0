// The `gemm_codes` kernel on vector units. Channels lie along the lanes, and a row's codes are
// broadcast four at a time.
//
// Beside what CodePacker asks for, a Unit has:
//   add_quads(sum, weights, codes)  adds the four products of each lane's bytes
//   add_outlier(sum, weights, o)    adds the product of an outlier and its byte of each lane
//   add_pairs(sum, a, b)            adds the two products of each lane's int16 halves
// or, in place of add_quads, `add_words`, if it multiplies 16 values of K in a way of its own.
#pragma once

#include "kernels/common/code_panels.h"
#include "kernels/common/sink.h"

namespace mp {
namespace {

constexpr int64_t kStepWords = 4;

template <int64_t Rows, int64_t Vectors, class Visit>
MP_INLINE void for_each_sum(Visit visit) {
  MP_UNROLL
  for (int64_t row = 0; row < Rows; ++row) {
    MP_UNROLL
    for (int64_t v = 0; v < Vectors; ++v) visit(row, v);
  }
}

// The weights of a tile's columns.
struct TileWeights {
  const char* first;
  int64_t panel_bytes;

  [[nodiscard]] MP_INLINE const char* at(int64_t v, int64_t offset) const {
    return first + v * kLanes / MP_PANEL_COLS * panel_bytes + v * kLanes % MP_PANEL_COLS * 4 +
           offset;
  }
};

// Calls add(sum, weights, codes) for one word of K. The shorter side stays in registers.
template <int64_t Rows, int64_t Vectors, class Weights, class Add>
MP_INLINE void add_word(U32 (&sums)[Rows][Vectors], const char* codes, Weights weights, Add add) {
  const auto broadcast = [&](int64_t row) MP_INLINE_LAMBDA {
    return splat<U32>(load<uint32_t>(codes + row * kChunkBytes));
  };
  constexpr bool kHoldsRows = Rows < Vectors;
  U32 held[kHoldsRows ? Rows : Vectors];
  for_each_sum<1, kHoldsRows ? Rows : Vectors>([&](int64_t, int64_t i) MP_INLINE_LAMBDA {
    held[i] = kHoldsRows ? broadcast(i) : weights(i);
  });
  for_each_sum<1, kHoldsRows ? Vectors : Rows>([&](int64_t, int64_t j) MP_INLINE_LAMBDA {
    const U32 other = kHoldsRows ? weights(j) : broadcast(j);
    for_each_sum<1, kHoldsRows ? Rows : Vectors>([&](int64_t, int64_t i) MP_INLINE_LAMBDA {
      if constexpr (kHoldsRows) {
        sums[i][j] = add(sums[i][j], other, held[i]);
      } else {
        sums[j][i] = add(sums[j][i], held[i], other);
      }
    });
  });
}

// What most units share.
template <class Unit>
struct QuadUnit {  // NOLINT(bugprone-crtp-constructor-accessibility): no unit is ever constructed
  static constexpr bool kSaturates = false;
  static constexpr bool kClamps = false;
  static constexpr bool kSignedWeights = false;
  static constexpr int64_t kValuesPerOutlier = 12;
  static constexpr int64_t kLeastRows = 1;

  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void add_words(U32 (&sums)[Rows][Vectors], const char* codes,
                                  const TileWeights& weights) {
    // So few sums would wait for the unit's latency, unless each step starts a chain of its own.
    constexpr bool kIsApart = Rows * Vectors <= 2;
    U32 own[Rows][Vectors] = {};
    MP_UNROLL
    for (int64_t word = 0; word < kStepWords; ++word) {
      add_word(
          kIsApart ? own : sums, codes + 4 * word,
          [&](int64_t v) MP_INLINE_LAMBDA { return load<U32>(weights.at(v, word * kChunkBytes)); },
          [](U32 sum, U32 four, U32 row)
              MP_INLINE_LAMBDA { return Unit::add_quads(sum, four, row); });
    }
    if constexpr (kIsApart)
      for_each_sum<Rows, Vectors>([&](int64_t row, int64_t v) { sums[row][v] += own[row][v]; });
  }

  // Puts the sums in order, if `add_words` keeps another.
  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void untangle(U32 (& /*sums*/)[Rows][Vectors]) {}

  static MP_INLINE U32 add_outlier(U32 sum, U32 weights, const Outlier& outlier) {
    return sum + (weights >> __builtin_ctz(outlier.selector) & 0xFF) *
                     static_cast<uint32_t>(static_cast<int16_t>(outlier.value));
  }
};

// A panel of codes, as a tile reads it.
template <int64_t MR>
struct TileCodes {
  explicit TileCodes(const mp_multiply_codes_args& args)
      : header(*static_cast<const CodeHeader*>(args.a)),
        first(advance(args.a, kCodeHeaderBytes)),
        second(first + MR * round_up(args.depth, kChunkBytes)) {}

  // Adds a row's start and its outliers.
  template <class Unit, int64_t Vectors>
  MP_INLINE void add_rest(U32 (&sums)[Vectors], int64_t row, const TileWeights& weights) const {
    const char* next = second + (row == 0 ? 0 : header.ends[row - 1]) * sizeof(Outlier);
    for (const char* end = second + header.ends[row] * sizeof(Outlier); next < end;
         next += sizeof(Outlier)) {
      const auto& outlier = *reinterpret_cast<const Outlier*>(next);
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) {
        sums[v] = Unit::add_outlier(sums[v], load<U32>(weights.at(v, outlier.offset)), outlier);
      }
    }
    MP_UNROLL
    for (U32& sum : sums) sum += header.start[row];
  }

  const CodeHeader& header;
  const char* const first;
  const char* const second;
};

// A tile has MR x NR sums. Fewer rows take more columns, up to MaxCols, since several streams of
// weights come from memory faster than one, if each is at least LeastStreamBytes long. Panels have
// room for PanelRows rows.
template <class Unit, int64_t MR, int64_t NR, int64_t MaxCols, int64_t PanelRows = MR,
          int64_t LeastStreamBytes = 0>
class CodeKernel {
 public:
  static void multiply(const mp_multiply_codes_args* args) {
    if (args->sink.rows == MR && args->upcoming != nullptr) return multiply_rows<MR, false>(*args);
    multiply_fewest<Unit::kLeastRows>(*args);
  }

  static constexpr mp_codes_kernel table(const char* name) {
    return {name,
            MR,
            round_up(NR, MP_PANEL_COLS),
            CodePacker<Unit, MR>::pack,
            pack_weights,
            multiply,
            nullptr,
            nullptr};
  }

 private:
  static constexpr int64_t kRunCols = 256;  // of sums that are finished together

  struct Prefetch {
    const char* next;
    int64_t step;  // for each word of a tile
  };

  template <int64_t Rows>
  static void multiply_fewest(const mp_multiply_codes_args& args) {
    if constexpr (Rows < MR) {
      if (args.sink.rows > Rows) return multiply_fewest<Rows + (Rows == 1 ? 1 : 2)>(args);
    }
    multiply_rows<Rows, true>(args);
  }

  template <int64_t Rows, bool IsFar>
  static void multiply_rows(const mp_multiply_codes_args& args) {
    constexpr int64_t kCols = min(MaxCols, Rows * 4 <= MR ? 4 * NR : Rows * 2 <= MR ? 2 * NR : NR);
    constexpr int64_t kLeastCols = min(NR, MP_PANEL_COLS);
    const mp_sink_args& sink = args.sink;
    const bool is_one_stream =
        kCols > kLeastCols && IsFar && 2 * Rows <= MR && args.b_panel_bytes < LeastStreamBytes;
    Prefetch prefetch{args.upcoming, 0};
    if (!IsFar) {
      const int64_t words = ceil_div(sink.cols, NR) * ceil_div(args.depth, 4);
      prefetch.step = min(64, ceil_div(args.upcoming_bytes, words));
    }
    alignas(64) int32_t sums[Rows][kRunCols];
    for (int64_t first = 0; first < sink.cols; first += kRunCols) {
      const int64_t cols = min(kRunCols, sink.cols - first);
      int64_t col = 0;
      for (; !is_one_stream && col + kCols <= round_up(cols, MP_PANEL_COLS); col += kCols) {
        multiply_tile<Rows, kCols / kLanes, IsFar>(args, first + col, sums[0] + col, prefetch);
      }
      for (; kCols > kLeastCols && col < cols; col += kLeastCols) {
        multiply_tile<Rows, kLeastCols / kLanes, IsFar>(args, first + col, sums[0] + col, prefetch);
      }
      sink_sums(&sink, sums[0], kRunCols, {0, sink.rows, first, cols});
    }
  }

  // Calls step(where the codes lie in a plane, weights) for each kStepWords of K.
  template <class Step>
  static MP_INLINE void for_each_step(int64_t depth, TileWeights weights, Step step) {
    const uint64_t bytes = depth;
    for (uint64_t k = 0; k < bytes; k += 4 * kStepWords) {
      step(k / kChunkBytes * (PanelRows * kChunkBytes) + k % kChunkBytes, weights);
      weights.first += kStepWords * kChunkBytes;
    }
  }

  template <int64_t Rows, int64_t Vectors>
  static MP_INLINE void add_int16(U32 (&sums)[Rows][Vectors], const TileCodes<PanelRows>& codes,
                                  int64_t depth, const TileWeights& all) {
    const auto add = [](U32 sum, U32 a, U32 b)
                         MP_INLINE_LAMBDA { return Unit::add_pairs(sum, a, b); };
    for_each_step(depth, all, [&](uint64_t at, const TileWeights& weights) MP_INLINE_LAMBDA {
      for (int64_t word = 0; word < kStepWords; ++word) {
        const auto bytes = [&](int64_t v) { return load<U16>(weights.at(v, word * kChunkBytes)); };
        const uint64_t offset = at + 4 * word;
        add_word(
            sums, codes.first + offset, [&](int64_t v) { return as<U32>(bytes(v) & 0xFF); }, add);
        add_word(
            sums, codes.second + offset, [&](int64_t v) { return as<U32>(bytes(v) >> 8); }, add);
      }
    });
  }

  template <int64_t Rows, int64_t Vectors, bool IsFar>
  __attribute__((noinline)) static void multiply_tile(const mp_multiply_codes_args& args,
                                                      int64_t col, int32_t* out,
                                                      Prefetch& prefetch) {
    const TileCodes<PanelRows> codes(args);
    const TileWeights all{
        advance(args.b, col / MP_PANEL_COLS * args.b_panel_bytes + col % MP_PANEL_COLS * 4),
        args.b_panel_bytes};
    for (const char* place : args.hint.places) {
      if (place == nullptr) break;
      place += col * args.hint.col_bytes;
      for_each_sum<Rows, ceil_div(Vectors * kLanes, 16)>([&](int64_t row, int64_t line) {
        __builtin_prefetch(place + row * args.hint.row_bytes + 16 * line * args.hint.col_bytes, 0,
                           2);
      });
    }
    U32 sums[Rows][Vectors] = {};
    const auto add_plane = [&](const char* plane) MP_INLINE_LAMBDA {
      Prefetch ahead = prefetch;
      for_each_step(args.depth, all, [&](uint64_t at, const TileWeights& weights) MP_INLINE_LAMBDA {
        for_each_sum<kStepWords, IsFar ? ceil_div(Vectors * kLanes, MP_PANEL_COLS) : 1>(
            [&](int64_t word, int64_t panel) MP_INLINE_LAMBDA {
              if constexpr (IsFar) {
                __builtin_prefetch(
                    weights.first + panel * weights.panel_bytes + word * kChunkBytes + kAheadBytes,
                    0, 2);
              } else {
                __builtin_prefetch(ahead.next, 0, 2);
                ahead.next += ahead.step;
              }
            });
        Unit::add_words(sums, plane + at, weights);
      });
      prefetch = ahead;
    };
    if constexpr (Unit::kSaturates) {
      codes.header.is_wide ? add_int16(sums, codes, args.depth, all) : add_plane(codes.first);
    } else {
      for (const char* plane = codes.header.is_wide ? codes.second : codes.first;;
           plane = codes.first) {
        add_plane(plane);
        if (plane == codes.first) break;
        for_each_sum<Rows, Vectors>([&](int64_t row, int64_t v) { sums[row][v] <<= 8; });
      }
    }
    Unit::untangle(sums);
    const int64_t rows = args.sink.rows;
    for_each_sum<Rows, 1>([&](int64_t row, int64_t) MP_INLINE_LAMBDA {
      if (row >= rows) return;
      codes.template add_rest<Unit>(sums[row], row, all);
      MP_UNROLL
      for (int64_t v = 0; v < Vectors; ++v) store(out + row * kRunCols + v * kLanes, sums[row][v]);
    });
  }
};

}  // namespace
}  // namespace mp
