// A list of native calls on planned buffers. Sizes are its parameters.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "backends/context.h"
#include "ops/view.h"

namespace mp {

// A number that is not negative stands for itself, and -1 - i for parameter i.
using Number = int64_t;

// A view, before the parameters and the addresses are known. The first buffers are the caller's
// tensors. Each later one gets as much memory as its views reach.
struct Reference {
  size_t buffer;
  mp_dtype type;
  Number offset;
  std::vector<Number> sizes, strides;
};

// A tensor of the caller's, from its first element to the end of its storage.
struct Memory {
  char* data;
  int64_t bytes;
};

// The state of one run. Instructions name views by their index.
struct Frame {
  const Context& context;
  std::vector<View> views;
  // Room for one matrix of packed codes, and what it holds: see `Reuse`.
  char* codes = nullptr;
  std::array<int64_t, 3> coded{-1, 0, 0};  // its key, rows and depth

  [[nodiscard]] const View& operator[](size_t index) const { return views.at(index); }
};

// It checks its views against each other, so no program can make it leave them.
class Instruction {
 public:
  virtual ~Instruction() = default;

  virtual void run(Frame& frame) const = 0;
  // What it needs at `Frame::codes`. The views have no addresses yet.
  [[nodiscard]] virtual int64_t code_bytes(const Frame& /*frame*/) const { return 0; }
  // What it streams from memory, if anything.
  [[nodiscard]] virtual const View* weight(const Frame& /*frame*/) const { return nullptr; }
};

// It never changes, so threads can share it.
struct Program {
  size_t tensors;
  std::vector<Reference> references;
  std::vector<std::shared_ptr<const Instruction>> instructions;
};

class Run {
 public:
  // Plans the buffers. Throws std::invalid_argument if the parameters do not suit the program.
  Run(const Program& program, const Context& context, const std::vector<int64_t>& parameters);

  [[nodiscard]] const View& view(size_t index) const { return frame_[index]; }
  // The bytes of a tensor that its views reach.
  [[nodiscard]] int64_t extent(size_t tensor) const { return extents_.at(tensor); }
  [[nodiscard]] int64_t arena_bytes() const { return arena_bytes_; }

  // Asks `goes_on` when each instruction is done. If it says no, `pause` is called outside any
  // parallel region. Throws std::invalid_argument if a view would leave its tensor, and
  // std::out_of_range for an index that is.
  void execute(const std::vector<Memory>& tensors, char* arena,
               const std::function<bool()>& goes_on, const std::function<void()>& pause);

 private:
  const Program& program_;
  Frame frame_;
  std::vector<int64_t> offsets_;  // of each view in its buffer, in bytes
  std::vector<int64_t> extents_;  // of each buffer, with the codes as the last
  int64_t arena_bytes_ = 0;
};

}  // namespace mp
