// The small steps between the products. XLA would run each as several programs over all eight rows of a
// window, which on a decode step takes as long as a third of the weights.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "bindings.h"

namespace strata {
namespace {

constexpr int64_t kTaskValues = 32768;  // fewer are not worth waking a thread for
constexpr int64_t kRouteCost = 8;       // ranking an expert takes about as long as norming this many values
constexpr int kPartials = 16;           // separate sums, which the compiler can keep in vectors

int64_t row_size(const F32& x) { return x.element_count() / x.dimensions()[0]; }

template <class Body>
ffi::Error each_row(Numbers how, const S32& count, int64_t size, Body body) {
  int64_t live = *count.typed_data(), step = 1 + kTaskValues / size;
  parallel_for(begin(kRowwise, how).budget, divide_up(live, step), [&](int64_t task) {
    for (int64_t row = task * step; row < std::min(live, (task + 1) * step); ++row) body(row);
  });
  return ffi::Error::Success();
}

// The weight is repeated along the row, for heads that share it.
ffi::Error Norm(Numbers how, float epsilon, S32 count, F32 x, F32 weight, ffi::Result<F32> out) {
  int64_t size = row_size(x), width = x.dimensions().back(), period = weight.element_count();
  return each_row(how, count, size, [&](int64_t row) {
    for (int64_t at = 0; at < size; at += width) {
      const float* __restrict in = x.typed_data() + row * size + at;
      const float* __restrict w = weight.typed_data() + at % period;
      float* __restrict y = out->typed_data() + row * size + at;
      float partial[kPartials] = {};
      float total = 0;
      int64_t i = 0;
      for (; i + kPartials <= width; i += kPartials) {
        for (int j = 0; j < kPartials; ++j) partial[j] += in[i + j] * in[i + j];
      }
      for (; i < width; ++i) total += in[i] * in[i];
      for (float part : partial) total += part;
      float scale = 1 / std::sqrt(total / width + epsilon);
      for (i = 0; i < width; ++i) y[i] = in[i] * scale * w[i];
    }
  });
}

ffi::Error Rotate(Numbers how, ffi::Span<const float> frequencies, bool adjacent, float magnitude,
                  float scale, S32 count, S32 position, F32 x, ffi::Result<F32> out) {
  int64_t size = row_size(x), width = x.dimensions()[2], half = frequencies.size();
  return each_row(how, count, size, [&](int64_t row) {
    thread_local std::vector<float> turns;
    turns.resize(2 * half);
    float *cos = turns.data(), *sin = cos + half;
    for (int64_t j = 0; j < half; ++j) {
      float angle = position.typed_data()[row] * frequencies[j];
      cos[j] = scale * magnitude * std::cos(angle);
      sin[j] = scale * magnitude * std::sin(angle);
    }
    for (int64_t at = row * size; at < (row + 1) * size; at += width) {
      const float* __restrict in = x.typed_data() + at;
      float* __restrict y = out->typed_data() + at;
      auto turn = [&](int64_t j, int64_t u, int64_t v) {
        y[u] = in[u] * cos[j] - in[v] * sin[j];
        y[v] = in[u] * sin[j] + in[v] * cos[j];
      };
      if (adjacent) {
        for (int64_t j = 0; j < half; ++j) turn(j, 2 * j, 2 * j + 1);
      } else {
        for (int64_t j = 0; j < half; ++j) turn(j, j, j + half);
      }
      for (int64_t i = 2 * half; i < width; ++i) y[i] = scale * in[i];
    }
  });
}

// Returns the scale.
float to_int8(const float* __restrict in, int64_t size, int8_t* __restrict out) {
  int32_t peak = 0;  // compared as integers, a NaN is the largest value, so it reaches the scale
  for (int64_t i = 0; i < size; ++i) peak = std::max(peak, std::bit_cast<int32_t>(in[i]) & kMagnitudeBits);
  float scale = std::bit_cast<float>(peak) / INT8_MAX;
  float inverse = 1 / std::max(scale, kTiny);
  for (int64_t i = 0; i < size; ++i) out[i] = int8_t(std::bit_cast<int32_t>(in[i] * inverse + kRounder));
  return scale;
}

// Quantizes each live row into its place in the cache, which the results alias.
ffi::Error Store(Numbers how, S32 count, S32 positions, S32 sequences, S32 table, F32 x, ffi::Buffer<ffi::S8>,
                 F32, ffi::Result<ffi::Buffer<ffi::S8>> items, ffi::Result<F32> scales) {
  const PagedRows rows = PagedRows::of(count, positions, sequences, table);
  int64_t heads = x.dimensions()[1], width = x.dimensions()[2], page = items->dimensions()[2];
  int64_t groups = scales->dimensions()[3], group = width / groups;
  if (!rows.fit(page)) return past_the_table();
  return each_row(how, count, heads * width, [&](int64_t row) {
    int64_t first_head = rows.pages(row, page, heads * page).row_of(rows.position[row]);
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t g = 0; g < groups; ++g) {
        const float* in = x.typed_data() + (row * heads + head) * width + g * group;
        int64_t at = (first_head + head * page) * groups + g;
        scales->typed_data()[at] = to_int8(in, group, items->typed_data() + at * group);
      }
    }
  });
}

// The places of the `count` greatest values, the greatest first. The earlier wins a tie.
void find_best(const float* values, int64_t size, int64_t count, int32_t* best) {
  for (int64_t e = 0; e < size; ++e) {
    int64_t at = std::min(e, count);
    // A NaN wins, since it must reach the output.
    for (; at > 0 && (values[e] > values[best[at - 1]] || std::isnan(values[e])); --at) {
      if (at < count) best[at] = best[at - 1];
    }
    if (at < count) best[at] = e;
  }
}

// The best experts of each row, and a softmax over them.
ffi::Error Route(Numbers how, float scale, S32 count, F32 logits, ffi::Result<S32> ids,
                 ffi::Result<F32> weights) {
  int64_t experts = row_size(logits), used = ids->dimensions()[1];
  std::fill_n(ids->typed_data(), ids->element_count(), -1);
  return each_row(how, count, kRouteCost * experts, [&](int64_t row) {
    const float* in = logits.typed_data() + row * experts;
    int32_t* best = ids->typed_data() + row * used;
    float* w = weights->typed_data() + row * used;
    find_best(in, experts, used, best);
    float total = 0;
    for (int64_t i = 0; i < used; ++i) {
      w[i] = std::exp(in[best[i]] - in[best[0]]);
      total += w[i];
    }
    for (int64_t i = 0; i < used; ++i) w[i] *= scale / total;
  });
}

void to_scores(const float* logits, bool sigmoid, std::span<float> scores) {
  const float* end = logits + scores.size();
  if (sigmoid) {
    std::transform(logits, end, scores.begin(), [](float logit) { return 1 / (1 + std::exp(-logit)); });
    return;
  }
  const float peak = *std::max_element(logits, end);
  std::transform(logits, end, scores.begin(), [&](float logit) { return std::exp(logit - peak); });
  const float total = std::accumulate(scores.begin(), scores.end(), 0.f);
  for (float& score : scores) score /= total;
}

// A group's merit is that of its two best experts. The experts of all but the best groups lose theirs.
void keep_best_groups(std::span<float> merits, int64_t groups, int64_t kept) {
  const int64_t size = merits.size() / groups;
  std::vector<float> of_groups(groups);
  for (int64_t g = 0; g < groups; ++g) {
    int32_t two[2];
    find_best(&merits[g * size], size, 2, two);
    of_groups[g] = merits[g * size + two[0]] + merits[g * size + two[1]];
  }
  std::vector<int32_t> ranked(groups);
  find_best(of_groups.data(), groups, groups, ranked.data());
  for (int64_t i = kept; i < groups; ++i) std::fill_n(&merits[ranked[i] * size], size, -INFINITY);
}

// BalancedRouterSpec in specs.py.
ffi::Error RouteBalanced(Numbers how, float scale, bool sigmoid, bool normalized, int64_t groups,
                         int64_t used_groups, S32 count, F32 logits, F32 bias, ffi::Result<S32> ids,
                         ffi::Result<F32> weights) {
  constexpr float kLeastTotal = 0x1p-14f;
  int64_t experts = row_size(logits), used = ids->dimensions()[1];
  std::fill_n(ids->typed_data(), ids->element_count(), -1);
  return each_row(how, count, kRouteCost * experts, [&](int64_t row) {
    std::vector<float> scores(experts), merits(experts);
    to_scores(logits.typed_data() + row * experts, sigmoid, scores);
    std::transform(scores.begin(), scores.end(), bias.typed_data(), merits.begin(), std::plus<>());
    if (groups > 1) keep_best_groups(merits, groups, used_groups);
    int32_t* best = ids->typed_data() + row * used;
    find_best(merits.data(), experts, used, best);
    float total = 0;
    for (int64_t i = 0; i < used; ++i) total += scores[best[i]];
    const float factor = normalized ? scale / std::max(total, kLeastTotal) : scale;
    for (int64_t i = 0; i < used; ++i) weights->typed_data()[row * used + i] = factor * scores[best[i]];
  });
}

ffi::Error WeightedSum(Numbers how, S32 count, F32 each, F32 weights, ffi::Result<F32> out) {
  int64_t slots = each.dimensions()[1], width = each.dimensions()[2];
  return each_row(how, count, slots * width, [&](int64_t row) {
    float* __restrict y = out->typed_data() + row * width;
    std::fill_n(y, width, 0.f);
    for (int64_t slot = row * slots; slot < (row + 1) * slots; ++slot) {
      const float* __restrict in = each.typed_data() + slot * width;
      const float weight = weights.typed_data()[slot];
      for (int64_t i = 0; i < width; ++i) y[i] += weight * in[i];
    }
  });
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_norm, Norm,
                              bind().Attr<float>("epsilon").Arg<S32>().Arg<F32>().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_rotate, Rotate,
                              bind()
                                  .Attr<ffi::Span<const float>>("frequencies")
                                  .Attr<bool>("adjacent")
                                  .Attr<float>("magnitude")
                                  .Attr<float>("scale")
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_store, Store,
                              bind()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<ffi::Buffer<ffi::S8>>()
                                  .Arg<F32>()
                                  .Ret<ffi::Buffer<ffi::S8>>()
                                  .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_route, Route,
                              bind().Attr<float>("scale").Arg<S32>().Arg<F32>().Ret<S32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_route_balanced, RouteBalanced,
                              bind()
                                  .Attr<float>("scale")
                                  .Attr<bool>("sigmoid")
                                  .Attr<bool>("normalized")
                                  .Attr<int64_t>("groups")
                                  .Attr<int64_t>("used_groups")
                                  .Arg<S32>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Ret<S32>()
                                  .Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(strata_weighted_sum, WeightedSum,
                              bind().Arg<S32>().Arg<F32>().Arg<F32>().Ret<F32>());
#pragma GCC visibility pop

}  // namespace strata
