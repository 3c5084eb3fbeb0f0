#include "program/program.h"

#include "base/arithmetic.h"
#include "base/team.h"
#include "base/threads.h"

namespace mp {
namespace {

constexpr int64_t kAlignment = 64;
// No sum or product of a few such numbers overflows.
constexpr int64_t kMaxCount = int64_t{1} << 48;
// A program with fewer weights may never need another thread.
constexpr int64_t kTeamBytes = 1 << 20;

int64_t bytes_of(const View& view) { return view.count() * size_of(view.type); }

int64_t bounded_product(int64_t a, int64_t b) {
  int64_t product = 0;
  expect(!__builtin_mul_overflow(a, b, &product) && product <= kMaxCount, "a view is too large");
  return product;
}

}  // namespace

Run::Run(const Program& program, const Context& context, const std::vector<int64_t>& parameters)
    : program_(program), frame_{context, {}}, extents_(program.tensors) {
  const auto value_of = [&](Number number) {
    expect(number >= -static_cast<int64_t>(parameters.size()), "a parameter is missing");
    const int64_t value = number >= 0 ? number : parameters[-1 - number];
    expect(value >= 0 && value <= kMaxCount, "a size, a stride or an offset is out of range");
    return value;
  };
  frame_.views.reserve(program.references.size());
  offsets_.reserve(program.references.size());
  for (const auto& [buffer, type, offset, sizes, strides] : program.references) {
    expect(sizes.size() == strides.size() && sizes.size() <= kMaxViewDims &&
               buffer < program.tensors + program.references.size(),
           "a view is malformed");
    View view{nullptr, type, static_cast<int>(sizes.size()), {}, {}};
    int64_t last = value_of(offset);
    int64_t count = 1;
    for (int dim = 0; dim < view.dims; ++dim) {
      view.sizes[dim] = value_of(sizes[dim]);
      view.strides[dim] = value_of(strides[dim]);
      count = bounded_product(count, max(view.sizes[dim], 1));
      last += bounded_product(max(view.sizes[dim] - 1, 0), view.strides[dim]);
    }
    const bool is_empty = view.count() == 0;
    if (buffer >= extents_.size()) extents_.resize(buffer + 1);
    if (!is_empty) extents_[buffer] = max(extents_[buffer], (last + 1) * size_of(type));
    offsets_.push_back(is_empty ? 0 : value_of(offset) * size_of(type));
    frame_.views.push_back(view);
  }
  extents_.push_back(0);
  for (const auto& instruction : program.instructions)
    extents_.back() = max(extents_.back(), instruction->code_bytes(frame_));
  for (size_t buffer = program.tensors; buffer < extents_.size(); ++buffer) {
    arena_bytes_ += round_up(extents_[buffer], kAlignment);
    expect(arena_bytes_ <= kMaxCount, "the buffers are too large");
  }
  arena_bytes_ += kAlignment;
}

void Run::execute(const std::vector<Memory>& tensors, char* arena,
                  const std::function<bool()>& goes_on, const std::function<void()>& pause) {
  expect(tensors.size() == program_.tensors, "the program takes another number of tensors");
  std::vector<char*> starts;
  starts.reserve(extents_.size());
  arena += -reinterpret_cast<uintptr_t>(arena) % kAlignment;
  for (size_t buffer = 0; buffer < extents_.size(); ++buffer) {
    if (buffer < tensors.size()) {
      expect(extents_[buffer] <= tensors[buffer].bytes, "a view leaves its tensor");
      starts.push_back(tensors[buffer].data);
    } else {
      starts.push_back(arena);
      arena += round_up(extents_[buffer], kAlignment);
    }
  }
  for (size_t i = 0; i < offsets_.size(); ++i)
    frame_.views[i].data = starts[program_.references[i].buffer] + offsets_[i];
  frame_.codes = starts.back();
  std::vector<const View*> weights;
  int64_t weight_bytes = 0;
  for (const auto& instruction : program_.instructions) {
    if (const View* const weight = instruction->weight(frame_)) {
      weights.push_back(weight);
      weight_bytes = min(weight_bytes + bytes_of(*weight), kMaxCount);
    }
  }
  const auto& all = program_.instructions;
  size_t next_weight = 0;
  for (size_t at = 0; at < all.size();) {
    keep_team(weight_bytes >= kTeamBytes ? frame_.context.threads : 1, [&](Team& team) {
      do {
        if (all[at]->weight(frame_) != nullptr) ++next_weight;
        if (next_weight < weights.size())
          team.foresee(weights[next_weight]->data, bytes_of(*weights[next_weight]));
        all[at++]->run(frame_);
      } while (goes_on() && at < all.size());
    });
    if (at < all.size()) pause();
  }
}

}  // namespace mp
