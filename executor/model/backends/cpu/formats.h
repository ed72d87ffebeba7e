// How each format of weights is multiplied. A lane holds one output's next 4-byte word of weights.
#pragma once

#include "vectors.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

// Weights that are widened to float32 in registers, `COUNT` from each word.
template <int COUNT>
struct Widened {
  using Sums = Floats;
  static constexpr int STEPS = COUNT;  // the words of a row that meet one word of weights
  static constexpr bool ROUNDS_ROWS = false, GROUPED = false;

  static INLINE Ints on_top(Ints words, int step) { return words << 32 / COUNT * (COUNT - 1 - step); }
  static INLINE Floats add(Floats sums, const float* row, Floats weights) {
    return sums + *row * weights;
  }
  static INLINE Floats total(Floats sums, int32_t) { return sums; }
};

struct Fp32 : Widened<1> {
  static INLINE Floats weights(Ints words, int, Ints) { return Floats(words); }
};

struct Bf16 : Widened<2> {
  static INLINE Floats weights(Ints words, int step, Ints) {
    return Floats(on_top(words, step) & ~0xFFFF);
  }
};

struct Int8 : Widened<4> {
  static INLINE Floats weights(Ints words, int step, Ints) {
    return convert(on_top(words, step) >> 24);
  }
};

struct Fp8 : Widened<4> {
  static INLINE Floats weights(Ints words, int step, Ints) {
    return fp8_values(on_top(words, step));
  }
};

// A group's word is its scale as a float32, with its zero point in the unused low byte.
struct Int4 : Widened<8> {
  static constexpr bool GROUPED = true;

  static INLINE Floats weights(Ints words, int step, Ints group) {
    Floats scale = Floats(group & ~0xFF), offset = convert(group << 24 >> 24) * scale;
    return convert(on_top(words, step) >> 28) * scale - offset;
  }
};

// W8A8 rounds each row too, and `put` stores a vector of its codes as `add` wants them.
#if defined(__AVX512VNNI__) || defined(__ARM_FEATURE_DOTPROD)
// Four products of bytes in each lane at once.
struct W8A8Dot {
  using Sums = Ints;
  static constexpr int STEPS = 1;
  static constexpr bool ROUNDS_ROWS = true, GROUPED = false;

#if defined(__AVX512VNNI__)
  // One side must be unsigned, so each weight gains 128, and the total gives that back.
  static constexpr int32_t RAISED_BY = 128;
  static INLINE Ints add(Ints sums, const float* row, Ints weights) {
    // GCC would copy the intrinsic's sums from register to register.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(all_words(row)));
    return sums;
  }
#else
  static constexpr int32_t RAISED_BY = 0;
  static INLINE Ints add(Ints sums, const float* row, Ints weights) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(all_words(row)), int8x16_t(weights)));
  }
#endif

  static INLINE void put(float* to, Ints codes) { store(to, convert<Bytes>(codes)); }
  static INLINE Ints weights(Ints words, int, Ints) {
    return words ^ int32_t(RAISED_BY * 0x01010101u);
  }
  static INLINE Floats total(Ints sums, int32_t row_sum) {
    return convert(sums - RAISED_BY * row_sum);
  }
};
#elif defined(__SSE2__)
// Two products of 16 bits in each lane: a word's even bytes, then its odd ones. The instruction for
// bytes saturates, and what it takes to prevent that makes it the slower.
struct W8A8Dot {
  using Sums = Ints;
  using Halves = int16_t __attribute__((vector_size(4 * LANES)));
  static constexpr int STEPS = 2;
  static constexpr bool ROUNDS_ROWS = true, GROUPED = false;

  static INLINE void put(float* to, Ints codes) {
    Ints in_middle = ((lane_numbers() + 1) & 2) != 0;
    store(to, convert<Shorts>(in_middle ? swapped(codes, 3) : codes));
  }
  static INLINE Ints weights(Ints words, int step, Ints) {
    return Ints((step ? Halves(words) : Halves(words) << 8) >> 8);
  }
  static INLINE Ints add(Ints sums, const float* row, Ints weights) {
#if defined(__AVX2__)
    Ints products;  // with intrinsics, GCC regroups the additions and runs out of registers
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products) : "v"(weights), "v"(all_words(row)));
#else
    sums += Ints(_mm_madd_epi16(__m128i(all_words(row)), __m128i(weights)));
#endif
    return sums;
  }
  static INLINE Floats total(Ints sums, int32_t) { return convert(sums); }
};
#else
// With no such instruction, the row's codes are held as floats.
struct W8A8Dot : Int8 {
  static constexpr bool ROUNDS_ROWS = true;

  static INLINE void put(float* to, Ints codes) { store(to, convert(codes)); }
};
#endif
