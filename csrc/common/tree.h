// Binary trees over V classes, and the hierarchical sigmoid on them.
//
// Vertices 0 to V - 2 are the inner nodes, and vertex V - 1 + c is class c. Edge 2 * node + bit leaves a
// node.
#pragma once

#include "common/losses.h"
#include "common/random.h"
#include "common/runtime.h"

namespace torch_ops {

constexpr const char* const kDamagedTree = "the tree's buffers are damaged: they do not form a tree";

// Walks from a class up to the root. The buffer may come from a damaged checkpoint, so each step is checked.
struct TreeBatch {
  const int64_t* parent_edges;  // (2V - 1,), -1 at the root. Null for the complete tree.
  int64_t classes;
  const int64_t* target;  // (N,)
  int64_t examples, ignore_index;

  HOST_DEVICE bool is_ignored(int64_t n) const { return target[n] == ignore_index; }

  // -1 if the path is empty.
  HOST_DEVICE int64_t first_edge_of_class(int64_t id) const { return edge_above(classes - 1 + id, 0); }
  HOST_DEVICE int64_t first_edge(int64_t n) const {
    if (is_ignored(n)) return -1;
    check_id("target", target[n], classes);
    return first_edge_of_class(target[n]);
  }

  // -1 after the last edge. `steps` edges came before the new one.
  HOST_DEVICE int64_t next_edge(int64_t edge, int64_t steps) const { return edge_above(edge >> 1, steps); }

  // The first edge of example n's path that `recorded` had no room for, or -1.
  HOST_DEVICE int64_t first_unrecorded_edge(RowIds recorded, int64_t n) const {
    const int64_t last_node = recorded.ids[(n + 1) * recorded.width - 1];
    if (last_node < 0) return -1;
    check_id("rows", last_node, classes - 1);
    return edge_above(last_node, recorded.width);
  }

 private:
  HOST_DEVICE int64_t edge_above(int64_t vertex, int64_t steps) const {
    if (!parent_edges) return vertex - 1;
    const int64_t edge = parent_edges[vertex];
    check_value(edge == -1 || (edge >= 0 && edge < 2 * classes - 2 && steps < classes - 1), kDamagedTree);
    return edge;
  }
};

template <class A>
HOST_DEVICE A edge_sign(int64_t edge) {
  return A(1 - 2 * (edge & 1));
}

// Paths of any length count in full, but only their first `out.width` steps from the leaf are recorded.
void hsigmoid_loss(Table table, TreeBatch batch, const void* input, LossOutputs out);

// Sets *any_cut to whether some path fills its row of `recorded`, and so may go on past it. Returns false
// only if the device can tell at once that none does.
bool find_cut_paths(RowIds recorded, int64_t* any_cut);

// Adds the steps that are not `recorded` to dense gradients of type Acc<T>. This lets a tree of unknown depth
// train without waiting for the device.
void add_unrecorded_steps(Table table, TreeBatch batch, const void* input, const void* scales,
                          RowIds recorded, GradientRows result);

// Walks down from the root.
struct TreeDescent {
  const int64_t* edge_vertices;  // (2V - 1,): where each edge leads, and then the root
  int64_t classes;

  HOST_DEVICE int64_t root() const { return vertex_at(2 * classes - 2); }
  HOST_DEVICE int64_t vertex_at(int64_t edge) const {
    const int64_t vertex = edge_vertices[edge];
    check_value(uint64_t(vertex) < uint64_t(2 * classes - 1), kDamagedTree);
    return vertex;
  }
  // Negative for an inner node.
  HOST_DEVICE int64_t class_of(int64_t vertex) const { return vertex - (classes - 1); }

  // The i-th of `count` classes drawn from the model whose logits are logit_at(node), or -1 at a NaN.
  template <class LogitAt>
  HOST_DEVICE int64_t draw(uint64_t seed, int64_t i, int64_t count, LogitAt logit_at) const {
    int64_t vertex = root();
    for (int64_t step = 0; class_of(vertex) < 0; ++step) {
      check_value(step < classes, kDamagedTree);
      const double logit = logit_at(vertex);
      if (logit != logit) return -1;
      const bool bit = random_uniform(seed, uint64_t(step) * count + i) < math::sigmoid(logit);
      vertex = vertex_at(2 * vertex + bit);
    }
    return class_of(vertex);
  }
};

// The log-probabilities of the two children of a node with this logit and log-probability.
template <class X>
HOST_DEVICE void child_log_probs(X logit, X log_prob, X (&children)[2]) {
  const X shared = math::log1p_unit(math::exp(-math::abs(logit)));
  children[0] = log_prob - (math::relu(logit) + shared);
  children[1] = log_prob - (math::relu(-logit) + shared);
}

// Real buffers hold Acc<T>.
struct LeafLogProbs {
  Dtype dtype;
  TreeBatch ascent;  // without targets
  TreeDescent descent;
  const void* bias;  // (V - 1,), or null
  void* values;      // (N, V): each row's first V - 1 are the nodes' products going in
  void* scratch;     // (N, leaf_scratch_width(V))
};
int64_t leaf_scratch_width(int64_t classes);
void leaf_log_probs(const LeafLogProbs& request);

// (N, draws) classes from the model's distribution. `seed` points to one value on the device.
void tree_sample(Table table, TreeDescent tree, const void* input, int64_t examples, int64_t draws,
                 const int64_t* seed, int64_t* classes);

}  // namespace torch_ops
