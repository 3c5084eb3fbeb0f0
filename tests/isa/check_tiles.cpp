// Tries the tile unit in the way that the argument names. It is built twice, with real
// instructions for Bochs and against the model, so that each is a check on the other.
#include <cstdio>
#include <cstring>
#include <random>
#include <string>

#include "kernels/amx/tiles.h"
#include "kernels/tables.h"

namespace mp {
namespace {

constexpr TileConfig kThreeTiles = {1, 0, {}, {64, 64, 64}, {16, 16, 16}};

bool is_loaded(const TileConfig& expected) {
  TileConfig loaded{};
  store_tile_config(&loaded);
  return std::memcmp(&loaded, &expected, sizeof(loaded)) == 0;
}

// Whether the kernel leaves the unit as another library had it.
template <class Kernel>
bool restores(const Kernel& kernel, const TileConfig& theirs) {
  alignas(64) char state[MP_UNIT_STATE_BYTES];
  load_tile_config(&theirs);
  kernel.enter(state);
  const bool replaced = !is_loaded(theirs);
  kernel.leave(state);
  return replaced && is_loaded(theirs);
}

bool both_restore(const TileConfig& theirs) {
  return restores(*mp_backend_amx.gemm_bf16, theirs) &&
         restores(*mp_backend_amx.gemm_codes, theirs);
}

void print_sums() {
  uint32_t sums[16 * 16];
  store_tile<0>(sums, 64);
  uint32_t hash = 0;
  for (const uint32_t sum : sums) hash = hash * 16777619 + sum;
  std::printf("hash %08x\n", hash);
}

// For bytes with only the bits of these masks.
void print_int8_product(uint32_t a_mask, uint32_t b_mask) {
  uint8_t operands[2][16 * 64];
  std::minstd_rand random(a_mask + b_mask);
  for (uint8_t& value : operands[0]) value = random() & a_mask;
  for (uint8_t& value : operands[1]) value = random() & b_mask;
  zero_tile<0>();
  load_tile<1>(operands[0], 64);
  load_tile<2>(operands[1], 64);
  multiply_int8_tiles<0, 1, 2>();
  multiply_int8_tiles<0, 1, 2>();
  print_sums();
}

// Prints a hash of the sums, for bf16 operands with these 16 exponents and up.
void print_product(uint32_t least_a_exponent, uint32_t least_b_exponent, uint32_t sign = 0x8000) {
  uint16_t operands[2][16 * 32];
  uint32_t state = 1;
  for (int side = 0; side < 2; ++side) {
    for (uint16_t& value : operands[side]) {
      state = state * 1664525 + 1013904223;
      value = ((state >> 16) & (sign | 0x7FF)) +
              ((side == 0 ? least_a_exponent : least_b_exponent) << 7);
    }
  }
  zero_tile<0>();
  load_tile<1>(operands[0], 64);
  stream_tile<2>(operands[1], 64);
  multiply_bf16_tiles<0, 1, 2>();
  multiply_bf16_tiles<0, 2, 1>();
  print_sums();
}

int run(const std::string& trial) {
  if (trial == "restores")
    return both_restore({1, 0, {}, {8, 32}, {3, 5}}) && both_restore({}) ? 0 : 1;
  TileConfig config = kThreeTiles;
  if (trial == "unknown_palette") config.palette = 7;
  if (trial == "reserved_byte") config.reserved[3] = 1;
  if (trial == "too_many_rows") config.rows[0] = 17;
  if (trial == "no_width") config.row_bytes[0] = 0;
  if (trial == "no_shape") config.row_bytes[2] = config.rows[2] = 0;
  if (trial == "odd_width") config.row_bytes[1] = 62;
  if (trial == "mismatch") config.rows[2] = 15;
  load_tile_config(&config);
  if (trial == "released") release_tiles();
  print_product(120, 120);
  print_product(0, 140);  // subnormal operands
  // All positive: Bochs wrongly flushes a sum that cancels to between 2^-126 and 2^-125.
  print_product(52, 52, 0);  // subnormal products
  // No negative byte, which Bochs would read as unsigned.
  print_int8_product(0x7F, 0x7F);
  print_int8_product(0x7F, 0xFF);
  return 0;
}

}  // namespace
}  // namespace mp

int main(int count, char** arguments) { return count == 2 ? mp::run(arguments[1]) : 2; }
