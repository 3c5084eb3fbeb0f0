// Checks thousands of Python objects that a model's weights have pushed out of every cache. Their
// addresses are known ahead, so the misses can overlap.
#include "base/arithmetic.h"
#include "bindings/call.h"

namespace mp {
namespace {

constexpr size_t kAhead = 12;  // triples

// Whether holds(a, b, c) for each three of `items`. `fetch` is given each `a` a little earlier.
template <class Fetch, class Holds>
bool all_triples(const py::tuple& items, Fetch fetch, Holds holds) {
  const auto at = [&](size_t triple, size_t place) {
    return PyTuple_GET_ITEM(items.ptr(), 3 * triple + place);
  };
  const size_t count = items.size() / 3;
  for (size_t i = 0; i < count; ++i) {
    if (i + 2 * kAhead < count) {
      __builtin_prefetch(at(i + 2 * kAhead, 0));
      __builtin_prefetch(advance(at(i + 2 * kAhead, 0), sizeof(PyDictObject) - 1));
    }
    if (i + kAhead < count) fetch(at(i + kAhead, 0));
    if (!holds(at(i, 0), at(i, 1), at(i, 2))) return false;
  }
  return true;
}

// Of (dict, key, value). A key of None asks that the dict be empty.
bool entries_hold(const py::tuple& entries, py::handle absent) {
  const auto fetch = [](PyObject* table) {
    if (!PyDict_Check(table) || PyDict_GET_SIZE(table) == 0) return;
    const void* const keys = reinterpret_cast<PyDictObject*>(table)->ma_keys;
    for (int64_t at = 0; at < 64 + 16 * min(PyDict_GET_SIZE(table), 32); at += 64) {
      __builtin_prefetch(advance(keys, at));
    }
  };
  return all_triples(entries, fetch, [&](PyObject* table, PyObject* key, PyObject* value) {
    if (!PyDict_Check(table)) throw py::type_error("only the entries of a dict can be watched");
    if (key == Py_None) return PyDict_GET_SIZE(table) == 0;
    PyObject* const found = PyDict_GetItemWithError(table, key);
    if (found == nullptr && PyErr_Occurred() != nullptr) throw py::error_already_set();
    return (found != nullptr ? found : absent.ptr()) == value;
  });
}

// Of (object, its class, its __dict__).
bool owners_hold(const py::tuple& owners) {
  // The address of its __dict__ lies just before an object.
  const auto fetch = [](const PyObject* owner) { __builtin_prefetch(advance(owner, -32)); };
  return all_triples(owners, fetch, [](PyObject* owner, PyObject* type, PyObject* table) {
    const auto own = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(owner, nullptr));
    if (!own) throw py::error_already_set();
    return own.ptr() == table && py::type::handle_of(owner).ptr() == type;
  });
}

// Of (object, name, value).
bool lookups_hold(const py::tuple& lookups) {
  return all_triples(
      lookups, [](const PyObject*) {},
      [](PyObject* owner, PyObject* name, PyObject* value) {
        const auto found = py::reinterpret_steal<py::object>(PyObject_GetAttr(owner, name));
        if (found) return found.ptr() == value;
        // An empty cell raises ValueError.
        if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0 &&
            PyErr_ExceptionMatches(PyExc_ValueError) == 0)
          throw py::error_already_set();
        PyErr_Clear();
        return false;
      });
}

}  // namespace

void bind_watch(py::module_& module) {
  module.def("entries_hold", entries_hold);
  module.def("owners_hold", owners_hold);
  module.def("lookups_hold", lookups_hold);
}

}  // namespace mp
