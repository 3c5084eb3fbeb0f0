// What a program can do. Each `size_t` is the index of a view.
#pragma once

#include "gemm/product.h"
#include "ops/conv/geometry.h"
#include "ops/pointwise.h"
#include "program/program.h"

namespace mp {

using InstructionPointer = std::shared_ptr<Instruction>;

// What an instruction does with its values, and where it puts them. Those of a layer or a norm are
// dense, as [outer, channels, inner] in the order of memory.
struct Formula {
  size_t result;
  std::vector<size_t> operands;
  std::vector<Term> terms;

  [[nodiscard]] Pointwise bind(const Frame& frame) const;
};

// Rows are rounded to codes once for all the integer products that give the same key.
struct Reuse {
  int64_t key;
  Coding coding;
};

struct ConvSteps {
  size_t images;  // the result, with its own dimensions
  std::vector<int64_t> kernel, stride, padding, dilation;
  int64_t groups;
  bool channels_last;
};

// The codes are dense, and lie as in `frozen_linear` or `frozen_convolution`.
struct FrozenSteps {
  size_t scales;
  int64_t block_rows, block_cols;
  bool is_packed;
  std::optional<Coding> coding;
};

// A Linear on dense rows, or a convolution.
struct LayerSteps {
  size_t input, weight;
  std::optional<size_t> bias;
  std::optional<ConvSteps> conv;
  std::optional<FrozenSteps> frozen;
  mp_dtype format;  // that float operands are rounded to
  bool exact;
  std::optional<int64_t> key;  // of a `Reuse`
};

struct AttentionSteps {
  size_t query, key, value, result;
  std::optional<size_t> mask;
  std::optional<float> scale;
  float cap;
  bool causal;
  mp_dtype format;
  bool may_round;  // to bf16, where the backend has a unit for that
};

// How many rows a task takes, as a multiple of `unit`. They stay near the L1 cache, and a few rows
// go to all the threads.
int64_t task_rows(const Context& context, int64_t rows, int64_t cols, int64_t unit);

InstructionPointer make_pointwise(Formula formula);

InstructionPointer make_layer(LayerSteps steps, Formula formula);

// Over the rows of a matrix. With `reuse`, the results are also rounded, while they are in a cache.
InstructionPointer make_norm(size_t input, bool centres, float epsilon, Formula formula,
                             std::optional<Reuse> reuse);

// Copies rows of a matrix to a dense result. An int64 index is a last dimension of two MP_I32.
// Packed int8 weights are a table of [panels, words, bytes].
InstructionPointer make_lookup(size_t indices, size_t table, size_t result);

InstructionPointer make_attention(const AttentionSteps& steps);

}  // namespace mp
