// Operations on each row by itself.
#pragma once

#include "vectors.h"

constexpr Size FEW_VALUES = 8192;  // not worth waking another thread for

INLINE void norm_row(const float* row, const float* weight, float eps, Size width, float* out) {
  Floats squares{};
  for (Size at = 0; at < width; at += LANES) {
    Floats values = load(row + at, width - at);
    squares += values * values;
  }
  float gain = 1 / std::sqrt(sum_of(squares) / width + eps);
  for (Size at = 0; at < width; at += LANES)
    store(out + at, load(row + at, width - at) * gain * load(weight + at, width - at), width - at);
}

// Any `residual` is first added to `rows`, in place.
extern "C" void add_norm(float* rows, const float* residual, const float* weight, float eps,
                         Size count, Size width, float* out) {
#pragma omp parallel for if (count * width > FEW_VALUES)
  for (Size index = 0; index < count; index++) {
    float* row = rows + index * width;
    if (residual)
      for (Size at = 0; at < width; at++) row[at] += residual[index * width + at];
    norm_row(row, weight, eps, width, out + index * width);
  }
}

extern "C" void gate(const float* gate_up, Size count, Size width, float limit, float* out) {
  Floats most = all(limit);
#pragma omp parallel for if (count * width > FEW_VALUES)
  for (Size index = 0; index < count; index++) {
    const float* row = gate_up + 2 * index * width;
    for (Size at = 0; at < width; at += LANES) {
      Floats gates = load(row + at, width - at), ups = load(row + width + at, width - at);
      gates = gates > most ? most : gates;  // a NaN stays
      ups = larger(-most, ups > most ? most : ups);
      store(out + index * width + at, gates / (1 + exponential(-gates)) * ups, width - at);
    }
  }
}

// `hadamard_rotate` of torch/matmul.py, as a fast transform of each run. `out` is in whole vectors.
INLINE void mix_row(const float* row, Size count, Size run, float* out) {
  float gain = 1 / std::sqrt(float(run));
  for (Size at = 0; at < count; at += LANES) {
    Floats values = load(row + at, count - at) * gain;
    UNROLLED for (int bit = 1; bit < LANES; bit *= 2)
      if (bit < run) values = swapped(values, bit) + (lane_numbers() & bit ? -values : values);
    store(out + at, values);
  }
  for (Size apart = LANES; apart < run; apart *= 2)
    for (Size first = 0; first < count; first += 2 * apart)
      for (Size at = first; at < first + apart; at += LANES) {
        Floats a = load(out + at), b = load(out + at + apart);
        store(out + at, a + b);
        store(out + at + apart, a - b);
      }
}

// The first place of each row's largest value, or `not_finite` for a row with a NaN or an infinity.
extern "C" void find_best(const float* rows, Size count, Size width, Size not_finite, Size* out) {
#pragma omp parallel for if (count > 1)
  for (Size index = 0; index < count; index++) {
    const float* row = rows + index * width;
    Floats tops = all(-INFINITY), zeros{};
    Ints places{};
    for (int32_t at = 0; at < width; at += LANES) {
      Floats values = load(row + at, width - at);
      Ints better = (values > tops) & (at + lane_numbers() < int32_t(width));
      tops = better ? values : tops, places = better ? at + lane_numbers() : places;
      zeros += values - values;
    }
    Size best = -largest_of(tops == largest_of(tops) ? -places : Ints{} - INT32_MAX);
    out[index] = sum_of(zeros) == 0 ? best : not_finite;
  }
}
