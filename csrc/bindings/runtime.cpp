#include "backends/selection.h"
#include "backends/verify/verify.h"
#include "base/cpu.h"
#include "base/os/caches.h"
#include "base/pool.h"
#include "bindings/call.h"
#include "gemm/plan.h"

namespace mp {
namespace {

// Returns what was listed since the last call.
py::list take_traces(bool keep_listing) {
  thread_local std::vector<Trace> traces;
  py::list taken;
  for (const Trace& trace : traces) {
    taken.append(py::make_tuple(trace.kernel, trace.backend, trace.reason, trace.redone));
  }
  traces.clear();
  thread_traces() = keep_listing ? &traces : nullptr;
  return taken;
}

py::list list_backends() {
  py::list backends;
  for (const BackendStatus& backend : usable_backends()) {
    backends.append(py::make_tuple(backend.table.name, backend.reason));
  }
  return backends;
}

BackendStatus status_of(const std::string& name) {
  for (const BackendStatus& backend : usable_backends()) {
    if (name == backend.table.name) return backend;
  }
  throw py::value_error("backend '" + name + "' is unknown");
}

std::vector<std::string> own_entries(const std::string& name) {
  const mp_backend table = status_of(name).table;
  std::vector<std::string> entries;
  for_each_entry([&](Entry, const char* entry, auto member) {
    if (table.*member != nullptr) entries.emplace_back(entry);
  });
  return entries;
}

std::vector<std::string> verify_entry(const std::string& name, const std::string& entry,
                                      bool thorough) {
  const mp_backend table = status_of(name).table;
  bool found = false;
  for_each_entry([&](Entry, const char* other, auto member) {
    found = found || (entry == other && table.*member != nullptr);
  });
  if (!found) throw py::value_error("backend '" + name + "' has no entry '" + entry + "'");
  const py::gil_scoped_release release;
  return verify(table, thorough ? Effort::kThorough : Effort::kQuick, entry);
}

// Paths, and so the messages that quote them, need not be UTF-8.
std::string load_plugin(const std::string& path, bool ranks_first) {
  try {
    return add_plugin(path, ranks_first);
  } catch (const std::invalid_argument& error) {
    py::set_error(PyExc_ValueError, py::bytes(error.what()).attr("decode")("utf-8", "replace"));
    throw py::error_already_set();
  }
}

void warn(const std::string& message) {
  const py::gil_scoped_acquire acquire;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw py::error_already_set();
}

py::list list_candidates(const std::vector<Candidate>& candidates) {
  py::list ranked;
  for (const Candidate& candidate : candidates) {
    ranked.append(py::make_tuple(candidate.name, candidate.usable, candidate.reason));
  }
  return ranked;
}

py::list rank(const std::string& vendor, const std::set<std::string>& features,
              const std::string& core, const LeftOut& left_out) {
  Cpu cpu;
  cpu.vendor = vendor;
  cpu.core = core;
  cpu.features = features;
  cpu.amx_refusal = this_cpu().amx_refusal;
  return list_candidates(rank_backends(cpu, left_out));
}

// The plan of a Linear's product on bf16 tensors or, with `int8`, on a packed weight.
py::dict describe_plan(const std::string& backend, const std::array<int64_t, 4>& sizes,
                       const std::array<bool, 2>& transposed, bool int8, int threads,
                       int64_t l2_bytes) {
  const auto [batch, m, n, k] = sizes;
  const auto within = [](int64_t value, int bits) {
    return value >= 1 && value <= int64_t{1} << bits;
  };
  if (!within(batch, 12) || !within(m, 24) || !within(n, 24) || !within(k, 24) ||
      !within(threads, 12) || !within(l2_bytes, 30)) {
    throw py::value_error("a size is out of range");
  }
  Problem problem{batch,
                  m,
                  n,
                  k,
                  {MP_BF16, MP_BF16, transposed[0], true},
                  {MP_BF16, MP_BF16, transposed[1], true},
                  int8,
                  false,
                  threads,
                  l2_bytes};
  problem.b.is_packed = int8;
  const Plan plan = make_plan(describe_backend(backend), problem);
  const auto cut = [](const Cut& c) { return py::make_tuple(c.slab, c.task, c.piece); };
  constexpr const char* kUnits[] = {"gemv", "fma", "block-integer", "bf16", "int8"};
  constexpr const char* kFeeds[] = {"streamed", "kept", "shared", "held"};
  using py::arg;
  return py::dict(
      arg("unit") = kUnits[static_cast<int>(plan.route.unit)], arg("swaps") = plan.swaps,
      arg("workers") = plan.workers, arg("batches") = plan.batches, arg("rows") = cut(plan.rows),
      arg("cols") = cut(plan.cols), arg("depth") = cut(plan.depth),
      arg("feeds") =
          py::make_tuple(kFeeds[static_cast<int>(plan.a)], kFeeds[static_cast<int>(plan.b)]),
      arg("packs") = py::make_tuple(plan.a_packs, plan.b_packs), arg("cycles") = plan.cycles);
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.attr("POOL_ENTRY") = pool_entry();  // So it is the import that fails without one.
  set_warning_handler(warn);
  module.def("cpu", [] {
    return py::make_tuple(this_cpu().vendor, this_cpu().features, this_cpu().l2_bytes);
  });
  module.def("listed_l2_bytes", &os::listed_l2_bytes);
  module.def("rank_backends", &rank, py::arg("vendor"), py::arg("features"), py::arg("core") = "",
             py::arg("left_out") = LeftOut{});
  module.def("built_in_backends", [] { return list_candidates(rank_backends()); });
  module.def("usable_backends", &list_backends);
  module.def("current_backend", [] { return current_backend().name; });
  module.def("select_backend", &select_backend, py::arg("name"), py::arg("chooser") = "");
  module.def("backend_chooser", &backend_chooser);
  module.def("load_plugin", &load_plugin);
  module.def("own_entries", &own_entries);
  module.def("verify_entry", &verify_entry);
  module.def("self_check_failures",
             [](const std::string& name) { return status_of(name).failures; });
  module.def("recycle_with", &recycle_with);
  module.def("plan", &describe_plan);
  module.def("take_traces", &take_traces);
  module.def("scratch_bytes", &scratch_bytes);
}

}  // namespace mp
