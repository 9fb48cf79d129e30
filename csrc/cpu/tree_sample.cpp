#include "cpu/rows.h"

#include "common/tree.h"

namespace torch_ops {

void tree_sample(Table table, TreeDescent tree, const void* input, int64_t examples, int64_t draws,
                 const int64_t* seed, int64_t* classes) {
  dispatch(table.dtype, [&]<class T>() {
    const int64_t count = examples * draws;
    parallel_for(count, row_grain(table, 32), [&](int64_t begin, int64_t end) {
      RowList<T> list(table, 1);
      for (int64_t i = begin; i < end; ++i) {
        classes[i] = tree.draw(*seed, i, count, [&](int64_t node) {
          list.clear();
          list.push(node);
          list.score(static_cast<const Acc<T>*>(input) + i / draws * table.features);
          return list.values()[0];
        });
      }
    });
  });
}

}  // namespace torch_ops
