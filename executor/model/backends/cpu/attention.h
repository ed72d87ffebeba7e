// Attention straight from the pages, with a running softmax.
//
// A row with few queries goes alone, with keys in the lanes, and reads each page once for all of its
// heads. Where a request has many queries for a KV head, bundles of them go in the lanes instead.
#pragma once

#include "cache.h"

constexpr int BUNDLE = 2 * LANES;            // queries
constexpr int BUNDLE_KEYS = 32;              // between two corrections of a bundle's softmax
constexpr int SPAN = LANES == 16 ? 8 : 4;    // keys, or columns of values, with sums in registers
constexpr Size FEW_KEYS = 64;                // not worth another thread
constexpr float NO_SCORE = -0x1p100f;        // finite, so that it can be taken from itself

struct Layer {
  const Step& step;
  Size index, window;
  const float* queries;
  Size stride;  // from one row's queries to the next's
  float* out;

  Size first_key(Size row) const {
    return window ? std::max<Size>(step.positions[row] - window + 1, 0) : 0;
  }
};

// Some tokens' keys and values for one KV head. Positions outside [low, high] read the nearest
// inside, because any other slot may hold a NaN.
template <int COUNT>
struct Tokens {
  Size entries[COUNT];
  const float *keys[COUNT], *values[COUNT];

  INLINE void find(const Layer& layer, Size row, Size first, Size low, Size high) {
    for (int n = 0; n < COUNT; n++)
      entries[n] = layer.step.entry(layer.index, row, std::clamp(first + n, low, high));
  }

  INLINE void read(const Cache cache, Size kv_head, float* room) {
    for (int n = 0; n < COUNT; n++, room += 2 * cache.width) {
      Size key = entries[n] + kv_head;
      keys[n] = read_vector(cache, key, room);
      values[n] = cache.parts == 1 ? keys[n] : read_vector(cache, key + cache.kv_heads, room + cache.width);
    }
  }
};

// A head's progress over some keys: `width` weighted values, LANES sums of weights, and its top score.
constexpr Size progress_size(Size width) { return width + 2 * LANES; }

INLINE void advance(const Tokens<LANES>& tokens, Ints seen, const float* query, Size width, float* progress) {
  Floats dots[LANES] = {};
  for (Size at = 0; at < width; at += LANES)
    UNROLLED for (int n = 0; n < LANES; n++) dots[n] += load(query + at) * load(tokens.keys[n] + at);
  Floats scores = seen ? sums_of(dots) * (1 / std::sqrt(float(width))) : all(-INFINITY);
  float& top = progress[width + LANES];
  if (float best = largest_of(scores); best > top) {
    Floats fading = exponential(all(top - best));
    for (Size at = 0; at <= width; at += LANES) store(progress + at, load(progress + at) * fading);
    top = best;
  }
  Floats weights = exponential(scores - top);
  store(progress + width, load(progress + width) + weights);
  for (Size at = 0; at < width; at += LANES) {
    Floats sums[2] = {load(progress + at), {}};
    UNROLLED for (int n = 0; n < LANES; n++) sums[n % 2] += weights[n] * load(tokens.values[n] + at);
    store(progress + at, sums[0] + sums[1]);
  }
}

// One of `parts` equal parts of a row's keys.
inline void attend_alone(const Layer& layer, Size row, Size part, Size parts, float* progress) {
  const Cache& cache = *layer.step.cache;
  const Size width = cache.width, size = progress_size(width), group = cache.group();
  const Size low = layer.first_key(row), high = layer.step.positions[row], start = low / LANES * LANES;
  const Size share = round_up(ceil_div(high + 1 - start, parts), LANES);
  const Size end = std::min(start + (part + 1) * share, high + 1);
  const Size head_bytes = LANES * cache.parts * cache.kv_heads * cache.vector_bytes() / cache.heads;
  std::fill_n(progress, cache.heads * size, 0.f);
  for (Size head = 0; head < cache.heads; head++) progress[head * size + width + LANES] = NO_SCORE;

  float* room = scratch<Layer>(2 * LANES * width);
  Tokens<LANES> tokens;
  for (Size first = start + part * share; first < end; first += LANES) {
    tokens.find(layer, row, first, low, high);
    Ints positions = int32_t(first) + lane_numbers();
    Ints seen = (positions >= int32_t(low)) & (positions <= int32_t(high));
    Size next = layer.step.entry(layer.index, row, first + LANES < end ? first + LANES : first);
    const char* ahead = cache.vectors + next * cache.vector_bytes();
    for (Size kv_head = 0, head = 0; kv_head < cache.kv_heads; kv_head++) {
      tokens.read(cache, kv_head, room);
      for (; head < (kv_head + 1) * group; head++, ahead += head_bytes) {
        for (Size at = 0; at < head_bytes; at += CACHE_LINE) __builtin_prefetch(ahead + at, 0, 2);
        advance(tokens, seen, layer.queries + row * layer.stride + head * width, width, progress + head * size);
      }
    }
  }
}

inline void join_parts(const Cache& cache, const float* progress, Size parts, float* out) {
  const Size width = cache.width, size = progress_size(width), apart = cache.heads * size;
  for (Size head = 0; head < cache.heads; head++, progress += size, out += width) {
    float top = NO_SCORE, total = 0;
    for (Size part = 0; part < parts; part++) top = std::max(top, progress[part * apart + width + LANES]);
    std::fill_n(out, width, 0.f);
    for (const float* part = progress; part < progress + parts * apart; part += apart) {
      Floats weight = exponential(all(part[width + LANES] - top));
      total += sum_of(load(part + width) * weight);
      for (Size at = 0; at < width; at += LANES) store(out + at, load(out + at) + load(part + at) * weight);
    }
    for (Size at = 0; at < width; at += LANES) store(out + at, load(out + at) / total);
  }
}

// sums[n] += the sum over `count` steps of scalar(n, step) * lanes[step], each a bundle wide.
template <class Scalar>
INLINE void accumulate(Floats (*sums)[2], const Floats (*lanes)[2], Size count, Scalar scalar) {
  Floats held[SPAN][2];
  UNROLLED for (int n = 0; n < SPAN; n++) held[n][0] = sums[n][0], held[n][1] = sums[n][1];
  for (Size step = 0; step < count; step++)
    UNROLLED for (int n = 0; n < SPAN; n++) {
      held[n][0] += scalar(n, step) * lanes[step][0];
      held[n][1] += scalar(n, step) * lanes[step][1];
    }
  UNROLLED for (int n = 0; n < SPAN; n++) sums[n][0] = held[n][0], sums[n][1] = held[n][1];
}

// A KV head's queries are numbered row by row, and a bundle's all belong to one request.
inline void attend_bundle(const Layer& layer, Size first_query, Size count, Size kv_head) {
  const Cache& cache = *layer.step.cache;
  const Size width = cache.width, group = cache.group();
  float* room = scratch<Layer>((2 * BUNDLE + 2 * BUNDLE_KEYS) * width);
  auto queries = (Floats(*)[2])(room + 2 * BUNDLE_KEYS * width), mixed = queries + width;
  Size rows[BUNDLE], columns[BUNDLE];
  int32_t lows[BUNDLE], highs[BUNDLE];
  const float gain = 1 / std::sqrt(float(width));
  for (int lane = 0; lane < BUNDLE; lane++) {
    Size query = first_query + std::min<Size>(lane, count - 1), row = query / group;
    rows[lane] = row, columns[lane] = (kv_head * group + query % group) * width;
    lows[lane] = layer.first_key(row), highs[lane] = layer.step.positions[row];
    const float* given = layer.queries + row * layer.stride + columns[lane];
    for (Size at = 0; at < width; at++) ((float*)queries[at])[lane] = given[at] * gain;
  }
  memset(mixed, 0, width * sizeof *mixed);

  Floats tops[2] = {all(NO_SCORE), all(NO_SCORE)}, totals[2] = {};
  Tokens<BUNDLE_KEYS> tokens;
  for (int32_t first = lows[0], high = highs[BUNDLE - 1]; first <= high; first += BUNDLE_KEYS) {
    tokens.find(layer, rows[0], first, lows[0], high);
    tokens.read(cache, kv_head, room);
    const int keys = std::min(BUNDLE_KEYS, high + 1 - first);
    Floats scores[BUNDLE_KEYS][2] = {};
    for (int key = 0; key < keys; key += SPAN)
      accumulate(scores + key, queries, width, [&](int n, Size at) { return tokens.keys[key + n][at]; });
    for (int half = 0; half < 2; half++) {
      Ints earliest = load<Ints>(lows + half * LANES), latest = load<Ints>(highs + half * LANES);
      Floats top = tops[half];
      for (int key = 0; key < keys; key++) {
        Ints seen = (first + key >= earliest) & (first + key <= latest);
        scores[key][half] = seen ? scores[key][half] : all(-INFINITY);
        top = larger(top, scores[key][half]);
      }
      Floats fading = exponential(tops[half] - top);
      tops[half] = top, totals[half] *= fading;
      for (Size at = 0; at < width; at++) mixed[at][half] *= fading;
      for (int key = 0; key < keys; key++)
        totals[half] += scores[key][half] = exponential(scores[key][half] - top);
    }
    for (Size at = 0; at < width; at += SPAN)
      accumulate(mixed + at, scores, keys, [&](int n, Size key) { return tokens.values[key][at + n]; });
  }

  for (int lane = 0; lane < count; lane++) {
    float* out = layer.out + rows[lane] * cache.heads * width + columns[lane];
    float share = 1 / totals[lane / LANES][lane % LANES];
    for (Size at = 0; at < width; at++) out[at] = ((float*)mixed[at])[lane] * share;
  }
}

extern "C" Size bundle_queries() { return BUNDLE; }

// Caches each row's entries, then attends into [rows, heads * width]. No window is a window of zero.
extern "C" void attend(const Step* step, Size index, Size window, const float* queries, Size stride,
                       const float* entries, Size entries_stride, float* out) {
  const Cache& cache = *step->cache;
  const Layer layer{*step, index, window, queries, stride, out};
  const Size lone = step->lone_count, size = cache.heads * progress_size(cache.width);
  // Few rows are cut along their keys, so that a long context keeps every thread busy.
  Size keys = 1, threads = omp_get_max_threads();
  for (Size n = 0; n < lone; n++) {
    Size row = step->lone_rows[n];
    keys = std::max(keys, step->positions[row] + 1 - layer.first_key(row));
  }
  const Size wanted = threads > 1 && lone ? ceil_div(2 * threads, lone) : 1;
  const Size parts = std::min(wanted, ceil_div(keys, FEW_KEYS));
  float* progress = scratch<Step>(lone * parts * size);

#pragma omp parallel if (step->rows * parts > 1 || step->bundle_count)
  {
    write_entries(*step, index, entries, entries_stride);
#pragma omp for schedule(dynamic) nowait
    for (Size task = step->bundle_count * cache.kv_heads - 1; task >= 0; task--) {  // longest first
      const Size* bundle = step->bundles + task / cache.kv_heads * 2;
      attend_bundle(layer, bundle[0], bundle[1], task % cache.kv_heads);
    }
#pragma omp for schedule(dynamic)
    for (Size task = 0; task < lone * parts; task++)
      attend_alone(layer, step->lone_rows[task / parts], task % parts, parts, progress + task * size);
#pragma omp for nowait
    for (Size n = 0; n < lone; n++)
      join_parts(cache, progress + n * parts * size, parts, out + step->lone_rows[n] * cache.heads * cache.width);
  }
}
