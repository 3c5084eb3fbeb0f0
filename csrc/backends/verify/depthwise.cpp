// Checks `depthwise` and `depthwise_gradient`.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

// Two rows. The input is read at every second pixel, and the taps are stored in reverse.
class Case {
 public:
  Case(Trial& trial, int64_t taps, int64_t cols, int64_t channels)
      : input(trial, MP_F32, 2 * (2 * cols + taps), channels, 16, Fill::kNan),
        weights(trial, MP_F32, taps + 1, channels, 16, Fill::kNan),
        output(trial, MP_F32, 2 * cols, channels, 32, Fill::kMark),
        taps_(taps),
        cols_(cols) {
    trial.begin(printed("%" PRId64 " taps, %" PRId64 " columns, %" PRId64 " channels", taps, cols,
                        channels));
    for (Grid* grid : {&input, &weights, &output}) {
      grid->each([&](int64_t row, int64_t col) {
        grid->set(row, col, static_cast<float>(trial.integer(99)));
      });
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      input_offsets_.push_back((tap + 2) * input.stride);
      weight_offsets_.push_back(weight_row(tap) * weights.stride);
    }
  }

  void run(void (*kernel)(const mp_depthwise_args*)) const {
    const mp_depthwise_args args{input.at<float>(),
                                 weights.at<float>(),
                                 output.at<float>(),
                                 input_offsets_.data(),
                                 weight_offsets_.data(),
                                 taps_,
                                 2,
                                 cols_,
                                 input.cols,
                                 input.rows / 2 * input.stride,
                                 2 * input.stride,
                                 cols_ * output.stride,
                                 output.stride};
    kernel(&args);
  }

  [[nodiscard]] int64_t weight_row(int64_t tap) const { return taps_ - tap; }
  [[nodiscard]] double under(int64_t pixel, int64_t tap, int64_t channel) const {
    return input.get(pixel / cols_ * (input.rows / 2) + pixel % cols_ * 2 + tap + 2, channel);
  }

  Grid input, weights, output;

 private:
  const int64_t taps_, cols_;
  std::vector<int64_t> input_offsets_, weight_offsets_;
};

}  // namespace

void check_depthwise(Trial& trial, const mp_backend& table) {
  for (const int64_t cols : trial.sizes(19, {1, 3, 7, 11})) {
    const int64_t taps = cols * 4 % 11;
    const Case test(trial, taps, cols, 16 * (1 + cols % 2));
    test.run(table.depthwise);
    test.output.each([&](int64_t pixel, int64_t channel) {
      double sum = 0;
      for (int64_t tap = 0; tap < taps; ++tap) {
        sum += test.under(pixel, tap, channel) * test.weights.get(test.weight_row(tap), channel);
      }
      trial.expect("output", pixel, channel, test.output.get(pixel, channel), sum);
    });
  }
}

void check_depthwise_gradient(Trial& trial, const mp_backend& table) {
  for (const int64_t taps : trial.sizes(27, {16})) {
    const Case test(trial, taps, 1 + taps % 7, 16 * (2 - taps % 2));
    std::vector<double> expected;
    test.weights.each([&](int64_t row, int64_t channel) {
      double sum = test.weights.get(row, channel);
      for (int64_t pixel = 0; pixel < test.output.rows && row > 0; ++pixel) {
        sum += test.under(pixel, test.weight_row(row), channel) * test.output.get(pixel, channel);
      }
      expected.push_back(sum);
    });
    test.run(table.depthwise_gradient);
    test.weights.each([&](int64_t row, int64_t channel) {
      trial.expect("weights", row, channel, test.weights.get(row, channel),
                   expected[row * test.weights.cols + channel]);
    });
  }
}

}  // namespace mp
