#include "backends/verify/verify.h"

#include <cfenv>

#include "backends/entries.h"
#include "backends/verify/checks.h"

namespace mp {
namespace {

// The caller may flush subnormals, which would change the expected values.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&saved_); }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;

 private:
  std::fenv_t saved_{};
};

const char* malformed_name(const char* name) {
  if (name == nullptr || *name == '\0') return "name is missing";
  for (const char* letter = name; *letter != '\0'; ++letter) {
    if (*letter < ' ' || *letter > '~') return "name must be printable ASCII";
  }
  return nullptr;
}

const char* malformed_field(const mp_int8_kernel* kernel) {
  if (const char* problem = malformed_name(kernel->name)) return problem;
  if (kernel->lanes < 8 || kernel->lanes > 64 || kernel->lanes % 8 != 0) {
    return "lanes must be a multiple of 8, from 8 to 64";
  }
  if (kernel->note_bytes < 0 || kernel->note_bytes > 65536 || kernel->note_bytes % 64 != 0) {
    return "note_bytes must be a multiple of 64, up to 65536";
  }
  if (kernel->prepare == nullptr) return "prepare is missing";
  if (kernel->multiply == nullptr) return "multiply is missing";
  if (kernel->few_rows == nullptr) return "few_rows is missing";
  return nullptr;
}

const char* malformed_field(const mp_codes_kernel* kernel) {
  if (const char* problem = malformed_name(kernel->name)) return problem;
  if (kernel->mr < 1 || kernel->mr > 64) return "mr must be from 1 to 64";
  if (kernel->nr < 1 || kernel->nr > 64 || kernel->nr % MP_PANEL_COLS != 0) {
    return "nr must be a multiple of MP_PANEL_COLS, up to 64";
  }
  if (kernel->pack_a == nullptr) return "pack_a is missing";
  if (kernel->pack_b == nullptr) return "pack_b is missing";
  return kernel->multiply == nullptr ? "multiply is missing" : nullptr;
}

const char* malformed_field(const mp_direct_kernel* kernel) {
  if (kernel->scan == nullptr) return "scan is missing";
  return kernel->multiply == nullptr ? "multiply is missing" : nullptr;
}

const char* malformed_field(const mp_indirect_kernel* kernel) {
  if (kernel->scan == nullptr) return "scan is missing";
  if (kernel->pack_b == nullptr) return "pack_b is missing";
  if (kernel->pair == nullptr) return "pair is missing";
  return kernel->multiply == nullptr ? "multiply is missing" : nullptr;
}

const char* malformed_field(const mp_gemm_kernel* kernel) {
  if (const char* problem = malformed_name(kernel->name)) return problem;
  if (kernel->mr < 1 || kernel->mr > 64) return "mr must be from 1 to 64";
  if (kernel->nr < 1 || kernel->nr > 64) return "nr must be from 1 to 64";
  if (kernel->depth_block < 32 || kernel->depth_block > 2048 || kernel->depth_block % 32 != 0) {
    return "depth_block must be a multiple of 32, from 32 to 2048";
  }
  if (kernel->pack_a == nullptr) return "pack_a is missing";
  if (kernel->pack_b == nullptr) return "pack_b is missing";
  if (kernel->multiply == nullptr) return "multiply is missing";
  return nullptr;
}

template <class Args>
const char* malformed_field(void (* /*function*/)(const Args*)) {
  return nullptr;
}

}  // namespace

std::vector<std::string> malformed_fields(const mp_backend& table) {
  std::vector<std::string> problems;
  for_each_entry([&](Entry, const char* name, auto member) {
    const char* problem = table.*member == nullptr ? nullptr : malformed_field(table.*member);
    if (problem != nullptr) problems.push_back(std::string(name) + ": " + problem);
  });
  if (table.quantize_transposed != nullptr && table.quantize == nullptr) {
    problems.emplace_back("quantize_transposed: the same table must have quantize");
  }
  if (table.direct_bf16 != nullptr && table.gemm_bf16 == nullptr) {
    problems.emplace_back("direct_bf16: the same table must have gemm_bf16");
  }
  if (table.direct_f32 != nullptr && table.gemm_f32 == nullptr) {
    problems.emplace_back("direct_f32: the same table must have gemm_f32");
  }
  return problems;
}

std::vector<std::string> verify(const mp_backend& table, Effort effort, const std::string& only) {
  std::vector<std::string> failures = malformed_fields(table);
  if (!failures.empty()) return failures;
  const DefaultRounding rounding;
#define MP_CHECK(name)                                            \
  if (table.name != nullptr && (only.empty() || only == #name)) { \
    Trial trial(#name, effort, failures);                         \
    check_##name(trial, table);                                   \
  }
  MP_ENTRIES(MP_CHECK)
#undef MP_CHECK
  return failures;
}

}  // namespace mp
