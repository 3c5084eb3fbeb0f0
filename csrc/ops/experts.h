// Routes rows through a mixture's experts. Each choice of an expert for a token is a slot.
#pragma once

#include <functional>
#include <vector>

#include "ops/cast.h"

namespace mp {

// Dense rows: one for each slot, or one for each `fan` slots in a row.
struct SlotRows {
  Array values;
  int64_t width, fan;
};

// An expert and its slots, of which there may be none.
struct Expert {
  int64_t index;
  const int64_t* slots;
  int64_t rows;

  // Its rows, dense and in the order of its slots.
  Array gather(const SlotRows& all, Scratch& scratch) const;
};

class Routing {
 public:
  // A choice of `experts` itself stands for none. Throws std::out_of_range beyond that.
  Routing(const int64_t* choices, int64_t slots, int64_t experts);

  using Product = std::function<void(const Context&, const Expert&, const Array& out)>;

  // Has each expert that has rows fill dense results. A row of `result` is the fp32 sum of its
  // slots' results, in the order of the experts. `result` may be empty.
  void run(const Context& context, const SlotRows& result, const Product& product) const;

  [[nodiscard]] Expert expert(int64_t index) const {
    return {index, slots_.data() + starts_[index], starts_[index + 1] - starts_[index]};
  }

 private:
  void run_experts(const Context& context, int64_t first, int64_t end,
                   const std::function<void(const Context&, const Expert&)>& task) const;
  void run_and_add(const Context& context, const SlotRows& result, const Product& product) const;

  const int64_t experts_;
  std::vector<int64_t> starts_, slots_;  // sorted by expert
};

}  // namespace mp
