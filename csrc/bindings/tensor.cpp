#include "bindings/tensor.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/formats.h"
#include "base/os.h"

namespace mp {
namespace {

// Borrowed for the life of the process.
struct Torch {
  py::handle tensor, int8, boolean, int32, int64;
  std::array<py::handle, 5> dtypes;  // in the order of mp_dtype
  // Tensor's own descriptors. Looking them up for each tensor would slow a small layer.
  py::handle is_cpu, dtype, shape, stride, data_ptr, is_neg, untyped_storage, storage_offset,
      own_bytes;
  py::handle nbytes, new_empty, dtype_keyword;  // names
} torch;

// Python's function that may give a new tensor the memory of an old one.
struct Recycler {
  py::handle function;
  int64_t least_bytes = INT64_MAX;
} recycler;

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object attribute(py::handle tensor, py::handle property) {
  return checked(Py_TYPE(property.ptr())->tp_descr_get(property.ptr(), tensor.ptr(), nullptr));
}

py::object call(py::handle tensor, py::handle method) {
  return checked(PyObject_CallOneArg(method.ptr(), tensor.ptr()));
}

int64_t integer(py::handle object) {
  const int64_t value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

void* address_of(py::handle tensor) { return PyLong_AsVoidPtr(call(tensor, torch.data_ptr).ptr()); }

int64_t bytes_of(py::handle storage) {
  return integer(checked(PyObject_CallMethodNoArgs(storage.ptr(), torch.nbytes.ptr())));
}

mp_dtype parse_dtype(py::handle dtype, const char* name) {
  for (size_t code = 0; code < torch.dtypes.size(); ++code) {
    if (torch.dtypes[code].is(dtype)) return static_cast<mp_dtype>(code);
  }
  throw py::type_error(std::string(name) + " has the unsupported dtype " +
                       std::string(py::str(dtype)));
}

Array about_to_be_filled(const Array& array) {
  const int64_t bytes = array.count * size_of(array.type);
  // glibc recycles freed buffers of up to 32 MB, which then fault no more.
  if (bytes >= int64_t{32} << 20) os::prefer_huge_pages(array.data, bytes);
  return array;
}

}  // namespace

void bind_torch() {
  const py::module_ module = py::module_::import("torch");
  const auto keep = [&](const char* name) { return py::object(module.attr(name)).release(); };
  const auto member = [&](const char* name) {
    py::object found = module.attr("Tensor").attr(name);
    if (Py_TYPE(found.ptr())->tp_descr_get == nullptr) {
      throw py::import_error(std::string("torch.Tensor.") + name + " is not a descriptor");
    }
    return found.release();
  };
  const auto word = [](const char* text) { return py::handle(PyUnicode_InternFromString(text)); };
  torch = {keep("Tensor"),
           keep("int8"),
           keep("bool"),
           keep("int32"),
           keep("int64"),
           {keep("float32"), keep("bfloat16"), keep("float16"), keep("float8_e4m3fn"),
            keep("float8_e5m2")},
           member("is_cpu"),
           member("dtype"),
           member("shape"),
           member("stride"),
           member("data_ptr"),
           member("is_neg"),
           member("untyped_storage"),
           member("storage_offset"),
           member("nbytes"),
           word("nbytes"),
           word("new_empty"),
           py::make_tuple(word("dtype")).release()};
}

void recycle_with(py::object function, int64_t least_bytes) {
  recycler = {function.release(), least_bytes};
}

mp_dtype parse_output_dtype(py::handle dtype) {
  const mp_dtype type = parse_dtype(dtype, "output");
  if (is_fp8(type)) throw py::type_error("output must not be fp8");
  return type;
}

Witness::Witness(py::handle tensor)
    : tensor_(py::reinterpret_borrow<py::object>(tensor)),
      storage_(call(tensor, torch.untyped_storage)),
      data_(address_of(tensor)),
      stored_bytes_(bytes_of(storage_)) {}

bool Witness::vouches_for(py::handle tensor) const {
  return tensor.is(tensor_) && address_of(tensor) == data_ && bytes_of(storage_) == stored_bytes_;
}

std::pair<void*, int64_t> footprint_of(py::handle tensor) {
  if (PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor.ptr())) == 0) {
    throw py::type_error("a program takes only tensors");
  }
  return {address_of(tensor), integer(attribute(tensor, torch.own_bytes))};
}

NewTensor::NewTensor(py::handle like, const std::vector<int64_t>& shape, mp_dtype type)
    : array{nullptr, type, 1} {
  // torch parses separate sizes more quickly than a tuple, and a call without keywords too.
  std::vector<py::int_> sizes(shape.begin(), shape.end());
  std::array<PyObject*, Tensor::kMaxDims + 2> arguments;
  size_t count = 0;
  arguments.at(count++) = like.ptr();
  for (const py::int_& size : sizes) arguments.at(count++) = size.ptr();
  arguments.at(count) = torch.dtypes[type].ptr();
  const bool has_type = attribute(like, torch.dtype).is(torch.dtypes[type]);
  object = checked(PyObject_VectorcallMethod(torch.new_empty.ptr(), arguments.data(), count,
                                             has_type ? nullptr : torch.dtype_keyword.ptr()));
  for (const int64_t size : shape) array.count *= size;
  if (array.count * size_of(type) >= recycler.least_bytes) call(object, recycler.function);
  // Only a subclass could have answered with something else.
  array.data = py::type::handle_of(object).is(torch.tensor)
                   ? address_of(object)
                   : Tensor(object, "output").contiguous().data;
  if (array.data == nullptr && array.count > 0) throw std::runtime_error("output has no storage");
  about_to_be_filled(array);
}

Tensor::Tensor(py::handle object, const char* name, Kind kind) : name_(name) {
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor.ptr())) == 0) {
    throw py::type_error(std::string(name) + " must be a tensor");
  }
  require(attribute(object, torch.is_cpu).ptr() == Py_True, "be on the CPU");
  const py::object dtype = attribute(object, torch.dtype);
  const bool takes_all = kind == Kind::kWords;
  const bool is_wide = takes_all && dtype.is(torch.int64);
  if (is_wide || (takes_all && dtype.is(torch.int32))) {
    type = MP_I32;
  } else {
    const bool is_byte =
        (kind != Kind::kFloat && dtype.is(torch.int8)) || (takes_all && dtype.is(torch.boolean));
    type = is_byte ? MP_I8 : parse_dtype(dtype, name);
  }
  require(kind != Kind::kCodes || size_of(type) == 1, "be int8 or fp8");

  const py::tuple sizes = attribute(object, torch.shape);
  const py::tuple strides = call(object, torch.stride);
  require(sizes.size() + (is_wide ? 1 : 0) <= kMaxDims && sizes.size() == strides.size(),
          "have at most 64 dimensions");
  dims = static_cast<int>(sizes.size());
  int64_t last = 0;
  for (int dim = 0; dim < dims; ++dim) {
    sizes_[dim] = integer(PyTuple_GET_ITEM(sizes.ptr(), dim));
    strides_[dim] = integer(PyTuple_GET_ITEM(strides.ptr(), dim));
    count *= sizes_[dim];
    last += (sizes_[dim] - 1) * strides_[dim];
  }
  const int64_t element_bytes = is_wide ? 8 : size_of(type);
  if (is_wide) {
    std::for_each(strides_.begin(), strides_.begin() + dims, [](int64_t& stride) { stride *= 2; });
    sizes_[dims] = 2;
    strides_[dims++] = 1;
    count *= 2;
  }
  data = address_of(object);
  if (count == 0) return;
  // Sharding frees storage under live tensors, and wrapper subclasses have none.
  const int64_t stored = bytes_of(call(object, torch.untyped_storage));
  stored_bytes = stored - integer(call(object, torch.storage_offset)) * element_bytes;
  require(data != nullptr && (last + 1) * element_bytes <= stored_bytes,
          "have storage for all its elements");
  require(call(object, torch.is_neg).ptr() == Py_False, "not be a lazily negated view");
}

Tensor::Tensor(const std::vector<int64_t>& sizes, bool channels_last, const char* name)
    : data(nullptr), type(MP_I8), dims(static_cast<int>(sizes.size())), name_(name) {
  require(sizes.size() <= kMaxDims, "have at most 64 dimensions");
  for (int i = dims - 1; i >= 0; --i) {
    const int dim = !channels_last || i == 0 ? i : i == dims - 1 ? 1 : i + 1;
    sizes_[dim] = sizes[dim];
    strides_[dim] = count;
    require(sizes[dim] >= 0 && !__builtin_mul_overflow(count, sizes[dim], &count) &&
                count < int64_t{1} << 56,
            "have sizes that a tensor can have");
  }
}

void Tensor::refuse(const char* rule) const {
  throw std::runtime_error(std::string(name_) + " must " + rule);
}

int Tensor::index(int dim) const {
  require(dim >= -dims && dim < dims, "have more dimensions");
  return dim < 0 ? dim + dims : dim;
}

int64_t Tensor::rows() const {
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < dims; ++dim) rows *= sizes_[dim];
  return rows;
}

std::vector<int64_t> Tensor::sizes_ending_in(int64_t last) const {
  std::vector<int64_t> sizes(sizes_.begin(), sizes_.begin() + dims);
  sizes[index(-1)] = last;
  return sizes;
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = dims - 1; dim >= 0 && count > 0; --dim) {
    if (sizes_[dim] != 1 && strides_[dim] != expected) return false;
    expected *= sizes_[dim];
  }
  return true;
}

bool Tensor::is_laid_out_as(const Tensor& other) const {
  if (dims != other.dims) return false;
  for (int dim = 0; dim < dims; ++dim) {
    const bool matters = count > 0 && sizes_[dim] > 1;
    if (sizes_[dim] != other.sizes_[dim] || (matters && strides_[dim] != other.strides_[dim]))
      return false;
  }
  return true;
}

bool Tensor::is_dense() const {
  if (is_contiguous()) return true;
  std::array<int, kMaxDims> order;
  std::iota(order.begin(), order.begin() + dims, 0);
  std::sort(order.begin(), order.begin() + dims,
            [&](int a, int b) { return strides_[a] < strides_[b]; });
  int64_t expected = 1;
  for (int i = 0; i < dims; ++i) {
    if (sizes_[order[i]] != 1 && strides_[order[i]] != expected) return false;
    expected *= sizes_[order[i]];
  }
  return true;
}

Array Tensor::dense() const {
  require(is_dense(), "be dense");
  return {data, type, count};
}

View Tensor::view() const {
  require(dims <= kMaxViewDims, "have at most 6 dimensions");
  View view{static_cast<char*>(data), type, dims, {}, {}};
  std::copy_n(sizes_.begin(), dims, view.sizes.begin());
  std::copy_n(strides_.begin(), dims, view.strides.begin());
  return view;
}

Array Tensor::result() const { return about_to_be_filled(dense()); }

Array Tensor::contiguous() const {
  require(is_contiguous(), "be contiguous");
  return {data, type, count};
}

}  // namespace mp
