// One random case: its choices, its buffers and its comparison with a reference.
#pragma once

#include <array>
#include <initializer_list>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "gemm/matrix.h"
#include "ops/cast.h"

namespace mp {

// Throws std::runtime_error, which fails the run.
void require(bool condition, const std::string& problem);

// Ends where its allocation ends. It starts as NaN, with only its element's alignment if `shifted`.
class Buffer {
 public:
  Buffer(mp_dtype type, int64_t count, bool shifted = false);

  [[nodiscard]] float get(int64_t index) const;
  void set(int64_t index, float value) const;
  void set_bits(int64_t index, uint32_t bits) const;
  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(array.data);
  }
  // Each element must be the expected one, rounded to fp32 and then to the buffer's type.
  void expect(const std::vector<double>& expected) const;

  Array array;

 private:
  std::unique_ptr<char[]> memory_;
};

// Small whole numbers times powers of two: every route sums them exactly, in any order.
struct Numbers {
  Buffer buffer;
  std::vector<double> real;
  Values values;

  void set(int64_t index, float value);
};

// A result with an optional bias, whose `expected` values start as sums of zero.
struct Result {
  Buffer buffer;
  Numbers bias;
  std::vector<double> expected;

  [[nodiscard]] const float* bias_data() const;
  [[nodiscard]] Output output() const;
  // Adds the bias, whose channel changes after every `run` elements, and compares.
  void check(int64_t run = 1);
};

class Case {
 public:
  // `work` is about the most multiply-adds that the case may take.
  Case(const Context& context, uint64_t seed, int64_t work)
      : context(context), work(work), random_(seed) {}

  int64_t between(int64_t least, int64_t most);
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> options) {
    return options.begin()[between(0, static_cast<int64_t>(options.size()) - 1)];
  }
  // From 1 to `most`: any order of magnitude, and often beside a power of two.
  int64_t size(int64_t most);
  // The sides of a product, of any proportions.
  std::array<int64_t, 3> sides();
  mp_dtype float_type() { return pick({MP_F32, MP_BF16, MP_F16}); }
  mp_dtype any_type() { return pick({MP_F32, MP_BF16, MP_F16, MP_E4M3, MP_E5M2}); }
  mp_dtype format() { return pick({MP_BF16, MP_BF16, MP_F16, MP_E4M3, MP_E5M2}); }

  Buffer buffer(mp_dtype type, int64_t count) { return {type, count, one_in(2)}; }
  Numbers numbers(mp_dtype type, int64_t count, int least = -7, int most = 7);
  // Stored in any type that a layer may hand over, and perhaps still to be scaled and rounded.
  Numbers operand(mp_dtype format, int64_t count);
  Numbers scales(int64_t count, std::initializer_list<float> options);
  // With no `channels` there is never a bias.
  Result result(int64_t count, int64_t channels);

  const Context context;
  const int64_t work;

 private:
  std::mt19937_64 random_;
};

// Adds the products of dense [m, k] and [n, k] matrices, or of their transposes, to [m, n] sums.
void add_products(const std::vector<double>& a, bool a_transposed, const std::vector<double>& b,
                  bool b_transposed, const std::array<int64_t, 3>& sides, double* sums);

void try_gemm(Case& test);
void try_linear(Case& test);
void try_layer(Case& test);
void try_frozen_linear(Case& test);
void try_int8_linear(Case& test);
void try_int8_training(Case& test);
void try_int4_linear(Case& test);
void try_experts(Case& test);
void try_fused_rows(Case& test);
void try_int8_matmul(Case& test);
void try_convolution(Case& test);
void try_frozen_convolution(Case& test);
void try_int8_convolution(Case& test);
void try_cast(Case& test);
void try_block_cast(Case& test);
void try_reductions(Case& test);
void try_update(Case& test);
void try_attention(Case& test);
void try_program(Case& test);

}  // namespace mp
