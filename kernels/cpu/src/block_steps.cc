// The steps of a block on the CPU. Whatever follows a step is done while its rows are in cache.
#include "gemm.h"
#include "walks.h"

namespace solder::cpu {
namespace {

/// Takes the rows of a matrix to an outlet, as the threads come to them.
class RowOutlet {
 public:
  RowOutlet(const Machine& machine, KernelContext& context, const Outlet& to, int64_t rows,
            int64_t columns)
      : machine_(machine),
        to_(to),
        columns_(columns),
        sums_(context, to.column_sums, machine.parts(rows, columns), to.column_sums ? columns : 0) {
  }

  void begin() const { sums_.begin(); }
  void take(const float* matrix, int64_t row, int64_t part) const {
    const int64_t at = row * columns_;
    if (to_.y) {
      machine_.vector->finish(addresses_of(to_.epilogue), {at, 0, columns_}, matrix + at,
                              to_.y.get() + at);
      matrix = to_.y.get();
    }
    if (sums_.wanted()) machine_.vector->accumulate(matrix + at, columns_, sums_.row(part));
  }
  void end() const { sums_.end(machine_); }

 private:
  Machine machine_;
  Outlet to_;
  int64_t columns_;
  ColumnSums sums_;
};

NormRow row_of(const RowNorm& norm, In x, int64_t row) {
  return {x.get() + row * norm.columns, norm.scale.get(), norm.columns, norm.epsilon, norm.centres};
}

class Steps final : public BlockSteps {
 public:
  explicit Steps(const Machine& machine) : machine_(machine) {}

  bool takes_halves() const override { return false; }

  Kernel convert(In x, Out y, int64_t count) const override {
    if (is_half(x.dtype()) == is_half(y.dtype())) return {};
    return flat(machine_, {count}, [=, &vector = *machine_.vector](int64_t first, int64_t length) {
      if (is_half(x.dtype())) {
        vector.widen(x.dtype(), reinterpret_cast<const uint16_t*>(x.get()) + first, length,
                     y.get() + first);
      } else {
        vector.narrow(y.dtype(), x.get() + first, length,
                      reinterpret_cast<uint16_t*>(y.get()) + first);
      }
    });
  }

  Kernel quantize(KernelContext& context, const Quantizing& q) const override {
    return [=, machine = machine_, parts = context.scratch<float>(machine_.threads)] {
      std::fill_n(parts.get(), machine.threads, 0.0F);
      machine.for_ranges(q.count, 1, [&](int64_t begin, int64_t end, int64_t part) {
        parts.get()[part] = machine.vector->amax(q.x.get() + begin, end - begin);
      });
      const float amax = machine.vector->amax(parts.get(), machine.threads);
      machine.for_ranges(q.count, 1, [&](int64_t begin, int64_t end, int64_t) {
        machine.vector->round_to_float8(
            q.dtype, q.x.get() + begin, q.rule.scale(q.state.get(), amax),
            q.rule.inverse(q.state.get(), amax), end - begin, q.y.get() + begin);
      });
      if (q.next_state) q.rule.update(q.state.get(), amax, q.next_state.get());
    };
  }

  bool reads_in_place(const Product& p, const Product& dense, DType dtype,
                      std::pair<int64_t, int64_t> /*offsets*/) const override {
    return dtype == DType::float32 && p.m == dense.m &&
           !(p.a_transposed && element_count(p.batch.sizes) != 1);
  }

  Kernel product(KernelContext& context, const Product& p, In a, In b,
                 const Outlet& to) const override {
    const Kernel few = few_row_product(machine_, context, p, a, b, to);
    return few ? few : Gemm(machine_, context, p, a, b, to);
  }

  Kernel pass(KernelContext& context, int64_t rows, int64_t columns, In x,
              const Outlet& to) const override {
    if (!to.column_sums && !to.epilogue.bias) {
      return [=, machine = machine_] {
        machine.for_ranges(rows * columns, 1, [&](int64_t begin, int64_t end, int64_t) {
          machine.vector->finish(addresses_of(to.epilogue), {begin, 0, end - begin},
                                 x.get() + begin, to.y.get() + begin);
        });
      };
    }
    return [=, machine = machine_, outlet = RowOutlet(machine_, context, to, rows, columns)] {
      outlet.begin();
      machine.for_ranges(rows, columns, [&](int64_t begin, int64_t end, int64_t part) {
        for (int64_t row = begin; row < end; ++row) outlet.take(x.get(), row, part);
      });
      outlet.end();
    };
  }

  Kernel norm(const RowNorm& norm, In x, Out y) const override {
    return [=, machine = machine_] {
      machine.for_ranges(norm.rows, norm.columns, [&](int64_t begin, int64_t end, int64_t) {
        for (int64_t row = begin; row < end; ++row)
          machine.vector->layer_norm(row_of(norm, x, row), norm.shift.get(),
                                     y.get() + row * norm.columns);
      });
    };
  }

  Kernel norm_gradient(KernelContext& context, const NormGradient& g) const override {
    const int64_t rows = g.norm.rows;
    const int64_t columns = g.norm.columns;
    const ColumnSums dscale(context, g.dscale, machine_.parts(rows, columns), columns);
    const ColumnSums dshift(context, g.dshift, machine_.parts(rows, columns), columns);
    return [=, machine = machine_, then = RowOutlet(machine_, context, g.then, rows, columns)] {
      dscale.begin();
      dshift.begin();
      then.begin();
      machine.for_ranges(rows, columns, [&](int64_t begin, int64_t end, int64_t part) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t at = row * columns;
          machine.vector->layer_norm_grad(row_of(g.norm, g.x, row), g.dy.get() + at,
                                          g.addend ? g.addend.get() + at : nullptr, g.addend_scale,
                                          g.dx.get() + at, dscale.row(part), dshift.row(part));
          then.take(g.dx.get(), row, part);
        }
      });
      dscale.end(machine);
      dshift.end(machine);
      then.end();
    };
  }

  Kernel gate(const Gating& g) const override {
    return [g, machine = machine_] {
      const int64_t active = g.gate_is_first ? g.columns : 0;
      const int64_t gate = g.columns - active;
      machine.for_ranges(g.rows, 2 * g.columns, [&](int64_t begin, int64_t end, int64_t) {
        for (int64_t at = begin * g.columns; at < end * g.columns; at += g.columns) {
          Epilogue e = addresses_of(g.epilogue);
          float* const slopes = e.slope ? e.slope + 2 * at : nullptr;
          if (slopes) e.slope = slopes + active - at;
          machine.vector->finish(e, {at, 0, g.columns}, g.z.get() + 2 * at + active,
                                 g.hidden.get() + at);
          machine.vector->apply_gate(g.z.get() + 2 * at + gate, g.columns, g.hidden.get() + at,
                                     slopes ? slopes + active : nullptr,
                                     slopes ? slopes + gate : nullptr);
        }
      });
    };
  }

  Kernel gate_gradient(int64_t rows, int64_t columns, In dh, In slope, Out dz) const override {
    return [=, machine = machine_] {
      machine.for_ranges(2 * rows, columns, [&](int64_t begin, int64_t end, int64_t) {
        for (int64_t half = begin; half < end; ++half) {
          machine.vector->finish({.factor = slope.get() + half * columns}, {0, 0, columns},
                                 dh.get() + half / 2 * columns, dz.get() + half * columns);
        }
      });
    };
  }

 private:
  Machine machine_;
};

}  // namespace

std::shared_ptr<BlockSteps> make_block_steps(const Machine& machine) {
  return std::make_shared<Steps>(machine);
}

}  // namespace solder::cpu
