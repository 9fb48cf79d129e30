// One pass finds each tile's mass. A point then finds its tile, and only that tile's logits are made again.
#include "cpu/running_total.h"

namespace torch_ops {
namespace {

// Running sums of exp(log_masses), scaled so that the greatest term is 1.
class Cumulative {
 public:
  template <class A>
  void assign(const A* log_masses, int64_t count) {
    A peak = A(kInside);
    for (int64_t j = 0; j < count; ++j) peak = std::max(peak, log_masses[j]);
    ends_.resize(count + 1);
    simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
      const simd::Vec<A> masses = math::exp(simd::load(log_masses + j, lanes) - peak);
      for (int i = 0; i < lanes; ++i) ends_[j + i + 1] = ends_[j + i] + masses[i];
    });
  }

  // False for a NaN too.
  bool has_mass() const { return ends_.back() > 0; }

  // The part in which `point` falls, which has a mass. `point` becomes the place within that part.
  int64_t split(double& point) const {
    const double mass = (point > 0 ? std::min(point, 1 - 0x1p-52) : 0) * ends_.back();
    const int64_t part = std::upper_bound(ends_.begin() + 1, ends_.end() - 1, mass) - ends_.begin() - 1;
    point = (mass - ends_[part]) / (ends_[part + 1] - ends_[part]);
    return part;
  }

 private:
  std::vector<double> ends_;
};

}  // namespace

void quantile_classes(const Logits& logits, const double* points, int64_t draws, int64_t* classes) {
  const int64_t tile_total = tile_count(logits), width = tile_width(logits);
  gemm::dispatch_operands(logits.operands, [&]<class P>() {
    using A = Acc<P>;
    const Schedule schedule(logits, tile_total * sizeof(A));
    std::vector<A> log_masses(schedule.wave() * tile_total);
    const auto scan = [&](const Part& part) {
      Tiles<P> tiles(logits);
      std::vector<IdCursor> exclusions = tiles.exclusions(part);
      A* const own = log_masses.data() + part.slot % schedule.wave() * tile_total;
      tiles.for_each_row(part, [&](int64_t i, LogitRow<A> row) {
        row.remove(exclusions[i]);
        RunningTotal<A> total;
        total.add_powers(row);
        own[i * tile_total + row.first / width] = total.log_sum();
      });
    };
    const auto draw = [&](const Part& part) {
      Tiles<P> tiles(logits, Tiles<P>::Route::by_dots);
      std::vector<IdCursor> exclusions = tiles.exclusions(part);
      Cumulative of_tiles, of_classes;
      for (int64_t i = 0, n = part.first_example; i < part.examples; ++i, ++n) {
        of_tiles.assign(log_masses.data() + (part.slot + i) * tile_total, tile_total);
        std::fill_n(classes + n * draws, draws, -1);
        for (int64_t at = n * draws, loaded = -1; at < (n + 1) * draws && of_tiles.has_mass(); ++at) {
          double point = points[at];
          if (const int64_t tile = of_tiles.split(point); tile != loaded) {
            loaded = tile;
            tiles.load(tile);
            tiles.multiply(n, 1);
            LogitRow<A> row = tiles.row(0);
            row.remove(exclusions[i]);
            of_classes.assign(row.values, row.count);
          }
          classes[at] = loaded * width + of_classes.split(point);
        }
      }
    };
    schedule.run(scan, tile_total + std::min(draws, tile_total) * width * (logits.features + 16), draw);
  });
}

}  // namespace torch_ops
