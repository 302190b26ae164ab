// The XLA FFI handlers of products and attention.
//
// Shapes are checked by the Python bindings. Every handler writes the live rows only.
#include <algorithm>
#include <numeric>
#include <vector>

#include "bindings.h"
#include "rowwise.h"
#include "scratch.h"

namespace strata {
namespace {

// What passes between the steps of one handler. XLA's buffers are new in every run, so their pages would
// fault.
thread_local Scratch wide_scratch, narrow_scratch;

ffi::Error Dense(Numbers how, Numbers layouts, S32 count, F32 x, ffi::RemainingArgs buffers,
                 ffi::RemainingRets results) {
  int64_t live = *count.typed_data();
  std::vector<Matrix> weights;
  std::vector<float*> out;
  weights.reserve(buffers.size());
  out.reserve(buffers.size());
  for (size_t m = 0; m < buffers.size(); ++m) {
    weights.push_back(stack(*buffers.get<ffi::AnyBuffer>(m), layouts, m).first);
    out.push_back((*results.get<F32>(m))->typed_data());
  }
  dense(begin(kDense, how), x.typed_data(), live, weights, out.data());
  return ffi::Error::Success();
}

// The product with heads that are normed, if there is a `norm`, and then gated.
ffi::Error GatedDense(Numbers how, Numbers layouts, float epsilon, bool silu, S32 count, F32 x, F32 gate,
                      F32 norm, ffi::AnyBuffer weights, ffi::Result<F32> out) {
  const Runner run = begin(kDense, how);
  const int64_t live = *count.typed_data(), heads = x.dimensions()[1], width = x.dimensions()[2];
  float* gated = wide_scratch.get<float>(live * heads * width);
  each_piece(run, live * heads, kGateCost * width, [&](int64_t head) {
    const float *in = x.typed_data() + head * width, *own_gate = gate.typed_data() + head * width;
    float* y = gated + head * width;
    if (optional(norm)) {
      rms_norm(in, norm.typed_data(), epsilon, width, y);
    } else {
      std::copy_n(in, width, y);
    }
    apply_gate(run.kernels, own_gate, y, width);
    for (int64_t i = 0; silu && i < width; ++i) y[i] *= own_gate[i];
  });
  const Matrix w = stack(weights, layouts, 0).first;
  float* y = out->typed_data();
  dense(run, gated, live, {&w, 1}, &y);
  return ffi::Error::Success();
}

// `buffers` has the inward matrices, and then `up`. `others` has the products with all but the first of
// those.
ffi::Error MixStreams(Numbers how, Numbers layouts, float epsilon, S32 count, F32 h, F32 norm,
                      ffi::RemainingArgs buffers, ffi::Result<F32> mean, ffi::RemainingRets others) {
  const Runner run = begin(kDense, how);
  const int64_t live = *count.typed_data(), streams = h.dimensions()[1], width = h.dimensions()[2];
  std::vector<Matrix> weights;
  weights.reserve(buffers.size());
  for (size_t m = 0; m < buffers.size(); ++m) {
    weights.push_back(stack(*buffers.get<ffi::AnyBuffer>(m), layouts, m).first);
  }
  const int64_t rank = weights[0].rows;
  float *normed = wide_scratch.get<float>(2 * live * streams * width),
        *gates = normed + live * streams * width;
  float* low = narrow_scratch.get<float>(live * rank);
  std::vector<float*> inward(1 + others.size(), low);
  for (size_t m = 0; m < others.size(); ++m) inward[1 + m] = (*others.get<F32>(m))->typed_data();

  each_piece(run, live * streams, width, [&](int64_t i) {
    rms_norm(h.typed_data() + i * width, norm.typed_data() + i % streams * width, epsilon, width,
             normed + i * width);
  });
  dense(run, normed, live, std::span(weights).first(inward.size()), inward.data());
  each_piece(run, live, kGateCost * rank, [&](int64_t row) {
    float* own = low + row * rank;
    for (int64_t i = 0; i < rank; ++i) own[i] /= streams;
    apply_gate(run.kernels, own, own, rank);
  });
  dense(run, low, live, std::span(weights).last(1), &gates);
  const int64_t pieces = divide_up(width, kPiece);
  each_piece(run, live * pieces, kGateCost * streams * std::min(kPiece, width), [&](int64_t piece) {
    const int64_t row = piece / pieces, first = piece % pieces * kPiece,
                  size = std::min(kPiece, width - first);
    float* __restrict y = mean->typed_data() + row * width + first;
    std::fill_n(y, size, 0.f);
    for (int64_t stream = 0; stream < streams; ++stream) {
      const int64_t at = (row * streams + stream) * width + first;
      apply_gate(run.kernels, gates + at, normed + at, size);
      for (int64_t i = 0; i < size; ++i) y[i] += normed[at + i];
    }
    for (int64_t i = 0; i < size; ++i) y[i] /= streams;
  });
  return ffi::Error::Success();
}

ffi::Error ByHead(Numbers how, Numbers layouts, S32 count, F32 x, ffi::AnyBuffer weights,
                  ffi::Result<F32> out) {
  by_head(begin(kDense, how), x.typed_data(), *count.typed_data(), x.dimensions()[1],
          stack(weights, layouts, 0), out->typed_data());
  return ffi::Error::Success();
}

// `parts` has the matrices of the gate, up and down, and then, if any has them, the scales and biases of
// each. Given `weights`, the result is each row's weighted sum.
ffi::Error Experts(Numbers how, Numbers layouts, ffi::Span<const float> activation, S32 count, F32 x, S32 ids,
                   F32 weights, ffi::RemainingArgs parts, ffi::Result<F32> out) {
  const Runner run = begin(kExperts, how);
  Glu glu = {.activation = *reinterpret_cast<const Activation*>(activation.begin())};
  for (size_t part = 0; part < Glu::kParts; ++part) {
    glu.stacks[part] = stack(*parts.get<ffi::AnyBuffer>(part), layouts, part);
    if (parts.size() == Glu::kParts) continue;
    glu.affines[part].scales = optional(*parts.get<F32>(Glu::kParts + 2 * part));
    glu.affines[part].biases = optional(*parts.get<F32>(Glu::kParts + 2 * part + 1));
  }
  const int64_t live = *count.typed_data(), slots = ids.dimensions()[1], width = x.dimensions()[1];
  float* each = optional(weights) ? wide_scratch.get<float>(live * slots * width) : out->typed_data();
  for (int64_t slot = 0; slot < live * slots; ++slot) {
    if (ids.typed_data()[slot] < 0) std::fill_n(each + slot * width, width, 0.f);
  }
  return guarded([&] {
    experts(run, x.typed_data(), ids.typed_data(), live, slots, glu, each);
    if (optional(weights))
      weighted_sums(run, each, weights.typed_data(), live, slots, width, out->typed_data());
  });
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
  constexpr int64_t kRows = 32;       // neighbours in one sequence share the widening of keys and values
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
  const int64_t threads = run.budget.threads();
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

}  // namespace

STRATA_HANDLER(dense, Dense, "layouts");
STRATA_HANDLER(gated_dense, GatedDense, "layouts", "epsilon", "silu");
STRATA_HANDLER(mix_streams, MixStreams, "layouts", "epsilon");
STRATA_HANDLER(by_head, ByHead, "layouts");
STRATA_HANDLER(experts, Experts, "layouts", "activation");
STRATA_HANDLER(attend, Attend, "block", "window", "latent");
STRATA_HANDLER(select, Select, "block");

}  // namespace strata
