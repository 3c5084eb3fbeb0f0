#include "program/program.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "base/arithmetic.h"
#include "bindings/call.h"

namespace mp {
namespace {

using Clock = std::chrono::steady_clock;
// In the order of Reference.
using ReferenceFields = std::tuple<size_t, int, Number, std::vector<Number>, std::vector<Number>>;

constexpr auto kSignalPeriod = std::chrono::milliseconds(50);

bool has_layout(const Tensor& tensor, const View& view) {
  if (tensor.type != view.type || tensor.dims != view.dims) return false;
  for (int dim = 0; dim < view.dims; ++dim) {
    const bool matters = tensor.count > 0 && view.sizes[dim] > 1;
    if (tensor.size(dim) != view.sizes[dim] || (matters && tensor.stride(dim) != view.strides[dim]))
      return false;
  }
  return true;
}

// Only a few sizes occur then, so that the memory is recycled. What is not used is never touched.
int64_t rounded_arena(int64_t bytes) { return int64_t{1} << (64 - __builtin_clzll(bytes)); }

// Weights have pushed the tensors after `index` out of every cache. Each object starts with the
// address of torch's own record, in one of two words. A wrong guess costs only a prefetch.
void prefetch_tensors(const py::tuple& objects, size_t index) {
  constexpr size_t kAhead = 6;
  const auto at = [&](size_t i) { return PyTuple_GET_ITEM(objects.ptr(), i); };
  if (index + 2 * kAhead >= objects.size()) return;
  __builtin_prefetch(at(index + 2 * kAhead));
  std::array<uintptr_t, 2> words;
  const PyObject* const object = at(index + kAhead);
  if (object->ob_type->tp_basicsize < Py_ssize_t{sizeof(PyObject) + sizeof(words)}) return;
  std::memcpy(words.data(), object + 1, sizeof(words));
  for (const uintptr_t record : words) {
    for (uintptr_t offset = 0; offset <= 192; offset += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the word may be no address.
      __builtin_prefetch(reinterpret_cast<const void*>(record + offset));
    }
  }
}

// The first views are the layouts of the tensors. The first `guarded` tensors are known to have
// theirs, and most are weights, so their storage is checked only when they have moved.
class BoundProgram {
 public:
  BoundProgram(size_t tensors, size_t guarded, const std::vector<ReferenceFields>& references,
               const std::vector<std::shared_ptr<Instruction>>& instructions)
      : program_{tensors, {}, {instructions.begin(), instructions.end()}} {
    expect(tensors > 0 && guarded <= tensors && tensors <= references.size(),
           "each tensor needs a layout");
    expect(std::count(instructions.begin(), instructions.end(), nullptr) == 0,
           "an instruction is missing");
    known_.resize(guarded, Memory{nullptr, 0});
    for (const auto& [buffer, type, offset, sizes, strides] : references) {
      program_.references.push_back({buffer, parse_type(type), offset, sizes, strides});
    }
  }

  // Returns the index of a tensor with another layout, and then does nothing. Each instruction's
  // time is appended to `seconds`, if that is a list.
  std::optional<size_t> run(const std::vector<int64_t>& parameters, const py::tuple& objects,
                            py::handle like, bool exact, int threads, py::handle seconds) {
    expect(objects.size() == program_.tensors, "the program takes another number of tensors");
    const Context context = make_context(threads, exact);
    Run run(program_, context, parameters);
    const NewTensor arena(like, {ceil_div(rounded_arena(run.arena_bytes()), 4)}, MP_F32);
    std::vector<Memory> tensors(objects.size());
    for (size_t i = 0; i < tensors.size(); ++i) {
      prefetch_tensors(objects, i);
      if (!find_memory(i, PyTuple_GET_ITEM(objects.ptr(), i), run, tensors[i])) return i;
    }
    const bool is_timed = py::isinstance<py::list>(seconds);
    std::vector<double> times;
    {
      const py::gil_scoped_release release;
      Clock::time_point last = Clock::now();
      Clock::time_point polled = last;
      const auto goes_on = [&] {
        const Clock::time_point now = Clock::now();
        if (is_timed)
          times.push_back(std::chrono::duration<double>(now - std::exchange(last, now)).count());
        return now - polled < kSignalPeriod;
      };
      run.execute(tensors, static_cast<char*>(arena.array.data), goes_on, [&] {
        const py::gil_scoped_acquire acquire;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        polled = Clock::now();
      });
    }
    for (const double time : times) py::reinterpret_borrow<py::list>(seconds).append(time);
    return std::nullopt;
  }

 private:
  bool find_memory(size_t index, py::handle object, const Run& run, Memory& memory) {
    if (index < known_.size() && known_[index].data != nullptr) {
      memory = known_[index];
      if (footprint_of(object) == std::pair<void*, int64_t>{memory.data, memory.bytes} &&
          run.extent(index) <= memory.bytes)
        return true;
    }
    const Tensor tensor(object, "a program's tensor", Tensor::Kind::kWords);
    memory = {static_cast<char*>(tensor.data), tensor.stored_bytes};
    if (!has_layout(tensor, run.view(index))) return false;
    if (index < known_.size() && tensor.is_dense())
      known_[index] = {memory.data, tensor.count * size_of(tensor.type)};
    return true;
  }

  Program program_;
  std::vector<Memory> known_;  // the GIL guards it
};

}  // namespace

void bind_program(py::module_& module) {
  py::class_<BoundProgram>(module, "Program")
      .def(py::init<size_t, size_t, const std::vector<ReferenceFields>&,
                    const std::vector<std::shared_ptr<Instruction>>&>())
      .def("run", &BoundProgram::run);
}

}  // namespace mp
