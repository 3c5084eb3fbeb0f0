#include "backends/verify/trial.h"

#include <cinttypes>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <numeric>

namespace mp {

std::string printed(const char* format, ...) {
  char text[256];
  va_list values;
  va_start(values, format);
  std::vsnprintf(text, sizeof(text), format, values);
  va_end(values);
  return text;
}

Trial::Trial(const char* entry, Effort effort, std::vector<std::string>& failures)
    : entry_(entry), effort_(effort), failures_(failures) {}

std::vector<int64_t> Trial::sizes(int64_t most, std::initializer_list<int64_t> few) const {
  if (!thorough()) return few;
  std::vector<int64_t> all(most);
  std::iota(all.begin(), all.end(), 1);
  return all;
}

void Trial::begin(std::string description) {
  case_ = std::move(description);
  case_failed_ = false;
}

void Trial::fail(const std::string& problem) {
  constexpr int kMaxFailures = 3;
  if (case_failed_) return;
  case_failed_ = true;
  if (++failed_cases_ <= kMaxFailures) {
    failures_.push_back(std::string(entry_) + ": " + case_ + ": " + problem);
  }
}

void Trial::judge(const char* what, int64_t row, int64_t col, double actual, double expected,
                  double tolerance) {
  if (case_failed_ || (std::isnan(actual) && std::isnan(expected))) return;
  if (std::isfinite(expected) && std::abs(actual - expected) <= tolerance) return;
  fail(printed("%s[%" PRId64 "][%" PRId64 "] is %.9g, not %.9g", what, row, col, actual, expected));
}

}  // namespace mp
