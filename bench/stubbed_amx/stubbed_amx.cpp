// Times a Linear's forward pass on the AMX backend, whose tile instructions do nothing in this
// build. Its results are therefore meaningless.
//
// usage: stubbed_amx M K N REPEATS
// Each line of output is: the precision, and the cycles that the tiles would need, that were spent
// in the multiply kernel, and that were spent outside it.
#include <x86intrin.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "base/scratch.h"
#include "ops/frozen.h"
#include "ops/linear.h"

namespace mp {
namespace {

uint64_t kernel_ticks = 0;

template <class Args>
struct Timed {
  static inline void (*kernel)(const Args*) = nullptr;

  static void run(const Args* args) {
    const uint64_t start = __rdtsc();
    kernel(args);
    kernel_ticks += __rdtsc() - start;
  }
};

// A copy of the kernel, which adds to `kernel_ticks`.
template <class Kernel, class Args>
const Kernel* timed(const Kernel* original, void (*Kernel::*multiply)(const Args*)) {
  static Kernel copy = *original;
  Timed<Args>::kernel = original->*multiply;
  copy.*multiply = Timed<Args>::run;
  return &copy;
}

// The counter runs at a fixed rate, and the core does not. A multiply takes three of its cycles.
double cycles_in_a_tick() {
  constexpr int kMultiplies = 20000;
  uint64_t value = 3;
  const uint64_t start = __rdtsc();
  for (int i = 0; i < kMultiplies; ++i) asm volatile("imul %0, %0" : "+r"(value));
  return 3.0 * kMultiplies / static_cast<double>(__rdtsc() - start);
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

template <class Call>
void report(const char* name, double tile_cycles, int64_t repeats, Call call) {
  call();
  std::vector<double> inside;
  std::vector<double> outside;
  for (int64_t i = 0; i < repeats; ++i) {
    kernel_ticks = 0;
    const uint64_t start = __rdtsc();
    call();
    const uint64_t ticks = __rdtsc() - start;
    const double rate = cycles_in_a_tick();
    inside.push_back(rate * static_cast<double>(kernel_ticks));
    outside.push_back(rate * static_cast<double>(ticks - kernel_ticks));
  }
  std::printf("%s %.0f %.0f %.0f\n", name, tile_cycles, median(inside), median(outside));
}

// Normally distributed, since the int8 kernel's time depends on how many values are outliers.
Array random_bf16(const Context& context, int64_t count, Scratch& scratch) {
  static std::minstd_rand generator;  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  std::generate(values.begin(), values.end(), [&] { return normal(generator); });
  const Array result{scratch.take<uint16_t>(count), MP_BF16, count};
  cast(context, {values.data(), MP_F32, count}, result);
  return result;
}

void measure(int64_t m, int64_t k, int64_t n, int64_t repeats) {
  Backend backend = describe_backend("amx");
  backend.gemm_bf16 = timed(backend.gemm_bf16, &mp_gemm_kernel::multiply);
  backend.direct_bf16 = timed(backend.direct_bf16, &mp_direct_kernel::multiply);
  backend.gemm_codes = timed(backend.gemm_codes, &mp_codes_kernel::multiply);
  const Context context{backend};
  Scratch scratch;
  const Array input = random_bf16(context, m * k, scratch);
  const Array weight = random_bf16(context, n * k, scratch);
  const Array output{scratch.take<uint16_t>(m * n), MP_BF16, m * n};
  const auto products = static_cast<double>(m * k * n);

  report("bf16", products / backend.rates.bf16, repeats,
         [&] { Linear({m, k, n, false}).forward(context, {}, {input, weight, {}, {}, output}); });

  auto* const codes = scratch.take<int8_t>(n * k);
  auto* const scales = scratch.take<float>(n);
  auto* const panels = scratch.take<char>(packed_bytes(1, n, k));
  round_weights(context, weight, n, codes, scales);
  pack_weight(context, {codes, MP_I8, n, k, {}}, 1, panels);
  report("int8", products / backend.rates.int8, repeats, [&] {
    frozen_linear(context, {input, m, Coding{Coding::Rule::kDynamic}},
                  {panels, MP_I8, n, k, {scales, 1, k, 1}, 1}, {output.data, MP_BF16});
  });
}

}  // namespace
}  // namespace mp

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): it prints the cause
  std::vector<int64_t> numbers;
  for (int i = 1; i < count; ++i) numbers.push_back(std::strtoll(words[i], nullptr, 10));
  if (numbers.size() != 4 || *std::min_element(numbers.begin(), numbers.end()) < 1) {
    std::puts("usage: stubbed_amx M K N REPEATS");
    return 2;
  }
  mp::measure(numbers[0], numbers[1], numbers[2], numbers[3]);
}
