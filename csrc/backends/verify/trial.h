// The checking of one entry: its cases, their random inputs and their failures.
#pragma once

#include <initializer_list>

#include "backends/verify/verify.h"

namespace mp {

// printf, to a string.
__attribute__((format(printf, 1, 2))) std::string printed(const char* format, ...);

class Trial {
 public:
  Trial(const char* entry, Effort effort, std::vector<std::string>& failures);

  [[nodiscard]] bool thorough() const { return effort_ == Effort::kThorough; }

  // 1 to `most` if thorough, and otherwise `few`.
  [[nodiscard]] std::vector<int64_t> sizes(int64_t most, std::initializer_list<int64_t> few) const;

  // Starts a case. Only a case's first failure is kept, and only an entry's first few.
  void begin(std::string description);
  void fail(const std::string& problem);

  // Fails if the two differ by more than `tolerance`. NaN equals NaN.
  void expect(const char* what, int64_t row, int64_t col, double actual, double expected,
              double tolerance = 0.0) {
    if (actual != expected) judge(what, row, col, actual, expected, tolerance);
  }

  // The same sequence on every machine.
  uint32_t bits() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return static_cast<uint32_t>(state_ >> 32);
  }
  // From -limit to limit.
  int32_t integer(int32_t limit) { return static_cast<int32_t>(bits() % (2 * limit + 1)) - limit; }
  // From -1 to 1, with a full significand.
  float real() { return static_cast<float>(static_cast<int32_t>(bits())) * 0x1p-31F; }

 private:
  void judge(const char* what, int64_t row, int64_t col, double actual, double expected,
             double tolerance);

  const char* entry_;
  Effort effort_;
  std::vector<std::string>& failures_;
  std::string case_;
  bool case_failed_ = false;
  int failed_cases_ = 0;
  uint64_t state_ = 1;
};

}  // namespace mp
