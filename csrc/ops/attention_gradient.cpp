#include "ops/attention_gradient.h"

#include <cmath>

#include "base/scratch.h"
#include "base/threads.h"

namespace mp {
namespace {

constexpr int64_t kGradientScores = 32768;  // of a block, whose two arrays then stay in L2
constexpr int64_t kLeastGradientRows = 96;  // which share the packing of keys and values

MatrixSink adding_to(float* totals, int64_t stride) {
  Output output{totals, MP_F32};
  output.adds = true;
  return {output, stride};
}

// The gradients of one head of keys and values, and of all the queries that it serves.
//
// A block has all the keys that its queries see, so the weights and their mean gradient are
// computed from the same numbers, and nothing of the forward pass's rounding enters them.
class HeadGradients {
 public:
  HeadGradients(const Context& context, const Attention& call, const AttentionGradients& out,
                int64_t batch, int64_t head)
      : context_(context),
        call_(call),
        out_(out),
        batch_(batch),
        head_(head),
        keys_(call.key.sizes[2]),
        depth_(call.key.sizes[3]),
        features_(call.value.sizes[3]),
        height_(
            even_piece(call.query.sizes[2], max(kLeastGradientRows, kGradientScores / keys_), 1)),
        stride_(odd_stride(keys_)),
        weights_(scratch_.take<float>(height_ * stride_)),
        moves_(scratch_.take<float>(height_ * stride_)),
        key_totals_(scratch_.take_zeroed<float>(keys_ * depth_)),
        value_totals_(scratch_.take_zeroed<float>(keys_ * features_)),
        states_(scratch_.take<mp_softmax_row>(height_)) {}

  void run() {
    const int64_t group = call_.query.sizes[1] / call_.key.sizes[1];
    const int64_t queries = call_.query.sizes[2];
    for (int64_t head = head_ * group; head < (head_ + 1) * group; ++head) {
      for (int64_t first = 0; first < queries; first += height_) {
        add_block(head, first, min(height_, queries - first));
      }
    }
    store(key_totals_, depth_, out_.key, head_, 0, keys_, call_.logit_scale());
    store(value_totals_, features_, out_.value, head_, 0, keys_, 1.0F);
  }

 private:
  // With the positions as its rows or, if `crossed`, along its depth.
  [[nodiscard]] MatrixSource source(const View& view, int64_t head, int64_t first,
                                    bool crossed) const {
    return {rounded_to(call_.format, view, head_of(view, batch_, head, first)),
            crossed ? 1 : view.strides[2], crossed ? view.strides[2] : 1};
  }

  // Only a bf16 unit is worth rounding these for.
  [[nodiscard]] MatrixSource scores(const float* data, bool crossed) const {
    const bool rounds = call_.format == MP_BF16 && context_.backend.gemm_bf16 != nullptr;
    return {
        {data, MP_F32, rounds ? MP_BF16 : MP_F32}, crossed ? 1 : stride_, crossed ? stride_ : 1};
  }

  void store(const float* sums, int64_t stride, const View& view, int64_t head, int64_t first,
             int64_t rows, float scale) const {
    MatrixSink({head_of(view, batch_, head, first), view.type, scale}, view.strides[2])
        .store(context_.backend, {0, 0, rows, 0, view.sizes[3]}, sums, stride);
  }

  // Starts each query's softmax, and returns the keys that any of them sees.
  Keys find_keys(int64_t head, int64_t first, int64_t rows) {
    Keys seen{0, 0};
    Sight sight{};
    for (int64_t row = 0; row < rows; ++row) {
      sight = call_.sight(batch_, head, first + row, sight);
      const auto& [mask, keys, line] = sight;
      if (row == 0) first_line_ = line;
      states_[row] = {mask, keys.is_empty() ? 0 : keys.end, -INFINITY, 0.0F};
      seen = seen.with(keys);
    }
    for (mp_softmax_row* state = states_; call_.mask && state != states_ + rows; ++state) {
      state->mask = advance(state->mask, seen.first * size_of(call_.mask->type));
      state->end = max(0, state->end - seen.first);
    }
    return seen;
  }

  void add_block(int64_t head, int64_t first, int64_t rows) {
    const Keys seen = find_keys(head, first, rows);
    const int64_t cols = seen.end - seen.first;
    if (cols <= 0) {
      Scratch scratch;
      return store(scratch.take_zeroed<float>(depth_), 0, out_.query, head, first, rows, 1.0F);
    }
    const auto multiply_into = [&](const Source& a, const Source& b, const Sink& sink, int64_t m,
                                   int64_t n,
                                   int64_t k) { multiply(context_, {a, b, sink, 1, m, n, k}); };
    multiply_into(source(call_.query, head, first, false),
                  source(call_.key, head_, seen.first, false),
                  MatrixSink({weights_, MP_F32}, stride_), rows, cols, depth_);
    // Exactly, since what the values have in common cancels afterwards, and an error would stay.
    multiply(
        {context_.backend, context_.threads, true},
        {source(call_.result, head, first, false), source(call_.value, head_, seen.first, false),
         MatrixSink({moves_, MP_F32}, stride_), 1, rows, cols, features_});
    constexpr int64_t kRows = 8;
    parallel_for(ceil_div(rows, kRows), context_.threads, [&](int64_t task) {
      through_softmax(task * kRows, min(kRows, rows - task * kRows), seen);
    });
    const Output queries{head_of(out_.query, batch_, head, first), out_.query.type,
                         call_.logit_scale()};
    multiply_into(scores(moves_, false), source(call_.key, head_, seen.first, true),
                  MatrixSink(queries, out_.query.strides[2]), rows, depth_, cols);
    multiply_into(scores(moves_, true), source(call_.query, head, first, true),
                  adding_to(key_totals_ + seen.first * depth_, depth_), cols, depth_, rows);
    multiply_into(scores(weights_, true), source(call_.result, head, first, true),
                  adding_to(value_totals_ + seen.first * features_, features_), cols, features_,
                  rows);
  }

  // Turns scores into weights, and the weights' gradients into the logits'.
  void through_softmax(int64_t first, int64_t rows, Keys seen) const {
    const Backend& backend = context_.backend;
    const int64_t cols = seen.end - seen.first;
    alignas(64) float unused[32] = {};
    const mp_softmax_args args{weights_ + first * stride_,
                               unused,
                               states_ + first,
                               rows,
                               cols,
                               stride_,
                               1,
                               0,
                               call_.logit_scale(),
                               0.0F,
                               call_.mask ? call_.mask->type : MP_F32};
    backend.softmax(&args);
    for (int64_t row = first; row < first + rows; ++row) {
      float* const weights = weights_ + row * stride_;
      float* const moves = moves_ + row * stride_;
      const auto apply = [&](mp_function function, float* values, const float* other,
                             int64_t step) {
        const mp_pointwise_args each{values, other, values, 1, cols, 0, 0, 0, step, function};
        backend.pointwise(&each);
      };
      const auto drop = [&](float* values) {
        if (call_.dropout)
          call_.dropout->apply(backend, first_line_ + row, seen.first, states_[row].end, values);
      };
      drop(moves);
      const float total = states_[row].total;
      const float share = total == 0.0F ? 0.0F : 1.0F / total;
      apply(MP_MULTIPLY, weights, &share, 0);
      alignas(64) float mean[32] = {};
      const mp_few_rows_args dot{weights, {moves, 1, cols, stride_, MP_F32, 0}, mean, 1, stride_,
                                 32};
      backend.few_rows(&dot);
      apply(MP_SUBTRACT, moves, mean, 0);
      apply(MP_MULTIPLY, moves, weights, 1);
      drop(weights);
    }
  }

  const Context& context_;
  const Attention& call_;
  const AttentionGradients& out_;
  const int64_t batch_, head_, keys_, depth_, features_, height_, stride_;
  Scratch scratch_;
  float* const weights_;
  float* const moves_;  // the gradients of those
  float* const key_totals_;
  float* const value_totals_;
  mp_softmax_row* const states_;
  int64_t first_line_ = 0;  // of the block, for dropout
};

}  // namespace

void attend_backward(const Context& context, const Attention& call, const AttentionGradients& out) {
  call.check();
  const auto fits = [](const View& gradient, const View& operand) {
    return gradient.is_float() && gradient.has_sizes_of(operand) &&
           (gradient.sizes[3] == 1 || gradient.strides[3] == 1);
  };
  expect(fits(out.query, call.query) && fits(out.key, call.key) && fits(out.value, call.value) &&
             call.cap == 0.0F && call.result.count() > 0 && call.key.count() > 0,
         "attention's gradients must match its operands, and none may be empty");
  const int64_t shared = call.key.sizes[1];
  const int64_t heads = call.key.sizes[0] * shared;
  // With too few heads, the threads share each product.
  const bool by_head = heads >= context.threads;
  const Context inner{context.backend, by_head ? 1 : context.threads, context.exact};
  parallel_for(heads, by_head ? context.threads : 1, [&](int64_t head) {
    HeadGradients(inner, call, out, head / shared, head % shared).run();
  });
}

}  // namespace mp
