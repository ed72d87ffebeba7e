// The widest vectors that the compiler's flags allow, and arithmetic on them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int CACHE_LINE = 64;

using Size = int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Shorts = int16_t __attribute__((vector_size(2 * LANES)));
using Bytes = int8_t __attribute__((vector_size(LANES)));

enum Format : Size { FP32, BF16, INT8, FP8, INT4, W8A8 };  // as in library.py

constexpr Size ceil_div(Size count, Size unit) { return (count + unit - 1) / unit; }
constexpr Size round_up(Size count, Size unit) { return ceil_div(count, unit) * unit; }

// The calling thread's buffer for one purpose. It only grows, so steps allocate nothing.
template <class Purpose>
float* scratch(Size count) {
  struct alignas(CACHE_LINE) Line { float values[CACHE_LINE / 4]; };
  thread_local std::vector<Line> lines;
  size_t needed = ceil_div(4 * count, CACHE_LINE) + 1;
  if (lines.size() < needed) lines = std::vector<Line>(needed);
  return lines[0].values;
}

// Both move the first `count` 4-byte lanes, or the whole vector. The other lanes load as zero.
template <class Vector = Floats>
INLINE Vector load(const void* from, Size count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    Vector whole;
    memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part{};
  if (count > 0) memcpy(&part, from, 4 * count);
  return part;
}

template <class Vector>
INLINE void store(void* to, Vector whole, Size count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    memcpy(to, &whole, sizeof whole);
  } else if (count > 0) {
    Vector part = whole;  // a copy, so that `whole` can stay in its register
    memcpy(to, &part, 4 * count);
  }
}

template <class To = Floats, class From>
INLINE To convert(From vector) { return __builtin_convertvector(vector, To); }

INLINE Floats all(float value) { return value - Floats{}; }

INLINE Ints all_words(const void* word) {
  int32_t bits;
  memcpy(&bits, word, 4);
  return bits + Ints{};
}

template <class Vector>
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

INLINE Ints lane_numbers() {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(NUMBERS);
}

// Each lane trades places with the one whose number differs in `bit`.
template <class Vector>
INLINE Vector swapped(Vector vector, int bit) {
#ifdef __clang__
  Vector result;
  UNROLLED for (int lane = 0; lane < LANES; lane++) result[lane] = vector[lane ^ bit];
  return result;
#else
  return __builtin_shuffle(vector, lane_numbers() ^ bit);
#endif
}

template <class Vector>
INLINE auto sum_of(Vector vector) {
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2) vector += swapped(vector, bit);
  return vector[0];
}

template <class Vector>
INLINE auto largest_of(Vector vector) {
  UNROLLED for (int bit = 1; bit < LANES; bit *= 2) vector = larger(vector, swapped(vector, bit));
  return vector[0];
}

// Lane n of the result is the sum of vector n. The vectors are overwritten.
template <int COUNT = LANES>
INLINE Floats sums_of(Floats* vectors) {
  if constexpr (COUNT == 1) {
    return vectors[0];
  } else {
    constexpr int HALF = COUNT / 2;
    Ints upper = (lane_numbers() & HALF) != 0;
    UNROLLED for (int n = 0; n < HALF; n++) {
      Floats a = vectors[n], b = vectors[n + HALF];
      vectors[n] = (upper ? b : a) + swapped(upper ? a : b, HALF);
    }
    return sums_of<HALF>(vectors);
  }
}

// To the nearest whole number, ties to even: float32 has no fractions beside 2^23.
INLINE Floats rounded(Floats small) { return (small + 0x1.8p23f) - 0x1.8p23f; }

// Within two units in the last place. It is zero below -87, flat above 87, and keeps a NaN.
INLINE Floats exponential(Floats power) {
  constexpr float LIMIT = 87, LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
  Floats held = power < -LIMIT ? all(-LIMIT) : power > LIMIT ? all(LIMIT) : power;
  Floats doublings = rounded(held * float(M_LOG2E));
  Floats rest = held - doublings * LN2_HIGH - doublings * LN2_LOW, series = all(1.f / 5040);
  UNROLLED for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = series * rest + term;
  return power < -LIMIT ? Floats{} : series * Floats((convert<Ints>(doublings) + 127) << 23);
}

// Of the E4M3 code in each lane's top byte. Moved into a float32, its bits are 2^-120 of it.
INLINE Floats fp8_values(Ints top) { return Floats(top >> 4 & int32_t(0x87F00000)) * 0x1p120f; }

// What `encode` in formats.py divides by. The bits of a NaN are above all others, so it lives on.
INLINE float scale_of(const float* values, Size count, float largest_code) {
  Ints bits{};
  for (Size at = 0; at < count; at += LANES)
    bits = larger(bits, load<Ints>(values + at) & INT32_MAX);
  return std::max(Floats(largest_of(bits) + Ints{})[0] / largest_code, 0x1p-100f);
}
