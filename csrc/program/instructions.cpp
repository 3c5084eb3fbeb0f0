// The instructions that are not products with a weight.
#include "program/instructions.h"

#include <cstring>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/threads.h"
#include "gemm/coded_rows.h"
#include "gemm/weight.h"
#include "ops/attention.h"

namespace mp {
namespace {

constexpr int64_t kRowsTask = 8192;  // values, which stay near the L1 cache

class PointwiseInstruction : public Instruction {
 public:
  explicit PointwiseInstruction(Formula formula) : formula_(std::move(formula)) {}

  void run(Frame& frame) const override { formula_.bind(frame).run(frame.context); }

 private:
  const Formula formula_;
};

class NormInstruction : public Instruction {
 public:
  NormInstruction(size_t input, bool centres, float epsilon, Formula formula,
                  std::optional<Reuse> reuse)
      : input_(input),
        centres_(centres),
        epsilon_(epsilon),
        formula_(std::move(formula)),
        reuse_(reuse) {}

  [[nodiscard]] int64_t code_bytes(const Frame& frame) const override {
    const View& input = frame[input_];
    return reuse_ ? CodedRows::bytes(frame.context.backend, input.sizes[0], input.sizes[1]) : 0;
  }

  void run(Frame& frame) const override {
    const View& input = frame[input_];
    const Pointwise rest = formula_.bind(frame);
    const View& result = rest.result;
    const int64_t rows = input.sizes[0];
    const int64_t cols = input.sizes[1];
    expect(input.dims == 2 && input.is_float() && (cols == 1 || input.strides[1] == 1) &&
               result.dims == 3 && result.is_dense() && result.sizes[0] == rows &&
               result.sizes[1] == cols && result.sizes[2] == 1 &&
               (!reuse_ || cols <= MP_INT8_DEPTH),
           "a norm's input and result must be rows of floats");
    if (input.count() == 0) return;
    const Backend& backend = frame.context.backend;
    const CodedRows codes(backend, reuse_ ? rows : 0, cols, frame.codes);
    const int64_t height = task_rows(frame.context, rows, cols, reuse_ ? codes.group : 1);
    parallel_for(ceil_div(rows, height), frame.context.threads, [&](int64_t task) {
      const int64_t first = task * height;
      const int64_t count = min(height, rows - first);
      normalize_rows(backend, input, rest, first, count);
      if (reuse_) codes.fill({result.data, result.type, result.type}, reuse_->coding, first, count);
    });
    if (reuse_) frame.coded = {reuse_->key, rows, cols};
  }

 private:
  void normalize_rows(const Backend& backend, const View& input, const Pointwise& rest,
                      int64_t first, int64_t count) const {
    const int64_t cols = input.sizes[1];
    Scratch scratch;
    const Lines values{scratch.take<char>(staging_bytes(count, cols)), MP_F32, staging_stride(cols),
                       1};
    const mp_block rows = MatrixSource({input.data, input.type, input.type}, input.strides[0], 1)
                              .read(backend, {0, first, count, 0, cols}, MP_F32, values.data);
    // Widened rows are normalised in place.
    const int64_t stride = rows.data == values.data ? rows.stride : values.stride;
    const mp_normalize_args args{static_cast<const float*>(rows.data),
                                 reinterpret_cast<float*>(values.data),
                                 count,
                                 cols,
                                 rows.stride,
                                 stride,
                                 epsilon_,
                                 centres_ ? 1 : 0,
                                 nullptr};
    backend.normalize(&args);
    const View& result = rest.result;
    rest.finish(backend, {values.data, MP_F32, stride, 1},
                {result.data + first * cols * size_of(result.type), result.type, cols, 1}, count,
                cols);
  }

  const size_t input_;
  const bool centres_;
  const float epsilon_;
  const Formula formula_;
  const std::optional<Reuse> reuse_;
};

class LookupInstruction : public Instruction {
 public:
  LookupInstruction(size_t indices, size_t table, size_t result)
      : indices_(indices), table_(table), result_(result) {}

  void run(Frame& frame) const override {
    const View& indices = frame[indices_];
    const View& table = frame[table_];
    const View& result = frame[result_];
    const int64_t words = indices.dims > 0 ? indices.sizes[indices.dims - 1] : 0;
    const int64_t cols = result.sizes[1];
    const bool is_packed = table.dims == 3;
    expect(is_packed
               ? table.type == MP_I8 && table.is_dense() && table.sizes[2] == 4 * MP_PANEL_COLS &&
                     ceil_div(cols, 4) <= table.sizes[1]
               : table.dims == 2 && table.sizes[1] == cols && (cols == 1 || table.strides[1] == 1),
           "a lookup's table must have the result's rows, plain or in panels");
    expect(indices.type == MP_I32 &&
               (words == 1 || (words == 2 && indices.strides[indices.dims - 1] == 1)) &&
               result.type == table.type && result.dims == 2 && result.is_dense() &&
               result.sizes[0] == indices.count() / words,
           "a lookup's indices, table and result must match");
    const int64_t rows = result.sizes[0];
    const int64_t bytes = cols * size_of(table.type);
    const int64_t height = max(1, 16 * kRowsTask / max(bytes, 16));
    parallel_for(ceil_div(rows, height), frame.context.threads, [&](int64_t task) {
      for (int64_t row = task * height; row < min(rows, (task + 1) * height); ++row) {
        const int64_t index = index_at(indices, words, row);
        if (index < 0 || index >= table.sizes[0] * (is_packed ? MP_PANEL_COLS : 1))
          throw std::out_of_range("index out of range in self");
        char* const to = result.data + row * bytes;
        if (is_packed) {
          unpack_row(table.data, table.sizes[1] * table.sizes[2], index, cols, to);
        } else {
          std::copy_n(table.data + index * table.strides[0] * size_of(table.type), bytes, to);
        }
      }
    });
  }

 private:
  static int64_t index_at(const View& indices, int64_t words, int64_t row) {
    const char* from = indices.data;
    for (int dim = indices.dims - 2; dim >= 0; row /= indices.sizes[dim--])
      from += 4 * (row % indices.sizes[dim]) * indices.strides[dim];
    int32_t narrow = 0;
    int64_t wide = 0;
    words == 1 ? std::memcpy(&narrow, from, sizeof(narrow))
               : std::memcpy(&wide, from, sizeof(wide));
    return words == 1 ? narrow : wide;
  }

  const size_t indices_, table_, result_;
};

class AttentionInstruction : public Instruction {
 public:
  explicit AttentionInstruction(const AttentionSteps& steps) : steps_(steps) {}

  void run(Frame& frame) const override {
    Attention call{frame[steps_.query],  frame[steps_.key], frame[steps_.value],
                   frame[steps_.result], std::nullopt,      steps_.scale,
                   steps_.cap,           steps_.causal,     steps_.format,
                   steps_.may_round};
    if (steps_.mask) call.mask = frame[*steps_.mask];
    attend(frame.context, call);
  }

 private:
  const AttentionSteps steps_;
};

}  // namespace

int64_t task_rows(const Context& context, int64_t rows, int64_t cols, int64_t unit) {
  const int64_t values = std::clamp(rows * cols / context.threads, kRowsTask / 4, kRowsTask);
  return even_piece(rows, max(1, values / cols), unit);
}

Pointwise Formula::bind(const Frame& frame) const {
  Pointwise::Operands views{};
  for (size_t i = 0; i < operands.size(); ++i) views[i] = &frame[operands[i]];
  return {terms, views, frame[result]};
}

InstructionPointer make_pointwise(Formula formula) {
  check_terms(formula.terms, formula.operands.size(), false);
  return std::make_shared<PointwiseInstruction>(std::move(formula));
}

InstructionPointer make_norm(size_t input, bool centres, float epsilon, Formula formula,
                             std::optional<Reuse> reuse) {
  check_terms(formula.terms, formula.operands.size(), true);
  return std::make_shared<NormInstruction>(input, centres, epsilon, std::move(formula), reuse);
}

InstructionPointer make_lookup(size_t indices, size_t table, size_t result) {
  return std::make_shared<LookupInstruction>(indices, table, result);
}

InstructionPointer make_attention(const AttentionSteps& steps) {
  return std::make_shared<AttentionInstruction>(steps);
}

}  // namespace mp
