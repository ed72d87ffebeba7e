// The library's one translation unit. Here the kernels are strung into a stage's layers.

#include "attention.h"
#include "matmul.h"

struct Projection {
  const Matrix* matrix;
  const float* bias;

  void operator()(const float* rows, Size count, float* out) const {
    multiply(matrix, rows, count, out);
    if (!bias) return;
    for (Size row = 0; row < count; row++)
      for (Size at = 0; at < matrix->outputs; at++) out[row * matrix->outputs + at] += bias[at];
  }
};

struct LayerWeights {
  const float *attention_norm, *qk_norm, *attention_output_norm, *mlp_norm, *mlp_output_norm;
  Projection qkv, out, gate_up, down;
};

// `Decoder.run_layers`, but for its last sum: the result is `hidden` plus `update`.
// `wide` has room for the outputs of `qkv` or `gate_up`, and `inner` for the inputs of the others.
extern "C" void run_layers(const Step* step, const Rotation* rotation, const LayerWeights* layers,
                           const Size* windows, Size count, float eps, float* hidden, float* update,
                           float* wide, float* inner) {
  const Size rows = step->rows, width = layers->qkv.matrix->inputs;
  const Size queries = step->cache->heads * step->cache->width;
  auto norm_update = [&](const float* weight) {
    if (weight) add_norm(update, nullptr, weight, eps, rows, width, update);
  };
  for (Size index = 0; index < count; index++) {
    const LayerWeights& layer = layers[index];
    const Size stride = layer.qkv.matrix->outputs;
    add_norm(hidden, index ? update : nullptr, layer.attention_norm, eps, rows, width, update);
    layer.qkv(update, rows, wide);
    rotate(step, wide, rotation, layer.qk_norm, eps);
    attend(step, index, windows[index], wide, stride, wide + queries, stride, inner);
    layer.out(inner, rows, update);
    norm_update(layer.attention_output_norm);

    add_norm(hidden, update, layer.mlp_norm, eps, rows, width, update);
    layer.gate_up(update, rows, wide);
    gate(wide, rows, layer.down.matrix->inputs, INFINITY, inner);
    layer.down(inner, rows, update);
    norm_update(layer.mlp_output_norm);
  }
}
