// A step's view of the paged KV cache of kv_cache.py, and the writing of its new entries.
#pragma once

#include "rows.h"

struct Cache {
  char* vectors;    // [layers, slots, parts, kv_heads, width]
  int16_t* scales;  // bfloat16, one for each vector, in the 8-bit formats
  Format format;
  Size slots, parts, kv_heads, width;  // the width is in whole vectors
  Size heads;

  Size group() const { return heads / kv_heads; }
  Size vector_bytes() const { return width * (format == FP32 ? 4 : format == BF16 ? 2 : 1); }
};

struct Step {
  const Cache* cache;
  const Size* pages;
  const Size *positions, *tables;  // of each row; its page table begins at that place in `pages`
  const Size* lone_rows;           // which attend one by one
  const Size* bundles;             // the others: pairs of a first query and a count
  Size rows, lone_count, bundle_count;

  // The number of the first vector of a token of this row's request.
  Size entry(Size layer, Size row, Size position) const {
    uint64_t at = position;
    Size slot = pages[tables[row] + at / PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS;
    return (layer * cache->slots + slot) * cache->parts * cache->kv_heads;
  }
};

struct Rotation {
  const float *cos, *sin;  // [rows, dims], as in rope.py
  Size dims, interleaved;
};

INLINE Floats bf16_values(Ints bits) { return Floats(bits << 16); }

// Rounds away the low bits, ties to even.
INLINE Ints without(int low_bits, Ints bits) {
  return (bits + ((1 << (low_bits - 1)) - 1) + (bits >> low_bits & 1)) >> low_bits;
}

INLINE Ints bf16_bits(Floats values) { return values == values ? without(16, Ints(values)) : Ints{} + 0x7FC0; }

INLINE Ints fp8_codes(Floats values) {
  Floats size = Floats(Ints(values) & INT32_MAX);
  Ints normal = without(20, Ints(size)) - (120 << 3), small = convert<Ints>(rounded(size * 0x1p9f));
  return (size < 0x1p-6f ? small : normal) | (Ints(values) >> 24 & 0x80);
}

// The cache's own floats where it has them, and otherwise a copy in `room`.
INLINE const float* read_vector(const Cache& cache, Size number, float* room) {
  const char* held = cache.vectors + number * cache.vector_bytes();
  if (cache.format == FP32) return (const float*)held;
  Floats scale = cache.scales ? bf16_values(cache.scales[number] + Ints{}) : all(1);
  for (Size at = 0; at < cache.width; at += LANES) {
    if (cache.format == BF16) {
      store(room + at, bf16_values(convert<Ints>(load<Shorts>(held + 2 * at))));
    } else {
      Ints codes = convert<Ints>(convert<Shorts>(load<Bytes>(held + at)));
      store(room + at, (cache.format == INT8 ? convert(codes) : fp8_values(codes << 24)) * scale);
    }
  }
  return room;
}

INLINE void write_vector(const Cache& cache, Size number, const float* values) {
  char* held = cache.vectors + number * cache.vector_bytes();
  if (cache.format == FP32) {
    memcpy(held, values, cache.vector_bytes());
  } else if (cache.format == BF16) {
    for (Size at = 0; at < cache.width; at += LANES)
      store(held + 2 * at, convert<Shorts>(bf16_bits(load(values + at))));
  } else {
    float largest = cache.format == INT8 ? 127 : 448;
    Ints scale = bf16_bits(all(scale_of(values, cache.width, largest)));
    cache.scales[number] = scale[0];
    for (Size at = 0; at < cache.width; at += LANES) {
      Floats exact = load(values + at) / bf16_values(scale);
      exact = -larger(-larger(exact, all(-largest)), all(-largest));
      Ints codes = cache.format == INT8 ? convert<Ints>(rounded(exact)) : fp8_codes(exact);
      store(held + at, convert<Bytes>(codes));
    }
  }
}

// Norms and rotates the queries and keys of [rows, heads + 2 * kv_heads, width], in place.
extern "C" void rotate(const Step* step, float* qkv, const Rotation* rotation, const float* norm,
                       float eps) {
  const Cache& cache = *step->cache;
  const Size turned = cache.heads + cache.kv_heads, dims = rotation->dims, half = dims / 2;
#pragma omp parallel for if (step->rows * turned * cache.width > FEW_VALUES)
  for (Size row = 0; row < step->rows; row++) {
    const float *cos = rotation->cos + row * dims, *sin = rotation->sin + row * dims;
    for (Size index = 0; index < turned; index++) {
      float* __restrict head = qkv + (row * (turned + cache.kv_heads) + index) * cache.width;
      if (norm) norm_row(head, norm + index * cache.width, eps, cache.width, head);
      auto turn = [&](Size i, Size j) {
        float a = head[i], b = head[j];
        head[i] = a * cos[i] + b * sin[i], head[j] = b * cos[j] + a * sin[j];
      };
      if (rotation->interleaved) {
        for (Size pair = 0; pair < half; pair++) turn(2 * pair, 2 * pair + 1);
      } else {
#pragma omp simd
        for (Size pair = 0; pair < half; pair++) turn(pair, pair + half);
      }
    }
  }
}

inline void write_entries(const Step& step, Size layer, const float* entries, Size stride) {
  const Cache& cache = *step.cache;
#pragma omp for
  for (Size row = 0; row < step.rows; row++) {
    Size entry = step.entry(layer, row, step.positions[row]);
    for (Size index = 0; index < cache.parts * cache.kv_heads; index++)
      write_vector(cache, entry + index, entries + row * stride + index * cache.width);
  }
}
