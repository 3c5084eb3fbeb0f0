#include "ops/attention.h"

#include <algorithm>
#include <cmath>

#include "base/threads.h"
#include "ops/attention_block.h"

namespace mp {
namespace {

constexpr int64_t kFewQueries = 8;  // in rows, up to which GEMV is used
constexpr int64_t kTaskRows = 384;  // packing keys and values then takes about 1% of a task
constexpr int64_t kLeastTaskRows = 48;
constexpr int64_t kLeastPartKeys = 32;
constexpr double kLeastThreadProducts = 30000;

// A task has some queries of all the heads that share their keys. Row r is query r / group of
// head r % group. With few rows, the keys are split into parts too.
class Tasks {
 public:
  Tasks(const Context& context, const Attention& call, Scratch& scratch)
      : backend_(context.backend),
        call_(call),
        scale_(call.logit_scale()),
        group_(call.query.sizes[1] / call.key.sizes[1]),
        queries_(call.query.sizes[2]),
        keys_(call.key.sizes[2]),
        features_(call.value.sizes[3]),
        heads_(call.key.sizes[0] * call.key.sizes[1]) {
    const bool is_few = queries_ * group_ <= kFewQueries;
    const bool has_unit =
        (call.format == MP_BF16 || call.may_round) && backend_.gemm_bf16 != nullptr;
    format_ = has_unit && !is_few ? MP_BF16 : call.format;
    kernel = is_few ? nullptr : has_unit ? backend_.gemm_bf16 : backend_.gemm_f32;
    const double products =
        static_cast<double>(call.query.count() + call.result.count()) * static_cast<double>(keys_);
    threads_ = products < 2 * kLeastThreadProducts ? 1 : context.threads;
    // Enough tasks to even out those that a mask shortens.
    const int64_t wanted = threads_ == 1 ? 1 : ceil_div(2 * int64_t{threads_}, heads_);
    const int64_t rows = std::clamp(queries_ * group_ / wanted, kLeastTaskRows, kTaskRows);
    span_ = even_piece(queries_, max(1, rows / group_), 1);
    parts_ = is_few ? std::clamp<int64_t>(keys_ / kLeastPartKeys, 1, wanted) : 1;
    if (parts_ == 1) return;
    states_ = scratch.take<mp_softmax_row>(heads_ * parts_ * queries_ * group_);
    partial_sums_ = scratch.take<float>(heads_ * parts_ * queries_ * group_ * features_);
  }

  void run() const {
    const int64_t spans = ceil_div(queries_, span_);
    parallel_for(spans * heads_ * parts_, threads_, [&](int64_t index) {
      // Causal spans come longest first.
      attend_span(index / parts_ % heads_, (spans - 1 - index / parts_ / heads_) * span_,
                  index % parts_);
    });
    for (int64_t head = 0; parts_ > 1 && head < heads_; ++head) merge_parts(head);
  }

  const mp_gemm_kernel* kernel;

 private:
  // `head` counts those of the keys, through the whole batch.
  [[nodiscard]] char* rows_of(const View& view, int64_t head, int64_t member, int64_t query) const {
    return head_of(view, head / call_.key.sizes[1], head % call_.key.sizes[1] * group_ + member,
                   query);
  }

  [[nodiscard]] Head shared_head(const View& view, int64_t head) const {
    return {rounded_to(format_, view, head_of(view, head / view.sizes[1], head % view.sizes[1])),
            view.strides[2], view.sizes[3]};
  }

  const float* read_queries(int64_t head, int64_t first, int64_t count, Scratch& scratch) const {
    const View& query = call_.query;
    const int64_t stride = staging_stride(query.sizes[3]);
    auto* const rows = kernel != nullptr ? scratch.take<float>(count * group_ * stride)
                                         : scratch.take_zeroed<float>(count * group_ * stride);
    for (int64_t member = 0; member < group_; ++member) {
      rounded_to(format_, query, rows_of(query, head, member, first))
          .widen(backend_, 0, count, query.sizes[3], query.strides[2], rows + member * stride,
                 group_ * stride);
    }
    return rows;
  }

  const Sight* find_sights(int64_t head, int64_t first, int64_t rows, Scratch& scratch) const {
    auto* const sights = scratch.take<Sight>(rows);
    const int64_t shared = call_.key.sizes[1];
    for (int64_t row = 0; row < rows; ++row) {
      sights[row] = call_.sight(head / shared, head % shared * group_ + row % group_,
                                first + row / group_, row > 0 ? sights[row - 1] : Sight{});
    }
    return sights;
  }

  void attend_span(int64_t head, int64_t first, int64_t part) const {
    const int64_t count = min(span_, queries_ - first);
    const int64_t rows = count * group_;
    Scratch scratch;
    const Sight* const sights = find_sights(head, first, rows, scratch);
    auto* const states = scratch.take<mp_softmax_row>(rows);
    std::fill_n(states, rows, mp_softmax_row{nullptr, 0, -INFINITY, 0.0F});
    AttentionBlock block(backend_, kernel, read_queries(head, first, count, scratch), rows,
                         shared_head(call_.key, head), shared_head(call_.value, head), scratch);
    Keys seen{0, 0};
    for (int64_t row = 0; row < rows; ++row) seen = seen.with(sights[row].keys);
    const int64_t total = max(0, seen.end - seen.first);
    const int64_t end = seen.first + total * (part + 1) / parts_;
    const int64_t length = even_piece(ceil_div(total, parts_), block.length, 32);
    for (int64_t key = seen.first + total * part / parts_; key < end; key += length) {
      const Keys loaded{key, min(key + length, end)};
      block.load(key, loaded.end - key);
      for (int64_t row = 0; row < rows; row += block.height) {
        attend_rows(block, loaded, row, min(block.height, rows - row), sights + row, states + row);
      }
    }
    if (parts_ == 1) return store(head, first, count, states, block.sums, block.sums_stride);
    const int64_t at = (head * parts_ + part) * rows;
    std::copy_n(states, rows, states_ + at);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(block.sums + row * block.sums_stride, features_,
                  partial_sums_ + (at + row) * features_);
    }
  }

  void attend_rows(const AttentionBlock& block, Keys loaded, int64_t row, int64_t rows,
                   const Sight* sights, mp_softmax_row* states) const {
    const mp_dtype mask_type = call_.mask ? call_.mask->type : MP_F32;
    int64_t cols = 0;
    for (int64_t i = 0; i < rows; ++i) {
      const auto& [mask, keys, line] = sights[i];
      states[i].mask = mask != nullptr ? mask + loaded.first * size_of(mask_type) : nullptr;
      states[i].end =
          keys.first >= loaded.end ? 0 : max(0, min(keys.end, loaded.end) - loaded.first);
      cols = max(cols, states[i].end);
    }
    if (cols == 0) return;
    block.multiply_keys(row, rows, cols);
    const mp_softmax_args args{block.scores, block.sums + row * block.sums_stride,
                               states,       rows,
                               cols,         block.scores_stride,
                               features_,    block.sums_stride,
                               scale_,       call_.cap,
                               mask_type};
    backend_.softmax(&args);
    for (int64_t i = 0; call_.dropout && i < rows; ++i) {
      call_.dropout->apply(backend_, sights[i].line, loaded.first, states[i].end,
                           block.scores + i * block.scores_stride);
    }
    block.multiply_values(row, rows, cols);
  }

  // In a fixed order, into the first part.
  void merge_parts(int64_t head) const {
    const int64_t rows = queries_ * group_;
    mp_softmax_row* const states = states_ + head * parts_ * rows;
    float* const sums = partial_sums_ + head * parts_ * rows * features_;
    for (int64_t at = rows; at < parts_ * rows; ++at) {
      mp_softmax_row& state = states[at % rows];
      const mp_softmax_row& other = states[at];
      const float peak = std::max(state.peak, other.peak);
      const auto weight = [&](float own) { return own == peak ? 1.0F : std::exp(own - peak); };
      const float kept = weight(state.peak);
      const float added = weight(other.peak);
      state = {nullptr, 0, peak, state.total * kept + other.total * added};
      float* const own = sums + at % rows * features_;
      std::transform(own, own + features_, sums + at * features_, own,
                     [&](float a, float b) { return a * kept + b * added; });
    }
    store(head, 0, queries_, states, sums, features_);
  }

  void store(int64_t head, int64_t first, int64_t count, const mp_softmax_row* states, float* sums,
             int64_t stride) const {
    Scratch scratch;
    auto* const factors = scratch.take<float>(count);
    for (int64_t member = 0; member < group_; ++member) {
      for (int64_t query = 0; query < count; ++query) {
        const mp_softmax_row& state = states[query * group_ + member];
        const float total = state.total;
        if (call_.logsumexp) {
          *reinterpret_cast<float*>(rows_of(*call_.logsumexp, head, member, first + query)) =
              total == 0.0F ? 0.0F : state.peak + std::log(total);
        }
        factors[query] = total == 0.0F ? 0.0F : 1.0F / total;
        // It saw no key, but its weights of zero may have met a value that is not finite.
        if (total == 0.0F) std::fill_n(sums + (query * group_ + member) * stride, features_, 0.0F);
      }
      mp_sink_args args = sink_into(rows_of(call_.result, head, member, first), call_.result.type,
                                    count, features_, call_.result.strides[2]);
      args.sums = sums + member * stride;
      args.sums_stride = group_ * stride;
      args.row_scales = factors;
      run_sink(backend_, args);
    }
  }

  const Backend& backend_;
  const Attention& call_;
  const float scale_;
  const int64_t group_, queries_, keys_, features_, heads_;
  mp_dtype format_;
  int threads_;
  int64_t span_, parts_;  // the queries of a task, and the tasks that share a head's keys
  mp_softmax_row* states_ = nullptr;
  float* partial_sums_ = nullptr;
};

}  // namespace

void Attention::check() const {
  const auto fits = [&](const View& view, int64_t heads, int64_t length, int64_t features) {
    return view.dims == 4 && view.sizes[0] == query.sizes[0] && view.sizes[1] == heads &&
           view.sizes[2] == length && view.sizes[3] == features &&
           (features == 1 || view.strides[3] == 1);
  };
  const int64_t heads = query.sizes[1];
  const int64_t queries = query.sizes[2];
  const int64_t features = query.sizes[3];
  expect(query.is_float() && key.is_float() && value.is_float() && result.is_float() &&
             format <= MP_F16,
         "attention needs fp32, bf16 or fp16");
  expect(fits(query, heads, queries, features) && fits(key, key.sizes[1], key.sizes[2], features) &&
             fits(value, key.sizes[1], key.sizes[2], value.sizes[3]) &&
             fits(result, heads, queries, value.sizes[3]) && key.sizes[1] > 0 &&
             heads % key.sizes[1] == 0 && features > 0,
         "attention's heads must match, and have adjacent features");
  expect(!mask || (fits(*mask, heads, queries, key.sizes[2]) &&
                   (mask->is_float() || mask->type == MP_I8)),
         "attention's mask must match the scores, and have adjacent keys");
  expect(!logsumexp || (fits(*logsumexp, heads, queries, 1) && logsumexp->type == MP_F32),
         "attention's logsumexp must have an fp32 value for each query");
}

float Attention::logit_scale() const {
  return scale.value_or(static_cast<float>(1 / std::sqrt(query.sizes[3])));
}

Sight Attention::sight(int64_t batch, int64_t head, int64_t position, const Sight& previous) const {
  const int64_t end = causal ? min(position + 1, key.sizes[2]) : key.sizes[2];
  const int64_t line = (batch * query.sizes[1] + head) * query.sizes[2] + position;
  if (!mask) return {nullptr, {0, end}, line};
  const char* const row = head_of(*mask, batch, head, position);
  return {row, row == previous.mask && !causal ? previous.keys : visible_keys(row, mask->type, end),
          line};
}

void attend(const Context& context, const Attention& call) {
  call.check();
  if (call.result.count() == 0) return;
  Scratch scratch;
  const Tasks tasks(context, call, scratch);
  tasks.run();
  if (context.traces == nullptr) return;
  const std::string kernel = tasks.kernel != nullptr
                                 ? tasks.kernel->name
                                 : "few_rows_" + context.backend.owner_of(Entry::few_rows);
  context.traces->push_back({kernel, context.backend.name, "attention, block by block", 0});
}

}  // namespace mp
