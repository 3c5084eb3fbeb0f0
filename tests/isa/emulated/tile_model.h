// A model of the AMX unit, behind the interface of kernels/amx/tiles.h. It aborts wherever the
// hardware faults.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "bf16_dot.h"
#include "kernels/amx/tiles.h"

namespace mp {
namespace emulated {

constexpr int kTiles = 8;

struct TileUnit {
  TileConfig config;
  uint32_t words[kTiles][16][16];
};

inline thread_local TileUnit unit;

inline void require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "tile model: %s\n", fault);
  std::abort();
}

struct Shape {
  int rows, words;
};

template <int Tile>
Shape shape_of() {
  static_assert(Tile >= 0 && Tile < kTiles);
  require(unit.config.palette != 0, "#UD: tiles are not configured");
  require(unit.config.rows[Tile] != 0, "#UD: the tile has no shape");
  require(unit.config.row_bytes[Tile] % 4 == 0, "#UD: the width is not a multiple of 4");
  return {unit.config.rows[Tile], unit.config.row_bytes[Tile] / 4};
}

// Calls copy(row, its words, its bytes). An interrupted instruction resumes at `start_row`.
template <int Tile, class Copy>
void for_each_row(Copy copy) {
  const Shape shape = shape_of<Tile>();
  require(unit.config.start_row < shape.rows, "#UD: the start row is outside the tile");
  for (int row = unit.config.start_row; row < shape.rows; ++row) {
    copy(row, unit.words[Tile][row], 4 * shape.words);
  }
  unit.config.start_row = 0;
}

// The shapes of the sums and of A.
template <int Sums, int A, int B>
std::pair<Shape, Shape> shapes_of_product() {
  static_assert(Sums != A && Sums != B && A != B, "#UD: a tile is named twice");
  const Shape sums = shape_of<Sums>();
  const Shape a = shape_of<A>();
  const Shape b = shape_of<B>();
  require(sums.rows == a.rows && sums.words == b.words && a.words == b.rows,
          "#UD: the shapes do not match");
  return {sums, a};
}

// Bytes 0 and 2, or 1 and 3, of each word as int16.
template <bool IsUnsigned>
__m256i widened(__m256i words, int parity) {
  const __m256i high = parity == 0 ? _mm256_slli_epi16(words, 8) : words;
  return IsUnsigned ? _mm256_srli_epi16(high, 8) : _mm256_srai_epi16(high, 8);
}

}  // namespace emulated

inline void release_tiles() { emulated::unit = {}; }

inline void load_tile_config(const void* from) {
  using emulated::require;
  TileConfig config;
  std::memcpy(&config, from, sizeof(config));
  release_tiles();
  if (config.palette == 0) return;
  require(config.palette == 1, "#GP: unknown palette");
  for (const uint8_t byte : config.reserved) require(byte == 0, "#GP: a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile];
    const int bytes = config.row_bytes[tile];
    require(rows <= 16 && bytes <= 64, "#GP: the tile is too large");
    require((rows == 0) == (bytes == 0), "#GP: only one side of the tile is zero");
    require(rows == 0 || tile < emulated::kTiles, "#GP: there is no such tile");
  }
  emulated::unit.config = config;
}

inline void store_tile_config(void* to) {
  std::memcpy(to, &emulated::unit.config, sizeof(TileConfig));
}

template <int Tile>
void zero_tile() {
  emulated::shape_of<Tile>();
  std::memset(emulated::unit.words[Tile], 0, sizeof(emulated::unit.words[Tile]));
  emulated::unit.config.start_row = 0;
}

template <int Tile>
void load_tile(const void* from, int64_t stride) {
  emulated::for_each_row<Tile>([&](int row, uint32_t* words, int bytes) {
    std::memcpy(words, static_cast<const char*>(from) + row * stride, bytes);
  });
}

template <int Tile>
void stream_tile(const void* from, int64_t stride) {
  load_tile<Tile>(from, stride);
}

template <int Tile>
void store_tile(void* to, int64_t stride) {
  emulated::for_each_row<Tile>([&](int row, const uint32_t* words, int bytes) {
    std::memcpy(static_cast<char*>(to) + row * stride, words, bytes);
  });
}

// Even and odd k are summed apart, from zero. Their sum is then added to the tile.
template <int Sums, int A, int B>
void multiply_bf16_tiles() {
  using namespace emulated;
  const auto [sums, a] = shapes_of_product<Sums, A, B>();
  auto& tiles = unit.words;
  for (int row = 0; row < sums.rows; ++row) {
    __m256 even[2] = {};
    __m256 odd[2] = {};
    for (int k = 0; k < a.words; ++k) {
      const __m256i left = _mm256_set1_epi32(static_cast<int>(tiles[A][row][k]));
      for (int half = 0; half < 2; ++half) {
        __m256i right;
        std::memcpy(&right, &tiles[B][k][8 * half], sizeof(right));
        even[half] = add_even(even[half], left, right);
        odd[half] = add_odd(odd[half], left, right);
      }
    }
    __m256 totals[2];
    std::memcpy(totals, tiles[Sums][row], sizeof(totals));
    for (int half = 0; half < 2; ++half) {
      totals[half] = flushed(flushed(totals[half]) + flushed(even[half] + odd[half]));
    }
    std::memcpy(tiles[Sums][row], totals, 4 * sums.words);
  }
  unit.config.start_row = 0;
}

// The sums wrap around.
template <int Sums, int A, int B>
void multiply_int8_tiles() {
  using namespace emulated;
  const auto [sums, a] = shapes_of_product<Sums, A, B>();
  auto& tiles = unit.words;
  for (int row = 0; row < sums.rows; ++row) {
    __m256i totals[2];
    std::memcpy(totals, tiles[Sums][row], sizeof(totals));
    for (int k = 0; k < a.words; ++k) {
      const __m256i quad = _mm256_set1_epi32(static_cast<int>(tiles[A][row][k]));
      __m256i columns[2];
      std::memcpy(columns, tiles[B][k], sizeof(columns));
      for (int half = 0; half < 2; ++half) {
        for (int parity = 0; parity < 2; ++parity) {
          const __m256i pairs =
              _mm256_madd_epi16(widened<false>(quad, parity), widened<true>(columns[half], parity));
          totals[half] = _mm256_add_epi32(totals[half], pairs);
        }
      }
    }
    std::memcpy(tiles[Sums][row], totals, 4 * sums.words);
  }
  unit.config.start_row = 0;
}

}  // namespace mp
