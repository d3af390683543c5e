// A forward through pre-norm decoder layers and the head. Between the products, values stay in fp32.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "cpu/quantized/products.h"

namespace specdec::quantized {
namespace {

Index columns(const Projections& projections) {
  Index total = 0;
  for (Index i = 0; i < projections.count; ++i) total += projections.weights[i].columns;
  return total;
}

Index depth(const Projections& projections) { return projections.weights[0].depth; }

// The most that size(layer) is for any layer.
template <class Size>
Index most(const Stack& stack, const Size& size) {
  Index found = 0;
  for (Index i = 0; i < stack.count; ++i) found = greater(found, size(stack.layers[i]));
  return found;
}

Index heads_width(const Layer& layer) { return columns(layer.query_key_value); }
Index attended_width(const Layer& layer) { return depth(layer.output); }
Index projected_width(const Layer& layer) { return greater(heads_width(layer), columns(layer.gate_up)); }

char* element(const void* base, Index index, Dtype dtype) {
  return static_cast<char*>(const_cast<void*>(base)) + index * size_of(dtype);
}

// Attention has no use for integer instructions, so with all of them it takes its own best path.
compute::Path attention_path(Path path) {
  if (path == Path::Avx512Vnni) return compute::best_path();
  return path == Path::Avx512 ? compute::Path::Avx512
         : path == Path::Avx2 ? compute::Path::Avx2
                              : compute::Path::Portable;
}

// Only attention sees all the tokens at once. The rest goes a slab at a time, which bounds the scratch
// memory.
class Pass {
 public:
  Pass(const Stack& stack, const Forward& op, Path path, int threads)
      : stack_(stack),
        op_(op),
        path_(path),
        threads_(threads),
        width_(depth(stack.head)),
        products_(path, threads, greater(op.tokens, op.logits_rows),
                  greater(width_, most(stack, projected_width))),
        kernels_(products_.kernels),
        hidden_(op.tokens * width_),
        projected_(lesser(op.tokens, kSlabRows) * most(stack, projected_width)),
        heads_(ceil_div(op.tokens * most(stack, heads_width) * size_of(op.page_dtype), sizeof(float))),
        attended_(ceil_div(op.tokens * most(stack, attended_width) * size_of(op.page_dtype), sizeof(float))),
        tokens_(op.tokens) {
    std::iota(tokens_.begin(), tokens_.end(), 0);
  }

  void run() {
    products_.for_each_row({0, op_.tokens}, width_, [&](Index token, float*) {
      kernels_.widen(element(op_.embeddings, token * width_, op_.dtype), op_.dtype, width_, hidden(token));
    });
    for (Index i = 0; i < stack_.count; ++i) {
      const Layer& layer = stack_.layers[i];
      write_hidden_states(op_.hidden_states[i], {});
      for_each_slab(op_.tokens, [&](Range slab) { make_heads(layer, slab); });
      attend(layer, op_.pages + 2 * i);
      if (i == stack_.count - 1 && !op_.hidden_states[stack_.count]) keep_tokens_with_logits(layer);
      for_each_slab(static_cast<Index>(tokens_.size()), [&](Range slab) { finish_layer(layer, slab); });
    }
    write_hidden_states(op_.hidden_states[stack_.count], stack_.norm);
    for_each_slab(op_.logits_rows, [&](Range slab) { write_logits(slab); });
  }

 private:
  float* hidden(Index row) const { return hidden_.part() + row * width_; }

  char* attended(const Layer& layer, Index row) const {
    return element(attended_.part(), row * attended_width(layer), op_.page_dtype);
  }

  void write_hidden_states(void* to, const Norm& norm) const {
    if (!to) return;
    products_.for_each_row({0, op_.tokens}, width_, [&](Index token, float* normalized) {
      if (norm.weight) kernels_.normalize(hidden(token), width_, norm, normalized);
      kernels_.narrow(norm.weight ? normalized : hidden(token), width_,
                      element(to, token * width_, op_.dtype), op_.dtype);
    });
  }

  // Returns the [slab, columns] products of the normalised hidden states.
  float* project(const Norm& norm, const Projections& projections, Range slab) const {
    const Destination out{projected_.part(), columns(projections), Dtype::Float32, false};
    products_.run(slab, projections, out,
                  [&](Index row, float* inputs) { kernels_.normalize(hidden(row), width_, norm, inputs); });
    return projected_.part();
  }

  void make_heads(const Layer& layer, Range slab) const {
    const Index dim = layer.dim, width = heads_width(layer);
    float* const projected = project(layer.attention_norm, layer.query_key_value, slab);
    products_.for_each_row(slab, width, [&](Index token, float*) {
      float* const heads = projected + (token - slab.begin) * width;
      for (Index head = 0; head < layer.query_heads + layer.heads; ++head) {
        const Norm& norm = head < layer.query_heads ? layer.query_norm : layer.key_norm;
        if (norm.weight) kernels_.normalize(heads + head * dim, dim, norm, heads + head * dim);
        kernels_.rotate(heads + head * dim, op_.rotations + token * 2 * op_.pairs, op_.pairs);
      }
      kernels_.narrow(heads, width, element(heads_.part(), token * width, op_.page_dtype), op_.page_dtype);
    });
  }

  void attend(const Layer& layer, void* const* pages) const {
    const Index dim = layer.dim;
    const auto from = [&](Index head) {
      return compute::Packed{element(heads_.part(), head * dim, op_.page_dtype), heads_width(layer), dim};
    };
    compute::attend({from(0), from(layer.query_heads), from(layer.query_heads + layer.heads), pages[0],
                     pages[1], attended(layer, 0), op_.table, nullptr, op_.rows, op_.table_width, op_.tokens,
                     op_.num_pages, layer.query_heads, layer.heads, dim, dim, layer.window, layer.scale, 0},
                    op_.page_dtype, attention_path(path_), threads_);
  }

  // After the last attention nothing needs the other tokens, so these move up to the first rows.
  void keep_tokens_with_logits(const Layer& layer) {
    tokens_.assign(op_.logits_indices, op_.logits_indices + op_.logits_rows);
    std::sort(tokens_.begin(), tokens_.end());
    tokens_.erase(std::unique(tokens_.begin(), tokens_.end()), tokens_.end());
    for (Index row = 0; row < static_cast<Index>(tokens_.size()); ++row) {
      std::memmove(hidden(row), hidden(tokens_[row]), width_ * sizeof(float));
      std::memmove(attended(layer, row), attended(layer, tokens_[row]),
                   attended_width(layer) * size_of(op_.page_dtype));
    }
  }

  // Adds the attention's output and then the MLP's to the hidden states.
  void finish_layer(const Layer& layer, Range slab) const {
    const Destination residual{hidden(slab.begin), width_, Dtype::Float32, true};
    products_.run(slab, layer.output, residual, [&](Index row, float* inputs) {
      kernels_.widen(attended(layer, row), op_.page_dtype, attended_width(layer), inputs);
    });
    const Index inner = depth(layer.down);
    const float* const projected = project(layer.mlp_norm, layer.gate_up, slab);
    products_.run(slab, layer.down, residual, [&](Index row, float* inputs) {
      const float* const gates = projected + (row - slab.begin) * 2 * inner;
      kernels_.gate(gates, gates + inner, inner, inputs);
    });
  }

  void write_logits(Range slab) const {
    const Index size = columns(stack_.head);
    const Destination out{op_.logits + slab.begin * size, size, Dtype::Float32, false};
    products_.run(slab, stack_.head, out, [&](Index row, float* inputs) {
      const auto place = std::lower_bound(tokens_.begin(), tokens_.end(), op_.logits_indices[row]);
      kernels_.normalize(hidden(place - tokens_.begin()), width_, stack_.norm, inputs);
    });
  }

  const Stack& stack_;
  const Forward& op_;
  const Path path_;
  const int threads_;
  const Index width_;
  const Products products_;
  const Kernels& kernels_;
  const compute::Scratch hidden_, projected_;
  const compute::Scratch heads_, attended_;  // of the pages' dtype
  std::vector<Index> tokens_;                // in the rows of hidden_
};

}  // namespace

void forward(const Stack& stack, const Forward& op, Path path, int threads) {
  if (!std::all_of(op.logits_indices, op.logits_indices + op.logits_rows,
                   [&](Index token) { return token >= 0 && token < op.tokens; })) {
    throw std::invalid_argument("logits_indices names a token that the batch lacks");
  }
  if (op.tokens) Pass(stack, op, path, threads).run();
}

}  // namespace specdec::quantized
