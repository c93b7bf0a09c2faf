// Norm backward. The rows are split into shares, each with its own partial sums of dgamma and dbeta. A share
// is taken a few rows at a time: one sweep finds their sums, and a second, from cache, writes their dx.
#include <algorithm>
#include <initializer_list>

#include "cpu/column_partials.hpp"
#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace fuse8::cpu {
namespace {

// Runs of x, dz, gamma, dgamma and dbeta then fit in L1 together.
constexpr Index kRun = 1024;
// The rows that use one run of gamma and of the partial sums before the sweep moves on.
constexpr Index kGroupRows = 8;

// Never the thread count, which would then change the bits of dgamma and dbeta.
Index share_count(Index rows, int sm_budget) {
  constexpr Index kMostShares = 64;
  return std::min({max_backward_shares(rows, sm_budget), numerics::ceil_div(rows, kGroupRows), kMostShares});
}

class BackwardPass {
 public:
  BackwardPass(const NormBackward& args, const NormOptions& options, const Context& context)
      : args_(args),
        layer_(options.kind == Norm::Layer),
        gamma_mode_(options.gamma_mode),
        mu_(layer_ ? args.mu : ConstView()),
        shares_(share_count(args.x.rows, context.sm_budget)),
        dgamma_(ColumnSums{args.dgamma, args.accumulate}, context.workspace, shares_, 0),
        dbeta_(ColumnSums{args.dbeta, args.accumulate}, context.workspace, shares_, 1) {}

  void run() const {
    parallel_for(shares_, args_.x.rows * args_.x.cols, [this](Index share) { run_share(share); });
    dgamma_.finish();
    dbeta_.finish();
  }

 private:
  // Columns [col, col + count) of one row.
  struct Run {
    Index row;
    Index col;
    Index count;
    RowStatistics statistics;
    float* x;
    float* dz;
    const float* gamma;
  };

  template <class Body>
  void sweep(Index first_row, Index end_row, const Body& body) const {
    alignas(64) float x[kRun];
    alignas(64) float dz[kRun];
    alignas(64) float gamma[kRun];
    for_each_run<kRun>(args_.x.cols, [&](Index col, Index count) {
      load_gamma(args_.gamma, gamma_mode_, col, count, gamma);
      for (Index row = first_row; row < end_row; ++row) {
        load_run(args_.x, row, col, count, x);
        load_run(args_.dz, row, col, count, dz);
        body(Run{row, col, count, load_statistics(mu_, args_.rsigma, row), x, dz, gamma});
      }
    });
  }

  // Sums that are not wanted go to `spare`, which has two runs.
  void add_to_sums(const Run& part, Index share, float* spare, GradSums& row_sums) const {
    const Upcoming upcoming{upcoming_run(args_.dx, part.row, part.col),
                            upcoming_run(args_.add.present() ? args_.add : args_.dz, part.row, part.col)};
    const GradSums sums = kernels().grad_sums(
        part.x, part.dz, part.gamma, part.statistics, dgamma_.wanted() ? dgamma_.at(share, part.col) : spare,
        dbeta_.wanted() ? dbeta_.at(share, part.col) : spare + kRun, part.count, upcoming);
    row_sums.d += sums.d;
    row_sums.dy += sums.dy;
  }

  // This is the last use of these elements of dz and add, so dx may overwrite either.
  void store_dx(const Run& part, const GradSums& row_sums) const {
    const auto width = static_cast<double>(args_.x.cols);
    const float mean_d = layer_ ? static_cast<float>(row_sums.d / width) : 0.0F;
    const auto mean_dy = static_cast<float>(row_sums.dy / width);
    const Upcoming next_group{upcoming_run(args_.x, part.row + kGroupRows, part.col),
                              upcoming_run(args_.dz, part.row + kGroupRows, part.col)};
    kernels().input_grad(part.x, part.dz, part.gamma, part.statistics, mean_d, mean_dy, part.count,
                         next_group);
    if (args_.add.present()) {
      float* addend = part.dz;
      load_run(args_.add, part.row, part.col, part.count, addend);
      kernels().add(part.x, addend, part.count);
    }
    store_run(args_.dx, part.row, part.col, part.count, part.x);
  }

  void run_share(Index share) const {
    for (const ColumnPartials* partials : {&dgamma_, &dbeta_}) {
      if (partials->wanted()) std::fill_n(partials->at(share, 0), args_.x.cols, 0.0F);
    }
    alignas(64) float spare[2 * kRun] = {};
    const Index share_end = args_.x.rows * (share + 1) / shares_;
    for (Index first = args_.x.rows * share / shares_; first < share_end; first += kGroupRows) {
      const Index end = std::min(first + kGroupRows, share_end);
      GradSums sums[kGroupRows] = {};
      sweep(first, end, [&](const Run& part) { add_to_sums(part, share, spare, sums[part.row - first]); });
      sweep(first, end, [&](const Run& part) { store_dx(part, sums[part.row - first]); });
    }
  }

  const NormBackward& args_;
  bool layer_;
  GammaMode gamma_mode_;
  ConstView mu_;
  Index shares_;
  ColumnPartials dgamma_;
  ColumnPartials dbeta_;
};

}  // namespace

void run_norm_backward(const NormBackward& args, const NormOptions& options, const Context& context) {
  BackwardPass(args, options, context).run();
}

}  // namespace fuse8::cpu
