// The one way from a torch tensor to an address. It uses only torch's Python interface, so one
// build serves every torch version.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "ops/cast.h"
#include "ops/view.h"

namespace mp {

namespace py = pybind11;

// A CPU tensor whose every element lies in its storage. The caller's reference keeps it alive.
class Tensor {
 public:
  static constexpr int kMaxDims = 64;

  // Which dtypes are taken: the float ones, or int8 and fp8, or all of those and bool, int32 and
  // int64. A bool is then an int8, and an int64 a last dimension of two int32.
  enum class Kind : uint8_t { kFloat, kCodes, kWords };

  // Throws, naming the argument, unless the object is such a tensor.
  Tensor(py::handle object, const char* name, Kind kind = Kind::kFloat);

  // A tensor of these sizes with no memory, dense with its channels first or last.
  Tensor(const std::vector<int64_t>& sizes, bool channels_last, const char* name);

  [[nodiscard]] int64_t size(int dim) const { return sizes_[index(dim)]; }
  [[nodiscard]] int64_t stride(int dim) const { return strides_[index(dim)]; }
  // The product of all sizes but the last.
  [[nodiscard]] int64_t rows() const;
  [[nodiscard]] std::vector<int64_t> sizes_ending_in(int64_t last) const;
  [[nodiscard]] bool is_contiguous() const;
  [[nodiscard]] bool is_laid_out_as(const Tensor& other) const;
  // Whether the elements fill one run of memory, in any order of dimensions.
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] Array dense() const;
  [[nodiscard]] Array contiguous() const;
  [[nodiscard]] View view() const;
  // A dense tensor that is about to be filled.
  [[nodiscard]] Array result() const;

  // Throws "<name> must <rule>" unless `holds`.
  void require(bool holds, const char* rule) const {
    if (!holds) refuse(rule);
  }

  void* data;
  mp_dtype type;
  int dims;
  int64_t count = 1;
  int64_t stored_bytes = 0;  // from `data` on

 private:
  [[noreturn]] void refuse(const char* rule) const;
  [[nodiscard]] int index(int dim) const;

  const char* name_;
  std::array<int64_t, kMaxDims> sizes_, strides_;
};

// Tells cheaply whether a tensor that was checked still has the same memory.
class Witness {
 public:
  Witness() = default;
  explicit Witness(py::handle tensor);

  [[nodiscard]] bool vouches_for(py::handle tensor) const;

 private:
  py::object tensor_, storage_;
  void* data_ = nullptr;
  int64_t stored_bytes_ = 0;
};

// A tensor's address, and the bytes of its elements. It asks torch for nothing else.
std::pair<void*, int64_t> footprint_of(py::handle tensor);

// A new contiguous tensor, which is cheaper to describe than a given one.
struct NewTensor {
  NewTensor(py::handle like, const std::vector<int64_t>& shape, mp_dtype type);

  py::object object;
  Array array;
};

// Has each NewTensor of at least that size passed to the function, before it is filled.
void recycle_with(py::object function, int64_t least_bytes);

// Any float dtype but the fp8 ones.
mp_dtype parse_output_dtype(py::handle dtype);

inline std::optional<Tensor> optional_tensor(py::handle object, const char* name) {
  if (object.is_none()) return std::nullopt;
  return std::optional<Tensor>(std::in_place, object, name);
}

// Looks up torch's types. Call once, before any Tensor is made.
void bind_torch();

}  // namespace mp
