#include "bindings/call.h"
#include "runtime/caches.h"
#include "runtime/cpu.h"
#include "runtime/openmp.h"
#include "runtime/selection.h"
#include "verify/verify.h"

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
  mp_backend table = status_of(name).table;
  bool found = false;
  for_each_entry([&](Entry, const char* other, auto member) {
    if (entry != other) table.*member = nullptr;
    found = found || table.*member != nullptr;
  });
  if (!found) throw py::value_error("backend '" + name + "' has no entry '" + entry + "'");
  const py::gil_scoped_release release;
  return verify(table, thorough ? Effort::kThorough : Effort::kQuick);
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

}  // namespace

void bind_runtime(py::module_& module) {
  openmp_parallel();  // so that it is the import that fails without a runtime
  set_warning_handler(warn);
  module.def("cpu", [] {
    return py::make_tuple(this_cpu().vendor, this_cpu().features, this_cpu().l2_bytes);
  });
  module.def("listed_l2_bytes", &listed_l2_bytes);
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
  module.def("take_traces", &take_traces);
  module.def("scratch_bytes", &scratch_bytes);
}

}  // namespace mp
