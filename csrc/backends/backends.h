// The backends of this process, and the one in use. None is used before it has passed a
// self-check. Every function here is thread-safe.
#pragma once

#include <bitset>
#include <optional>
#include <string>
#include <vector>

#include "backends/entries.h"
#include "backends/rates.h"

namespace mp {

// A table with its gaps filled. These may still be null: gemm_i16, gemm_bf16, the entries that go
// with a plug-in's own (direct_*, quantize_transposed), and those that only plug-ins have.
struct Backend : mp_backend {
  // What a plug-in took from a built-in backend. A built-in one counts every entry as its own.
  std::bitset<kEntryCount> borrowed;
  const char* lender = nullptr;
  Rates rates{};

  [[nodiscard]] bool borrows(Entry entry) const { return borrowed[static_cast<size_t>(entry)]; }
  [[nodiscard]] std::string owner_of(Entry entry) const { return borrows(entry) ? lender : name; }
};

struct BackendStatus {
  mp_backend table;  // a plug-in's holds only its own entries
  std::string reason;
  bool is_plugin;
  std::optional<std::vector<std::string>> failures;  // of the self-check, once it has run
};

// Those that this CPU can run: the built-in ones, best first, and then the plug-ins.
std::vector<BackendStatus> usable_backends();

// A built-in backend, whether or not this CPU can run it: only for planning. Throws
// std::invalid_argument if it was not built.
Backend describe_backend(const std::string& name);

// Throws std::runtime_error if every backend fails its self-check.
const Backend& current_backend();

// An empty name restores the automatic choice. Throws std::invalid_argument, and changes nothing,
// if the backend is unusable or fails its self-check.
void select_backend(const std::string& name, std::string chooser = "");

// The `chooser` of the backend in use, or nothing if the choice is automatic.
std::string backend_chooser();

// Returns the plug-in's name, or throws std::invalid_argument. Adding a library again changes
// nothing, so an import that failed can be repeated. `ranks_first` puts it at the head
// of the automatic choice, which is how tests see a step down on a healthy machine.
std::string add_plugin(const std::string& path, bool ranks_first = false);

// `warn` hears of each backend that the automatic choice passes over. It may throw.
void set_warning_handler(void (*warn)(const std::string& message));

}  // namespace mp
