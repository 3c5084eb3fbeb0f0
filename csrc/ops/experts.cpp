#include "ops/experts.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

#include "base/threads.h"

namespace mp {
namespace {

constexpr int64_t kWaveBytes = int64_t{16} << 20;  // of results that wait to be added up
constexpr int64_t kWeightRows = 16;  // reading an expert's weights takes about as long as these

char* row_at(const SlotRows& all, int64_t slot) {
  return advance(all.values.data, slot / all.fan * all.width * size_of(all.values.type));
}

}  // namespace

Array Expert::gather(const SlotRows& all, Scratch& scratch) const {
  const int64_t bytes = all.width * size_of(all.values.type);
  char* const to = scratch.take<char>(rows * bytes);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(row_at(all, slots[row]), bytes, to + row * bytes);
  }
  return {to, all.values.type, rows * all.width};
}

Routing::Routing(const int64_t* choices, int64_t slots, int64_t experts)
    : experts_(experts), starts_(experts + 3), slots_(slots) {
  // A copy, since another thread may write to the choices.
  const std::vector<int64_t> chosen(choices, choices + slots);
  for (const int64_t choice : chosen) {
    if (choice < 0 || choice > experts) {
      throw std::out_of_range("the index " + std::to_string(choice) + " is out of range for " +
                              std::to_string(experts) + " experts");
    }
    ++starts_[choice + 2];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int64_t slot = 0; slot < slots; ++slot) slots_[starts_[chosen[slot] + 1]++] = slot;
}

// An expert that would keep one thread busy for long gets them all. The others are a task each.
void Routing::run_experts(const Context& context, int64_t first, int64_t end,
                          const std::function<void(const Context&, const Expert&)>& task) const {
  std::vector<Expert> busy;
  int64_t work = 0;
  for (int64_t index = first; index < end; ++index) {
    if (expert(index).rows == 0) continue;
    busy.push_back(expert(index));
    work += busy.back().rows + kWeightRows;
  }
  std::stable_sort(busy.begin(), busy.end(),
                   [](const Expert& a, const Expert& b) { return a.rows > b.rows; });
  const bool is_traced = context.traces != nullptr;
  const auto small = std::find_if(busy.begin(), busy.end(), [&](const Expert& each) {
    return !is_traced && (each.rows + kWeightRows) * 2 * context.threads <= work;
  });
  std::for_each(busy.begin(), small, [&](const Expert& each) { task(context, each); });
  const Context alone{context.backend, 1, context.exact};
  parallel_for(busy.end() - small, context.threads, [&](int64_t at) { task(alone, small[at]); });
}

void Routing::run(const Context& context, const SlotRows& result, const Product& product) const {
  if (result.fan > 1 && result.values.count > 0) return run_and_add(context, result, product);
  const int64_t bytes = result.width * size_of(result.values.type);
  const auto place = [&](const Expert& each, const char* rows) {
    for (int64_t row = 0; row < each.rows && bytes > 0; ++row) {
      char* const to = row_at(result, each.slots[row]);
      rows != nullptr ? std::copy_n(rows + row * bytes, bytes, to) : std::fill_n(to, bytes, 0);
    }
  };
  place(expert(experts_), nullptr);
  run_experts(context, 0, experts_, [&](const Context& own, const Expert& each) {
    Scratch scratch;
    char* const rows = scratch.take<char>(each.rows * bytes);
    product(own, each, {rows, result.values.type, each.rows * result.width});
    place(each, rows);
  });
}

void Routing::run_and_add(const Context& context, const SlotRows& result,
                          const Product& product) const {
  constexpr int64_t kTaskValues = 32768;
  const int64_t width = result.width;
  const int64_t tokens = result.values.count / width;
  Scratch scratch;
  const bool is_wide = result.values.type == MP_F32;
  auto* const sums =
      is_wide ? static_cast<float*>(result.values.data) : scratch.take<float>(result.values.count);
  const int64_t tasks = std::clamp<int64_t>(result.values.count / kTaskValues, 1, context.threads);
  for (int64_t first = 0, end = 0; first < experts_; first = end) {
    const auto values_until = [&](int64_t index) {
      return (starts_[index] - starts_[first]) * width;
    };
    for (++end; end < experts_ && 4 * values_until(end + 1) <= kWaveBytes;) ++end;
    Scratch wave;
    auto* const rows = wave.take<float>(values_until(end));
    run_experts(context, first, end, [&](const Context& own, const Expert& each) {
      product(own, each, {rows + values_until(each.index), MP_F32, each.rows * width});
    });
    parallel_for(tasks, context.threads, [&](int64_t task) {
      const int64_t low = tokens * task / tasks;
      const int64_t high = tokens * (task + 1) / tasks;
      if (first == 0) std::fill(sums + low * width, sums + high * width, 0.0F);
      for (int64_t at = starts_[first]; at < starts_[end]; ++at) {
        const int64_t token = slots_[at] / result.fan;
        if (token < low || token >= high) continue;
        float* const total = sums + token * width;
        std::transform(total, total + width, rows + (at - starts_[first]) * width, total,
                       std::plus<>());
      }
    });
  }
  if (!is_wide) cast(context, {sums, MP_F32, result.values.count}, result.values);
}

}  // namespace mp
