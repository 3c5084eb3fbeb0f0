// A static program for emulators, linked from the objects that the extension is made of.
//   check_backends       prints the ranking, and tries the automatic choice
//   check_backends NAME  checks that backend's table, and whole products on it
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "backends/built_in.h"
#include "backends/selection.h"
#include "backends/verify/verify.h"
#include "gemm/matrix.h"
#include "ops/frozen.h"

namespace mp {
namespace {

struct Case {
  mp_dtype format;
  int64_t m, n, k;
  bool transposed;
};

// Ragged sizes that reach each route. The longest K takes more than one block of any kernel.
constexpr Case kCases[] = {{MP_BF16, 73, 90, 139, false}, {MP_E4M3, 74, 83, 131, true},
                           {MP_BF16, 17, 49, 1100, true}, {MP_F16, 19, 37, 41, false},
                           {MP_E4M3, 3, 45, 130, false},  {MP_BF16, 2, 45, 130, true}};

// Four significant bits, which every format here holds.
std::vector<float> draw(int64_t count, std::minstd_rand& random) {
  std::vector<float> values(count);
  for (float& value : values) {
    const auto significand = static_cast<float>(static_cast<int>(random() % 31) - 15);
    value = significand / static_cast<float>(1U << (random() % 9));
  }
  return values;
}

// Compares one product with the same in double, and prints the kernel that it took.
bool check_product(const Case& test) {
  std::minstd_rand random(test.k);
  const std::vector<float> a = draw(test.m * test.k, random);
  const std::vector<float> b = draw(test.n * test.k, random);
  const auto source = [&](const std::vector<float>& values, int64_t rows) {
    return MatrixSource({values.data(), MP_F32, test.format}, test.transposed ? 1 : test.k,
                        test.transposed ? rows : 1);
  };
  std::vector<float> out(test.m * test.n, NAN);
  std::vector<Trace> traces;
  multiply({current_backend(), 1, false, &traces},
           {source(a, test.m), source(b, test.n), MatrixSink({out.data(), MP_F32}, test.n), 1,
            test.m, test.n, test.k});

  double error = 0;
  double energy = 0;
  for (int64_t row = 0; row < test.m; ++row) {
    for (int64_t col = 0; col < test.n; ++col) {
      double sum = 0;
      for (int64_t k = 0; k < test.k; ++k) {
        sum += test.transposed ? double{a[k * test.m + row]} * b[k * test.n + col]
                               : double{a[row * test.k + k]} * b[col * test.k + k];
      }
      error += (out[row * test.n + col] - sum) * (out[row * test.n + col] - sum);
      energy += sum * sum;
    }
  }
  const Trace& trace = traces.at(0);
  const double relative = std::sqrt(error / energy);
  std::printf("product on %s: error %.1e, redone %.2f\n", trace.kernel.c_str(), relative,
              trace.redone);
  // A redone product would say nothing about the kernel.
  return relative < (trace.kernel.find("_i16_") != std::string::npos ? 1e-3 : 2e-6) &&
         trace.redone == 0;
}

// Rows of -128, of 127 and of any codes meet channels of each kind.
bool check_int8_product(int64_t depth) {
  constexpr int64_t kRows = 35;
  constexpr int64_t kChannels = 19;
  std::minstd_rand random(depth);
  const auto draw_codes = [&](int64_t rows) {
    std::vector<int8_t> codes(rows * depth);
    for (int64_t i = 0; i < rows * depth; ++i) {
      const int kinds[] = {-128, 127, static_cast<int>(random() % 256) - 128};
      codes[i] = static_cast<int8_t>(kinds[i / depth % 3]);
    }
    return codes;
  };
  std::vector<int8_t> input = draw_codes(kRows);
  const std::vector<int8_t> weights = draw_codes(kChannels);
  std::vector<int32_t> out(kRows * kChannels);
  std::vector<Trace> traces;
  const Backend& backend = current_backend();
  frozen_linear({backend, 1, false, &traces},
                {{input.data(), MP_I8, kRows * depth}, kRows, Coding{Coding::Rule::kGiven}},
                {weights.data(), MP_I8, kChannels, depth, {}}, {out.data(), MP_I32});

  int wrong = 0;
  for (int64_t i = 0; i < kRows * kChannels; ++i) {
    const int8_t* row = &input[i / kChannels * depth];
    const int sum = std::inner_product(row, row + depth, &weights[i % kChannels * depth], 0);
    if (out[i] != sum) ++wrong;
  }
  std::printf("product on %s: %d wrong sums\n", traces.at(0).kernel.c_str(), wrong);
  return wrong == 0;
}

// 1 + 2^-30 shows how a unit rounds its sums.
void print_rounding() {
  constexpr int64_t kSide = 32;
  std::vector<float> values(kSide * kSide);
  values[0] = 1;
  values[1] = 0x1p-15F;
  const MatrixSource source({values.data(), MP_F32, MP_BF16}, kSide, 1);
  std::vector<float> out(kSide * kSide);
  multiply({current_backend(), 1, true, nullptr},
           {source, source, MatrixSink({out.data(), MP_F32}, kSide), 1, kSide, kSide, kSide});
  std::printf("1 + 2^-30 = %a\n", out[0]);
}

bool check_choice() {
  for (const Candidate& candidate : rank_backends()) {
    std::printf("%s %s: %s\n", candidate.usable ? "usable" : "unusable", candidate.name.c_str(),
                candidate.reason.c_str());
  }
  std::printf("chosen %s\n", current_backend().name);
  std::printf("L2 %d KiB\n", static_cast<int>(this_cpu().l2_bytes >> 10));
  print_rounding();
  return check_product(kCases[0]) && check_int8_product(71);
}

bool check_backend(const std::string& name) {
  select_backend(name);
  bool passed = true;
  for (const mp_backend* table : built_in_tables()) {
    if (name != table->name) continue;
    for (const std::string& failure : verify(*table, Effort::kThorough)) {
      std::puts(failure.c_str());
      passed = false;
    }
  }
  for (const Case& test : kCases) passed = check_product(test) && passed;
  return check_int8_product(MP_INT8_BLOCK + 71) && passed;
}

}  // namespace
}  // namespace mp

int main(int count, char** arguments) try {
  return (count == 2 ? mp::check_backend(arguments[1]) : mp::check_choice()) ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 2;
}
