#include "bindings/call.h"
#include "runtime/cpu.h"
#include "runtime/selection.h"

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
  for (const Backend* backend : usable_backends()) {
    backends.append(py::make_tuple(backend->name, backend->reason));
  }
  return backends;
}

py::list rank(const std::string& vendor, const std::set<std::string>& features) {
  Cpu cpu;
  cpu.vendor = vendor;
  cpu.features = features;
  py::list ranked;
  for (const Candidate& candidate : rank_backends(cpu)) {
    ranked.append(py::make_tuple(candidate.name, candidate.usable, candidate.reason));
  }
  return ranked;
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("cpu", [] {
    return py::make_tuple(this_cpu().vendor, this_cpu().features, this_cpu().l2_bytes);
  });
  module.def("rank_backends", &rank);
  module.def("usable_backends", &list_backends);
  module.def("current_backend", [] { return current_backend().name; });
  module.def("select_backend", &select_backend);
  module.def("take_traces", &take_traces);
  module.def("scratch_bytes", &scratch_bytes);
}

}  // namespace mp
