// Formulas that work value by value: on their own, or on what a product or a norm has just made.
#pragma once

#include <vector>

#include "backends/context.h"
#include "gemm/sink.h"
#include "ops/view.h"

namespace mp {

// A formula is a list of these, in postfix order. It is evaluated in fp32.
struct Term {
  enum class Kind : uint8_t { kOperand, kProduced, kConstant, kFunction };

  Kind kind;
  int index;  // of an operand, or an mp_function
  float constant;
};

constexpr Term operand(int index) { return {Term::Kind::kOperand, index, 0.0F}; }
constexpr Term function(mp_function index) { return {Term::Kind::kFunction, index, 0.0F}; }

constexpr size_t kMaxOperands = 8;
constexpr int kMaxPending = 6;  // values that wait for their function

// Throws std::invalid_argument unless the terms leave one value, within those limits.
void check_terms(const std::vector<Term>& terms, size_t operands, bool has_producer);

// Some rows and columns of a tensor.
struct Lines {
  char* data;
  mp_dtype type;
  int64_t stride, step;  // from row to row, and from column to column

  [[nodiscard]] View view(int64_t rows, int64_t cols) const {
    return {data, type, 2, {rows, cols}, {stride, step}};
  }
};

inline Lines lines_of(const float* data, int64_t stride, int64_t step) {
  return {reinterpret_cast<char*>(const_cast<float*>(data)), MP_F32, stride, step};
}

class Pointwise : public Epilogue {
 public:
  using Operands = std::array<const View*, kMaxOperands>;  // null after the last

  // The terms have been checked. The operands must have the result's sizes.
  Pointwise(const std::vector<Term>& terms, const Operands& operands, const View& result);

  // Over the whole result, which is also where produced values are read.
  void run(const Context& context) const;

  // For the next three, the result is dense, and a tile's rows and its columns each run along one
  // of its dimensions.
  void store(const Backend& backend, const mp_sink_args& args) const override;
  // `place` lies in the result.
  [[nodiscard]] const char* operand_at(const char* place) const override;
  void finish(const Backend& backend, const Lines& produced, const Lines& place, int64_t rows,
              int64_t cols) const;

  [[nodiscard]] bool only_stores() const {
    return terms_.size() == 1 && terms_[0].kind == Term::Kind::kProduced;
  }

  const View& result;

 private:
  // The operands, and then the produced values and the result.
  using Places = std::array<Lines, kMaxOperands + 2>;

  void evaluate(const Backend& backend, const Places& places, int64_t rows, int64_t cols) const;

  const std::vector<Term>& terms_;
  const Operands operands_;
  size_t count_ = 0;
};

}  // namespace mp
