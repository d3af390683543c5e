// A forward through pre-norm decoder layers and the head. Between the products, values stay in fp32.
#include <algorithm>
#include <stdexcept>

#include "cpu/int8/products.h"

namespace specdec::int8 {
namespace {

Index columns(const Projections& projections) {
  Index total = 0;
  for (Index i = 0; i < projections.count; ++i) total += projections.weights[i].columns;
  return total;
}

Index depth(const Projections& projections) { return projections.weights[0].depth; }

// The most values that a token has at any point before the head.
Index widest(const Stack& stack) {
  Index most = depth(stack.head);
  for (const Layer* layer = stack.layers; layer < stack.layers + stack.count; ++layer) {
    most = std::max({most, columns(layer->query_key_value), columns(layer->gate_up)});
  }
  return most;
}

// Attention has no use for integer instructions, so with all of them it takes its own best path.
compute::Path attention_path(Path path) {
  if (path == Path::Avx512Vnni) return compute::best_path();
  return path == Path::Avx512 ? compute::Path::Avx512
         : path == Path::Avx2 ? compute::Path::Avx2
                              : compute::Path::Portable;
}

class Pass {
 public:
  Pass(const Stack& stack, const Forward& op, Path path, int threads)
      : stack_(stack),
        op_(op),
        path_(path),
        threads_(threads),
        width_(depth(stack.head)),
        widest_(widest(stack)),
        products_(path, threads, greater(op.tokens, op.picked), widest_),
        kernels_(products_.kernels),
        hidden_(width_, static_cast<int>(op.tokens)),
        scratch_(op.tokens * widest_, 2) {}

  void run() const {
    products_.for_each_row(op_.tokens, width_, [&](Index token, float*) {
      kernels_.widen(element(op_.embeddings, token * width_), op_.dtype, width_, hidden(token));
    });
    for (Index i = 0; i < stack_.count; ++i) {
      attend(stack_.layers[i], op_.pages + 2 * i);
      feed_forward(stack_.layers[i]);
    }
    const Destination logits{op_.logits, columns(stack_.head), Dtype::Float32, false};
    products_.run(op_.picked, stack_.head, logits, [&](Index row, float* inputs) {
      kernels_.normalize(hidden(op_.picks[row]), width_, stack_.norm, inputs);
    });
  }

 private:
  float* hidden(Index token) const { return hidden_.part(static_cast<int>(token)); }

  char* element(const void* base, Index index) const {
    return static_cast<char*>(const_cast<void*>(base)) + index * size_of(op_.dtype);
  }

  // Returns the [tokens, columns] products of the normalised hidden states.
  float* project(const Norm& norm, const Projections& projections) const {
    const Destination out{scratch_.part(0), columns(projections), Dtype::Float32, false};
    products_.run(op_.tokens, projections, out, [&](Index token, float* inputs) {
      kernels_.normalize(hidden(token), width_, norm, inputs);
    });
    return scratch_.part(0);
  }

  template <class Fill>
  void add_to_hidden(const Projections& projections, const Fill& fill) const {
    products_.run(op_.tokens, projections, {hidden(0), hidden(1) - hidden(0), Dtype::Float32, true}, fill);
  }

  void attend(const Layer& layer, void* const* pages) const {
    const Index dim = layer.dim, width = columns(layer.query_key_value), attended = layer.query_heads * dim;
    float* const projected = project(layer.attention_norm, layer.query_key_value);
    void* const narrowed = scratch_.part(1);
    products_.for_each_row(op_.tokens, width, [&](Index token, float*) {
      float* const heads = projected + token * width;
      for (Index head = 0; head < layer.query_heads + layer.heads; ++head) {
        const Norm& norm = head < layer.query_heads ? layer.query_norm : layer.key_norm;
        if (norm.weight) kernels_.normalize(heads + head * dim, dim, norm, heads + head * dim);
        kernels_.rotate(heads + head * dim, op_.rotations + token * 2 * op_.pairs, op_.pairs);
      }
      kernels_.narrow(heads, width, element(narrowed, token * width), op_.dtype);
    });

    const auto from = [&](Index head) { return compute::Packed{element(narrowed, head * dim), width, dim}; };
    void* const out = projected;  // which is no longer needed
    compute::attend({from(0), from(layer.query_heads), from(layer.query_heads + layer.heads), pages[0],
                     pages[1], out, op_.table, nullptr, op_.rows, op_.table_width, op_.tokens, op_.num_pages,
                     layer.query_heads, layer.heads, dim, dim, layer.window, layer.scale, 0},
                    op_.dtype, attention_path(path_), threads_);
    add_to_hidden(layer.output, [&](Index token, float* inputs) {
      kernels_.widen(element(out, token * attended), op_.dtype, attended, inputs);
    });
  }

  void feed_forward(const Layer& layer) const {
    const Index inner = depth(layer.down);
    const float* const projected = project(layer.mlp_norm, layer.gate_up);
    add_to_hidden(layer.down, [&](Index token, float* inputs) {
      const float* const gates = projected + token * 2 * inner;
      kernels_.gate(gates, gates + inner, inner, inputs);
    });
  }

  const Stack& stack_;
  const Forward& op_;
  const Path path_;
  const int threads_;
  const Index width_, widest_;
  const Products products_;
  const Kernels& kernels_;
  const compute::Scratch hidden_, scratch_;
};

}  // namespace

void forward(const Stack& stack, const Forward& op, Path path, int threads) {
  if (!std::all_of(op.picks, op.picks + op.picked,
                   [&](Index pick) { return pick >= 0 && pick < op.tokens; })) {
    throw std::invalid_argument("a pick names a token that the batch lacks");
  }
  if (op.tokens) Pass(stack, op, path, threads).run();
}

}  // namespace specdec::int8
