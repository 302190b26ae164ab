// The XLA FFI handlers.
//
// Shapes are checked by the Python bindings. Every handler writes the live rows only.
#include <algorithm>
#include <numeric>
#include <vector>

#include "bindings.h"

namespace strata {
namespace {

Stack stack(const ffi::AnyBuffer& buffer, Numbers layouts, size_t index) {
  return records<Layout>(layouts)[index].at(buffer.untyped_data());
}

ffi::Error Dense(Numbers how, Numbers layouts, S32 count, F32 x, ffi::RemainingArgs buffers,
                 ffi::RemainingRets results) {
  int64_t live = *count.typed_data();
  std::vector<Matrix> weights;
  std::vector<float*> out;
  for (size_t m = 0; m < buffers.size(); ++m) {
    weights.push_back(stack(*buffers.get<ffi::AnyBuffer>(m), layouts, m).first);
    out.push_back((*results.get<F32>(m))->typed_data());
  }
  dense(begin(kDense, how), x.typed_data(), live, weights, out.data());
  return ffi::Error::Success();
}

ffi::Error ByHead(Numbers how, Numbers layouts, S32 count, F32 x, ffi::AnyBuffer weights,
                  ffi::Result<F32> out) {
  by_head(begin(kDense, how), x.typed_data(), *count.typed_data(), x.dimensions()[1],
          stack(weights, layouts, 0), out->typed_data());
  return ffi::Error::Success();
}

// `parts` has the weights, the scales and the biases of the gate, and then those of up and of down.
ffi::Error Experts(Numbers how, Numbers layouts, ffi::Span<const float> activation, S32 count, F32 x, S32 ids,
                   ffi::RemainingArgs parts, ffi::Result<F32> out) {
  Glu glu = {.activation = *reinterpret_cast<const Activation*>(activation.begin())};
  for (size_t part = 0, next = 0; part < Glu::kParts; ++part) {
    glu.stacks[part] = stack(*parts.get<ffi::AnyBuffer>(next++), layouts, part);
    glu.affines[part].scales = optional(*parts.get<F32>(next++));
    glu.affines[part].biases = optional(*parts.get<F32>(next++));
  }
  int64_t live = *count.typed_data(), slots = ids.dimensions()[1], width = out->dimensions()[2];
  for (int64_t slot = 0; slot < live * slots; ++slot) {
    if (ids.typed_data()[slot] < 0) std::fill_n(out->typed_data() + slot * width, width, 0.f);
  }
  experts(begin(kExperts, how), x.typed_data(), ids.typed_data(), live, slots, glu, out->typed_data());
  return ffi::Error::Success();
}

Cached cached_head(const ffi::AnyBuffer& items, const F32& scales, int64_t head) {
  const int64_t first = head * items.dimensions()[2], width = items.dimensions()[3];
  const int64_t item_bytes = items.size_bytes() / items.element_count(), groups = scales.dimensions()[3];
  return {
      .items = static_cast<const char*>(items.untyped_data()) + first * width * item_bytes,
      .scales = scales.typed_data() + first * groups,
      .item_bytes = item_bytes,
      .width = width,
      .group = groups ? width / groups : width,
  };
}

// With `block` above zero, row r sees the blocks in chosen[r] and its own unfinished block.
ffi::Error Attend(Numbers how, int64_t block, int64_t window, bool latent, S32 count, S32 positions,
                  S32 sequences, S32 table, F32 q, ffi::AnyBuffer keys, F32 key_scales, ffi::AnyBuffer values,
                  F32 value_scales, S32 chosen, F32 sinks, ffi::Result<F32> out) {
  constexpr int64_t kRows = 16;       // neighbours in one sequence share the widening of keys and values
  constexpr int64_t kLeastHeads = 4;  // in one task, or the widening would outweigh the products
  Runner run = begin(kAttention, how);
  const PagedRows rows = PagedRows::of(count, positions, sequences, table);
  int64_t budget = chosen.dimensions()[1];
  int64_t kv_heads = keys.dimensions()[1], page = keys.dimensions()[2];
  int64_t all_heads = q.dimensions()[1], heads = all_heads / kv_heads;
  if (!rows.fit(page)) return past_the_table();

  auto sparse = [&](int64_t row) { return block && (rows.position[row] + 1) / block > budget; };
  std::vector<int64_t> starts;
  for (int64_t row = 0; row < rows.live; ++row) {
    if (!row || sparse(row) || rows.sequence[row] != rows.sequence[row - 1] || row - starts.back() == kRows)
      starts.push_back(row);
  }
  int64_t units = starts.size();
  starts.push_back(rows.live);
  // Where there would be fewer tasks than threads, the heads that share their keys are cut into parts.
  const int64_t threads = std::min(run.budget.pool, run.budget.stage);
  const int64_t parts =
      std::max<int64_t>(1, std::min(threads / std::max<int64_t>(1, kv_heads * units), heads / kLeastHeads));
  parallel_for(run.budget, kv_heads * parts * units, [&](int64_t task) {
    int64_t unit = units - 1 - task % units, row = starts[unit];  // the longest first
    int64_t g = task / units / parts, part = task / units % parts;
    int64_t head = g * heads + part * heads / parts, end = g * heads + (part + 1) * heads / parts;
    Attention a = {
        .q = q.typed_data() + (row * all_heads + head) * q.dimensions()[2],
        .out = out->typed_data() + (row * all_heads + head) * out->dimensions()[2],
        .sinks = optional(sinks) ? sinks.typed_data() + head : nullptr,
        .rows = starts[unit + 1] - row,
        .heads = end - head,
        .all_heads = all_heads,
        .keys = cached_head(keys, key_scales, g),
        .values = cached_head(values, value_scales, g),
        .latent = latent,
        .pages = rows.pages(row, page, kv_heads * page),
        .chosen = nullptr,
        .visible = rows.position[row] + 1,
        .window = window ? window : INT32_MAX,
    };
    thread_local std::vector<int32_t> visible;
    if (sparse(row)) {
      visible.clear();
      for (int64_t i = 0; i < budget; ++i) {  // a block lies within one page
        int64_t first = a.pages.row_of(chosen.typed_data()[row * budget + i] * block);
        for (int64_t j = 0; j < block; ++j) visible.push_back(first + j);
      }
      for (int64_t p = a.visible / block * block; p < a.visible; ++p) visible.push_back(a.pages.row_of(p));
      a.chosen = visible.data();
      a.visible = visible.size();
    }
    run.kernels.attend(a);
  });
  return ffi::Error::Success();
}

// The best complete blocks of each row in rising order, then -1. The earlier block wins a tie.
ffi::Error Select(Numbers how, int64_t block, S32 count, S32 positions, S32 sequences, S32 table, F32 q,
                  F32 keys, ffi::Result<S32> out) {
  Runner run = begin(kSelect, how);
  const PagedRows rows = PagedRows::of(count, positions, sequences, table);
  int64_t heads = q.dimensions()[1], width = q.dimensions()[2], budget = out->dimensions()[1];
  int64_t per_page = keys.dimensions()[1];
  if (!rows.fit(per_page * block)) return past_the_table();
  std::fill_n(out->typed_data(), out->element_count(), -1);
  parallel_for(run.budget, rows.live, [&](int64_t row) {
    int64_t blocks = (rows.position[row] + 1) / block;
    int32_t* chosen = out->typed_data() + row * budget;
    if (blocks <= budget) return std::iota(chosen, chosen + blocks, 0);
    thread_local std::vector<float> scores, ranked;
    scores.resize(blocks);
    run.kernels.score_blocks({
        .q = q.typed_data() + row * heads * width,
        .heads = heads,
        .width = width,
        .keys = keys.typed_data(),
        .pages = rows.pages(row, per_page, per_page),
        .blocks = blocks,
        .scores = scores.data(),
    });
    for (float& score : scores) score = score > 0 ? score : 0;  // a NaN would break the ordering
    ranked = scores;
    std::nth_element(ranked.begin(), ranked.begin() + budget - 1, ranked.end(), std::greater<>());
    float least = ranked[budget - 1];
    int64_t ties = std::count(ranked.begin(), ranked.begin() + budget, least);
    for (int64_t b = 0; b < blocks; ++b) {
      const bool wins_tie = scores[b] == least && ties > 0;
      if (wins_tie) --ties;
      if (wins_tie || scores[b] > least) *chosen++ = b;
    }
  });
  return ffi::Error::Success();
}

// Run r writes its outputs from row r on. `updated` is `memory` itself.
ffi::Error DeltaRule(Numbers how, bool grouped, S32 runs, F32 memory, F32 q, F32 k, F32 v, F32 beta,
                     F32 decay, ffi::Result<F32> updated, ffi::Result<F32> out) {
  struct Run {
    int32_t sequence, folded, settled, start, stop, empty;
  };
  Runner run = begin(kDelta, how);
  const Run* all = reinterpret_cast<const Run*>(runs.typed_data());
  int64_t capacity = k.dimensions()[1], key_heads = k.dimensions()[2], size = k.dimensions()[3];
  int64_t heads = v.dimensions()[2];
  std::vector<int64_t> active;
  for (int64_t r = 0; r < runs.dimensions()[0]; ++r) {
    if (all[r].folded < all[r].stop) active.push_back(r);
  }
  parallel_for(run.budget, active.size() * heads, [&](int64_t task) {
    int64_t row = active[task / heads], h = task % heads;
    int64_t key = grouped ? h / (heads / key_heads) : h % key_heads;
    const Run& r = all[row];
    int64_t log = r.sequence % k.dimensions()[0] * capacity;  // a prefill chunk brings a log of its own
    run.kernels.delta({
        .memory = updated->typed_data() + (r.sequence * heads + h) * size * size,
        .k = k.typed_data() + (log * key_heads + key) * size,
        .v = v.typed_data() + (log * heads + h) * size,
        .beta = beta.typed_data() + log * heads + h,
        .decay = decay.typed_data() + log * heads + h,
        .size = size,
        .capacity = capacity,
        .k_stride = key_heads * size,
        .v_stride = heads * size,
        .gate_stride = heads,
        .q = q.typed_data() + (row * key_heads + key) * size,
        .out = out->typed_data() + (row * heads + h) * size,
        .folded = r.folded,
        .settled = r.settled,
        .start = r.start,
        .stop = r.stop,
        .empty = r.empty != 0,
    });
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    strata_dense, Dense,
    bind().Attr<Numbers>("layouts").Arg<S32>().Arg<F32>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    strata_by_head, ByHead,
    bind().Attr<Numbers>("layouts").Arg<S32>().Arg<F32>().Arg<ffi::AnyBuffer>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_experts, Experts,
                              bind()
                                  .Attr<Numbers>("layouts")
                                  .Attr<ffi::Span<const float>>("activation")
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .RemainingArgs()
                                  .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_attend, Attend,
                              bind()
                                  .Attr<int64_t>("block")
                                  .Attr<int64_t>("window")
                                  .Attr<bool>("latent")
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<F32>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_select, Select,
                              bind()
                                  .Attr<int64_t>("block")
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Ret<S32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_delta, DeltaRule,
                              bind()
                                  .Attr<bool>("grouped")
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Ret<F32>()
                                  .Ret<F32>());
#pragma GCC visibility pop

}  // namespace strata
