// Rows times a packed matrix. matmul.py describes the packing.
//
// A tile is a few rows by one panel, with its sums in registers. Each sum adds its inputs in order,
// so a row's result does not depend on the rest of the batch, or on the number of threads.
#pragma once

#include "formats.h"
#include "rows.h"

struct Matrix {
  const int32_t* words;
  const float* scales;  // of each output; in INT4, panels of a word for each group
  Format format;
  Size outputs, inputs;
  Size group;  // the inputs that share a scale
  Size mixed;  // the length of the runs that W8A8 mixes
};

constexpr int PANEL = 2 * LANES;  // outputs
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE = 8;  // rows, with 32 registers
#else
constexpr int TILE = 6;
#endif
constexpr int STREAMS = 4;           // panels that a single row takes at once
constexpr int RUN = CACHE_LINE / 4;  // a tile's rows take turns, each with this many words
// These bound what is in hand, to stay in a core's second cache.
constexpr Size BLOCK_ROWS = 32 * TILE, BLOCK_WORDS = 1 << 17, CHUNK_WORDS = 1024;

struct Row {
  float scale;
  int32_t sum;  // of its codes
};

struct Tile {
  const float* inputs;  // [runs, TILE, RUN]
  const Row* rows;
  Size height, output;  // its rows, and its first output
  Size first, last;     // the words of weights to take now; until the end, `out` keeps bare sums
  float* out;
  const char* ahead;  // weights to fetch meanwhile, so many bytes for each word
  Size ahead_bytes;
  Size apart;  // the outputs from one of its panels to the next, if it has several
};

template <class Kind>
Size words_of(const Matrix& matrix) {
  return ceil_div(matrix.inputs, matrix.format == W8A8 ? 4 : Kind::STEPS);
}

// Only a tile of one panel may be narrow, or fetch ahead.
template <class Kind, int HEIGHT, int PANELS = 1>
void multiply_tile(const Matrix& matrix, const Tile& tile) {
  using Sums = typename Kind::Sums;
  constexpr int RUN_WORDS = RUN / Kind::STEPS, VECTORS = 2 * PANELS;
  const Size words = words_of<Kind>(matrix), stride = matrix.outputs, left = stride - tile.output;
  const Size width = PANELS > 1 ? PANEL : std::min<Size>(PANEL, left);
  const Size groups = Kind::GROUPED ? ceil_div(matrix.inputs, matrix.group) : 0;
  Sums sums[HEIGHT][VECTORS] = {};
  if (PANELS == 1 && tile.first)
    UNROLLED for (int row = 0; row < HEIGHT; row++)
      UNROLLED for (int n = 0; n < VECTORS; n++)
        if (row < tile.height)
          sums[row][n] = load<Sums>(tile.out + row * stride + n * LANES, left - n * LANES);

  const int32_t* weights = matrix.words + tile.output * words + tile.first * width;
  const char* ahead = tile.ahead;
  for (Size word = tile.first; word < tile.last; word += RUN_WORDS) {
    Ints scales[VECTORS] = {};
    if constexpr (Kind::GROUPED) {
      Size first = tile.output * groups + uint32_t(word * Kind::STEPS) / uint32_t(matrix.group) * width;
      UNROLLED for (int n = 0; n < VECTORS; n++)
        scales[n] = load<Ints>(matrix.scales + first + n / 2 * tile.apart * groups + n % 2 * LANES);
    }
    const float* inputs = tile.inputs + word * Kind::STEPS * TILE;
    for (Size turns = std::min<Size>(RUN_WORDS, tile.last - word); turns; turns--) {
      if constexpr (PANELS == 1)
        UNROLLED for (int at = 0; at < 4 * PANEL; at += CACHE_LINE) __builtin_prefetch(ahead + at, 0, 2);
      UNROLLED for (int n = 0; n < VECTORS; n += 2) {
        const int32_t* own = weights + n / 2 * tile.apart * words;
        Ints low = load<Ints>(own), high = load<Ints>(own + LANES);
        UNROLLED for (int step = 0; step < Kind::STEPS; step++) {
          auto lower = Kind::weights(low, step, scales[n]);
          auto upper = Kind::weights(high, step, scales[n + 1]);
          UNROLLED for (int row = 0; row < HEIGHT; row++) {
            sums[row][n] = Kind::add(sums[row][n], inputs + row * RUN + step, lower);
            sums[row][n + 1] = Kind::add(sums[row][n + 1], inputs + row * RUN + step, upper);
          }
        }
      }
      weights += width, inputs += Kind::STEPS, ahead += tile.ahead_bytes;
    }
  }

  Sums done[HEIGHT][VECTORS];  // a copy, which may be indexed without moving `sums` out of registers
  UNROLLED for (int row = 0; row < HEIGHT; row++)
    UNROLLED for (int n = 0; n < VECTORS; n++) done[row][n] = sums[row][n];
  for (int n = 0; n < VECTORS; n++) {
    Size at = n / 2 * tile.apart + n % 2 * LANES;
    bool scaled = matrix.scales && !Kind::GROUPED;
    Floats scales = scaled ? load(matrix.scales + tile.output + at, left - at) : all(1);
    for (int row = 0; row < tile.height; row++) {
      Floats total = Kind::total(done[row][n], tile.rows[row].sum) * tile.rows[row].scale * scales;
      store(tile.out + row * stride + at, tile.last < words ? Floats(done[row][n]) : total, left - at);
    }
  }
}

constexpr Size padded_height(Size rows) { return rows <= 2 ? rows : rows <= 4 ? 4 : TILE; }

// Puts a row in its place in a tile, as `words` words. W8A8 mixes and rounds it on the way.
template <class Kind>
Row place_row(const Matrix& matrix, const float* row, Size words, float* place) {
  auto word_at = [place](uint64_t word) { return place + word / RUN * RUN * TILE + word % RUN; };
  if constexpr (Kind::ROUNDS_ROWS)
    if (row) {
      Size count = round_up(matrix.inputs, LANES);
      float* values = scratch<Row>(count);
      mix_row(row, matrix.inputs, matrix.mixed, values);
      float scale = scale_of(values, count, 127), inverse = 1 / scale;
      Ints sums{};
      for (Size at = 0; at < count; at += LANES) {
        Ints codes = convert<Ints>(rounded(load(values + at) * inverse));
        Kind::put(word_at(at / 4 * Kind::STEPS), codes);
        sums += codes;
      }
      return {scale, sum_of(sums)};
    }
  for (Size at = 0; at < words; at += LANES)
    store(word_at(at), row ? load(row + at, matrix.inputs - at) : Floats{});
  return {1, 0};
}

template <class Kind>
void multiply_block(const Matrix& matrix, const float* rows, Size count, float* out) {
  const Size words = words_of<Kind>(matrix), row_words = round_up(words * Kind::STEPS, RUN);
  const Size tiles = ceil_div(count, TILE), panels = ceil_div(matrix.outputs, PANEL);
  const Size most_words = std::min(CHUNK_WORDS, BLOCK_WORDS / count / Kind::STEPS);
  const Size chunk = round_up(ceil_div(words, ceil_div(words, most_words)), RUN);
  float* inputs = scratch<Tile>(tiles * TILE * row_words);
  Row about[BLOCK_ROWS];

#pragma omp parallel if (count * matrix.outputs * matrix.inputs > 8 * FEW_VALUES)
  {
#pragma omp for
    for (Size row = 0; row < count / TILE * TILE + padded_height(count % TILE); row++)
      about[row] = place_row<Kind>(matrix, row < count ? rows + row * matrix.inputs : nullptr,
                                   row_words, inputs + row / TILE * TILE * row_words + row % TILE * RUN);

    const Size thread = omp_get_thread_num(), threads = omp_get_num_threads();
    Size begin = panels * thread / threads, end = panels * (thread + 1) / threads;
    // A row or two take several panels at once: a core reads several streams faster than one.
    if (count <= 2) {
      const Size streams = STREAMS / count;
      const Size each = std::max<Size>(std::min(end, matrix.outputs / PANEL) - begin, 0) / streams;
      for (Size output = begin * PANEL; output < (begin + each) * PANEL; output += PANEL) {
        Tile tile{inputs, about, count, output, 0, words, out + output, nullptr, 0, each * PANEL};
        if (count == 1)
          multiply_tile<Kind, 1, STREAMS>(matrix, tile);
        else
          multiply_tile<Kind, 2, STREAMS / 2>(matrix, tile);
      }
      begin += each * streams;
    }
    for (Size first = 0; first < words; first += chunk)
      for (Size panel = begin; panel < end; panel++) {
        // Between them, a panel's tiles fetch the next one, so memory and arithmetic overlap.
        bool wraps = panel + 1 == end && first + chunk < words;
        Size next = wraps ? begin * words + first + chunk : std::min(panel + 1, end - 1) * words + first;
        Size last = std::min(first + chunk, words), share = ceil_div(4 * PANEL, tiles);
        for (Size row = 0; row < count; row += TILE) {
          auto ahead = (const char*)(matrix.words + next * PANEL) + row / TILE * share * (last - first);
          Tile tile{inputs + row * row_words, about + row, std::min<Size>(TILE, count - row),
                    panel * PANEL, first, last, out + row * matrix.outputs + panel * PANEL, ahead, share};
          switch (padded_height(tile.height)) {
            case 1: multiply_tile<Kind, 1>(matrix, tile); break;
            case 2: multiply_tile<Kind, 2>(matrix, tile); break;
            case 4: multiply_tile<Kind, 4>(matrix, tile); break;
            default: multiply_tile<Kind, TILE>(matrix, tile);
          }
        }
      }
  }
}

extern "C" Size panel_outputs() { return PANEL; }

// The weights of some outputs of a matrix in FP32 or BF16, which makes it an embedding too.
extern "C" void look_up(const Matrix* matrix, const Size* outputs, Size count, float* rows) {
  const int steps = matrix->format == BF16 ? 2 : 1;
  const Size words = ceil_div(matrix->inputs, steps);
  for (Size row = 0; row < count; row++) {
    const Size first = outputs[row] / PANEL * PANEL, width = std::min<Size>(PANEL, matrix->outputs - first);
    const int32_t* own = matrix->words + first * words + outputs[row] - first;
    for (Size at = 0; at < matrix->inputs; at++) {
      uint32_t bits = own[at / steps * width];
      if (steps == 2) bits = at % 2 ? bits & ~0xFFFFu : bits << 16;
      memcpy(rows + row * matrix->inputs + at, &bits, sizeof bits);
    }
  }
}

extern "C" void multiply(const Matrix* matrix, const float* rows, Size count, float* out) {
  static constexpr decltype(&multiply_block<Fp32>) BY_FORMAT[] = {
      multiply_block<Fp32>, multiply_block<Bf16>, multiply_block<Int8>,
      multiply_block<Fp8>,  multiply_block<Int4>, multiply_block<W8A8Dot>};
  if (!count) return;
  Size block = round_up(ceil_div(count, ceil_div(count, BLOCK_ROWS)), TILE);
  for (Size row = 0; row < count; row += block)
    BY_FORMAT[matrix->format](*matrix, rows + row * matrix->inputs, std::min(block, count - row),
                              out + row * matrix->outputs);
}
