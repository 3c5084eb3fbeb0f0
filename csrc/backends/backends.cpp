#include "backends/backends.h"

#include <atomic>
#include <list>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "backends/built_in.h"
#include "backends/plugins.h"
#include "backends/selection.h"
#include "backends/verify/verify.h"
#include "base/text.h"

namespace mp {
namespace {

// Returns which entries it filled.
std::bitset<kEntryCount> borrow_missing(mp_backend& table, const mp_backend& lender) {
  std::bitset<kEntryCount> borrowed;
  for_each_entry([&](Entry entry, const char*, auto member) {
    if (table.*member != nullptr || lender.*member == nullptr) return;
    table.*member = lender.*member;
    borrowed.set(static_cast<size_t>(entry));
  });
  return borrowed;
}

// A borrowed entry is dropped if it only fits the lender's own, and an old one if the plug-in has
// its successor.
void drop_mismatched(Backend& backend) {
  const auto owns = [&](Entry entry) { return !backend.borrows(entry); };
  if (owns(Entry::sink)) backend.epilogue = nullptr;
  if (owns(Entry::gemm_codes)) backend.gemm_i8 = nullptr;
  if (owns(Entry::quantize) != owns(Entry::quantize_transposed)) {
    backend.quantize_transposed = nullptr;
  }
  if (owns(Entry::gemm_bf16) != owns(Entry::direct_bf16)) backend.direct_bf16 = nullptr;
  if (owns(Entry::gemm_f32) != owns(Entry::direct_f32)) backend.direct_f32 = nullptr;
  // These would bypass whatever the plug-in has.
  if (!owns(Entry::indirect_bf16)) backend.indirect_bf16 = nullptr;
  if (!owns(Entry::depthwise_bf16)) backend.depthwise_bf16 = nullptr;
}

mp_backend resolve(const std::vector<Candidate>& ranked, const Candidate& candidate) {
  mp_backend table{};
  for (const mp_backend* built_in : built_in_tables()) {
    if (candidate.name == built_in->name) table = *built_in;
  }
  // A bf16 unit of its own is faster than the one behind a borrowed indirect kernel.
  const bool outruns_indirect = table.gemm_bf16 != nullptr && table.indirect_bf16 == nullptr;
  for (const Candidate& other : ranked) {
    if (other.name == candidate.extends) borrow_missing(table, resolve(ranked, other));
  }
  if (outruns_indirect) table.indirect_bf16 = nullptr;
  if (candidate.avoids_int16) table.gemm_i16 = nullptr;
  return table;
}

struct Slot {
  BackendStatus status;
  bool automatic;
  Rates rates{};
  bool warned = false;
  std::optional<Backend> backend = std::nullopt;  // once it has passed

  [[nodiscard]] std::string complaint() const {
    return "failed its self-check (" + (status.failures ? status.failures->front() : "") + ")";
  }
};

class Registry {
 public:
  Registry() {
    const std::vector<Candidate> ranked = rank_backends();
    for (const Candidate& candidate : ranked) {
      if (!candidate.usable) continue;
      slots.push_back({{resolve(ranked, candidate), candidate.reason, false, std::nullopt},
                       true,
                       candidate.rates});
    }
  }

  Slot* find(const std::string& name) {
    for (Slot& slot : slots) {
      if (name == slot.status.table.name) return &slot;
    }
    return nullptr;
  }

  // Null if it fails its self-check.
  const Backend* ready(Slot& slot) {
    if (slot.backend) return &*slot.backend;
    BackendStatus& status = slot.status;
    if (!status.failures) status.failures = verify(status.table, Effort::kQuick);
    if (!status.failures->empty()) return nullptr;
    Backend backend{status.table, {}, nullptr, slot.rates};
    if (status.is_plugin) {
      const Backend& lender = best(false);
      backend.borrowed = borrow_missing(backend, lender);
      backend.lender = lender.name;
      backend.rates = lender.rates;
      drop_mismatched(backend);
    }
    return &slot.backend.emplace(backend);
  }

  const Backend& best(bool may_be_plugin) {
    std::vector<Slot*> failed;
    for (Slot& slot : slots) {
      if (!slot.automatic || (slot.status.is_plugin && !may_be_plugin)) continue;
      const Backend* backend = ready(slot);
      if (backend == nullptr) {
        failed.push_back(&slot);
        continue;
      }
      for (Slot* skipped : failed) {
        if (std::exchange(skipped->warned, true)) continue;
        warnings.push_back(std::string("mixprec's backend '") + skipped->status.table.name + "' " +
                           skipped->complaint() + ", so '" + backend->name +
                           "' takes its place. Please report what `python -m mixprec selftest` "
                           "prints.");
      }
      return *backend;
    }
    throw std::runtime_error("no backend of mixprec works here: the last one " +
                             failed.back()->complaint());
  }

  std::mutex mutex;
  std::list<Slot> slots;  // never moved or removed, since running calls point into them
  std::vector<std::string> warnings;
  std::string chooser;
};

std::atomic<const Backend*> current{nullptr};
std::atomic<void (*)(const std::string&)> warning_handler{nullptr};

Registry& the_registry() {
  static Registry& registry = *new Registry;  // daemon threads may outlive static destructors
  return registry;
}

// Warns only after unlocking, since the handler may wait for a thread that waits for the lock.
template <class Action>
auto with_registry(Action action) {
  Registry& registry = the_registry();
  std::unique_lock lock(registry.mutex);
  auto result = action(registry);
  const std::vector<std::string> warnings = std::exchange(registry.warnings, {});
  lock.unlock();
  if (const auto warn = warning_handler.load()) {
    for (const std::string& warning : warnings) warn(warning);
  }
  return result;
}

[[noreturn]] void refuse(const Registry& registry, const std::string& name, const Slot* slot) {
  std::string problem = slot != nullptr ? slot->complaint() : "is unknown";
  for (const Candidate& candidate : rank_backends()) {
    if (name == candidate.name && !candidate.usable) {
      problem = "cannot run here: " + candidate.reason;
    }
  }
  std::vector<std::string> names;
  for (const Slot& other : registry.slots) {
    const auto& failures = other.status.failures;
    if (!failures || failures->empty()) names.emplace_back(other.status.table.name);
  }
  throw std::invalid_argument("backend '" + name + "' " + problem + "; choose from " + join(names));
}

}  // namespace

std::vector<BackendStatus> usable_backends() {
  return with_registry([](const Registry& registry) {
    std::vector<BackendStatus> all;
    for (const Slot& slot : registry.slots) all.push_back(slot.status);
    return all;
  });
}

Backend describe_backend(const std::string& name) {
  const std::vector<Candidate> ranked = rank_backends();
  for (const Candidate& candidate : ranked) {
    const mp_backend table = resolve(ranked, candidate);
    if (table.name != nullptr && name == table.name) return {table, {}, nullptr, candidate.rates};
  }
  throw std::invalid_argument("backend '" + name + "' is not in this build");
}

const Backend& current_backend() {
  if (const Backend* backend = current.load(std::memory_order_acquire)) return *backend;
  return *with_registry([](Registry& registry) {
    if (current == nullptr) current = &registry.best(true);
    return current.load();
  });
}

void select_backend(const std::string& name, std::string chooser) {
  // Finding it may warn, and the handler may throw, so the choice is stored only afterwards.
  const Backend* backend = with_registry([&](Registry& registry) -> const Backend* {
    if (name.empty()) return nullptr;
    Slot* slot = registry.find(name);
    const Backend* ready = slot != nullptr ? registry.ready(*slot) : nullptr;
    if (ready == nullptr) refuse(registry, name, slot);
    return ready;
  });
  if (name.empty()) chooser.clear();
  Registry& registry = the_registry();
  const std::scoped_lock lock(registry.mutex);
  registry.chooser = std::move(chooser);
  current = backend;
}

std::string backend_chooser() {
  return with_registry([](const Registry& registry) { return registry.chooser; });
}

std::string add_plugin(const std::string& path, bool ranks_first) {
  const mp_backend table = read_plugin(path);
  return with_registry([&](Registry& registry) {
    std::string name = table.name;
    const Slot* namesake = registry.find(name);
    // The name lies in the library, so the same address means that this one is loaded already.
    if (namesake != nullptr && namesake->status.table.name == table.name) return name;
    bool taken = namesake != nullptr;
    for (const Candidate& candidate : rank_backends()) taken |= name == candidate.name;
    if (taken) throw std::invalid_argument("another backend is already named '" + name + "'");
    registry.slots.insert(ranks_first ? registry.slots.begin() : registry.slots.end(),
                          {{table, "a plug-in", true, std::nullopt}, ranks_first});
    return name;
  });
}

void set_warning_handler(void (*warn)(const std::string& message)) { warning_handler = warn; }

}  // namespace mp
