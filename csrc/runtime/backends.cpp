#include "runtime/backends.h"

#include <atomic>
#include <stdexcept>

#include "runtime/built_in.h"
#include "runtime/selection.h"
#include "runtime/text.h"

namespace mp {
namespace {

void borrow_missing(mp_backend& table, const mp_backend& lender) {
  const auto borrow = [&](auto entry) {
    if (table.*entry == nullptr) table.*entry = lender.*entry;
  };
  borrow(&mp_backend::convert);
  borrow(&mp_backend::transpose);
  borrow(&mp_backend::epilogue);
  borrow(&mp_backend::few_rows);
  borrow(&mp_backend::quantize);
  borrow(&mp_backend::measure);
  borrow(&mp_backend::gemm_f32);
  borrow(&mp_backend::gemm_i16);
  borrow(&mp_backend::gemm_bf16);
}

mp_backend resolve(const std::vector<Candidate>& ranked, const Candidate& candidate) {
  mp_backend table{};
  for (const mp_backend* built_in : built_in_tables()) {
    if (candidate.name == built_in->name) table = *built_in;
  }
  for (const Candidate& other : ranked) {
    if (other.name == candidate.extends) borrow_missing(table, resolve(ranked, other));
  }
  return table;
}

const std::vector<Backend>& registry() {
  static const std::vector<Backend> backends = [] {
    std::vector<Backend> usable;
    const std::vector<Candidate> ranked = rank_backends(this_cpu());
    for (const Candidate& candidate : ranked) {
      if (candidate.usable) usable.push_back({resolve(ranked, candidate), candidate.reason});
    }
    return usable;
  }();
  return backends;
}

std::atomic<const Backend*> selected{nullptr};

}  // namespace

std::vector<const Backend*> usable_backends() {
  std::vector<const Backend*> backends;
  for (const Backend& backend : registry()) backends.push_back(&backend);
  return backends;
}

const Backend& current_backend() {
  const Backend* backend = selected;
  return backend != nullptr ? *backend : registry().front();
}

void select_backend(const std::string& name) {
  if (name.empty()) {
    selected = nullptr;
    return;
  }
  std::vector<std::string> names;
  for (const Backend& backend : registry()) {
    if (name == backend.name) {
      selected = &backend;
      return;
    }
    names.emplace_back(backend.name);
  }
  std::string problem = "is unknown";
  for (const Candidate& candidate : rank_backends(this_cpu())) {
    if (name == candidate.name) problem = "cannot run here: " + candidate.reason;
  }
  throw std::invalid_argument("backend '" + name + "' " + problem + "; choose from " + join(names));
}

}  // namespace mp
