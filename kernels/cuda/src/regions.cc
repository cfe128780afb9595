// Regions: from tapes to the launches of their generated kernels.
#include <algorithm>

#include "codegen/printer.h"
#include "tuning.h"

namespace solder::cuda {
namespace {

using Pointer = PrintedKernel::Pointer;

/// One tape's share of a launch. Its words are a `Part` of the prelude.
struct LaunchPart {
  std::vector<std::function<const void*()>> pointers;
  std::vector<int64_t> numbers;  // From `lines` on.
  int64_t blocks, bytes;

  LaunchPart(const Tape& tape, const Grid& grid, const PrintedKernel& printed)
      : numbers{grid.lines, grid.strips, tape.rows, tape.columns},
        blocks(grid.blocks()),
        bytes(tape.bytes()) {
    numbers.insert(numbers.end(), printed.numbers.begin(), printed.numbers.end());
  }
  void set_printed_number(size_t place, int64_t value) { numbers[4 + place] = value; }
  size_t words() const { return pointers.size() + 1 + numbers.size(); }
};

/// Tapes of one text, which one launch takes together.
struct SharedText {
  PrintedKernel printed;
  int threads;
  std::vector<LaunchPart> parts;
};

Kernel launch_parts(const Gpu& gpu, const SharedText& shared, std::span<const LaunchPart> some,
                    size_t room) {
  Launch cost{
      .kernel = "generated",
      .kind = Launch::Kind::generated,
      .source = std::make_shared<std::string>(shared.printed.settings + shared.printed.body)};
  for (const LaunchPart& part : some) {
    cost.bytes += part.bytes;
    cost.blocks += part.blocks;
  }
  cost.threads = cost.blocks * shared.threads;
  return
      [&gpu, cost, threads = shared.threads, parts = std::vector(some.begin(), some.end()),
       program = gpu.is_on_paper() ? nullptr : &gpu.programs().request(shared.printed.text(room)),
       words = std::vector(room * some[0].words(), INT64_MAX)]() mutable {
        if (std::vector<Launch>* listing = gpu.stream().listing) return listing->push_back(cost);
        auto word = words.begin();
        int64_t first_block = 0;
        for (const LaunchPart& part : parts) {
          for (const auto& pointer : part.pointers) *word++ = reinterpret_cast<intptr_t>(pointer());
          *word++ = std::exchange(first_block, first_block + part.blocks);
          word = std::ranges::copy(part.numbers, word).out;
        }
        gpu.programs().load();
        void* arguments[] = {words.data()};
        check(cudaLaunchKernel(static_cast<const void*>(program->kernel), dim3(cost.blocks),
                               dim3(threads), arguments, 0, gpu.stream().handle),
              "cudaLaunchKernel");
      };
}

LineSum lines_of(const Tape::Sum& sum, const Tape& tape, const Grid& grid) {
  const bool of_columns = sum.kind == Tape::Sum::Kind::of_columns;
  LineSum lines{.count = of_columns ? grid.lines : grid.blocks(),
                .width = of_columns ? tape.columns : 1,
                .divisor = static_cast<float>(sum.divisor)};
  if (sum.rule == Tape::Sum::Rule::max) lines.rule = LineSum::Rule::max;
  if (sum.rule == Tape::Sum::Rule::moments) lines.rule = LineSum::Rule::moments;
  return lines;
}

/// A launch of the tape on operands that are made up.
Kernel trial_of(const Gpu& gpu, const Tape& tape, const Grid& grid) {
  std::unordered_map<const Value*, int64_t> counts = {{nullptr, sizeof(RandomState)}};
  const auto reach = [&](const Value* value, int64_t count) {
    counts[value] = std::max(counts[value], count);
  };
  for (const Tape::Step& step : tape.steps) reach(step.value, step.access.range().second + 1);
  for (const Tape::Store& store : tape.stores) reach(store.value, store.access.range().second + 1);
  for (const Tape::Sum& sum : tape.sums) reach(sum.value, lines_of(sum, tape, grid).floats());
  const SharedText shared{{tape, grid}, grid.threads()};
  LaunchPart part(tape, grid, shared.printed);
  for (const Pointer& pointer : shared.printed.pointers) {
    const int64_t width = pointer.value ? std::max(bits(pointer.value->dtype()) / 8, 4) : 1;
    part.pointers.emplace_back(
        [memory = made_up_operand(gpu, counts.at(pointer.value) * width), offset = pointer.offset] {
          return static_cast<const char*>(memory.get()) + offset;
        });
  }
  return launch_parts(gpu, shared, {&part, 1}, 1);
}

Grid tuned_grid(const Gpu& gpu, const Tape& tape) {
  std::vector<Grid> grids;
  for (const int blocks_each : {1, 2, 4, 8, 16, 64, 1024}) {
    const Grid grid = Grid::of(tape, gpu.model().multiprocessors, blocks_each);
    if (grids.empty() || grid.blocks() != grids.back().blocks()) grids.push_back(grid);
  }
  const std::string key =
      str("{} x {}\n{}", tape.rows, tape.columns, PrintedKernel(tape, grids[0]).text(1));
  return grids[fastest_of(gpu, key, grids.size(),
                          [&](size_t i) { return trial_of(gpu, tape, grids[i]); })];
}

class TapeLauncher {
 public:
  TapeLauncher(const Gpu& gpu, KernelContext& context, const TapeOperands& operands)
      : gpu_(gpu), context_(context), operands_(operands) {}

  void add(const Tape& tape) {
    // A filter's table cannot be made up.
    const Grid grid = gpu_.tunes() && !tape.has(Tape::Step::Kind::filter)
                          ? tuned_grid(gpu_, tape)
                          : Grid::of(tape, gpu_.model().multiprocessors);
    PrintedKernel printed(tape, grid);
    const size_t first_sum = sums_.size();
    LaunchPart part(tape, grid, printed);
    for (const Tape::Sum& sum : tape.sums) {
      const LineSum lines = lines_of(sum, tape, grid);
      lines_[sum.value] = context_.scratch<float>(lines.floats());
      sums_.push_back({lines, lines_[sum.value], operands_.output(*sum.value)});
      part.bytes += lines.floats() * static_cast<int64_t>(sizeof(float));
    }
    for (const Pointer& pointer : printed.pointers)
      part.pointers.push_back(pointer.filter ? table_for(*pointer.filter, part)
                                             : address_of(pointer));
    if (printed.rehearses) rehearse({printed, grid.threads()}, part, *printed.rehearses, first_sum);
    const auto [found, is_new] =
        places_.try_emplace(printed.settings + printed.body, texts_.size());
    if (is_new) texts_.push_back({std::move(printed), grid.threads()});
    texts_[found->second].parts.push_back(std::move(part));
  }

  Kernel launches() const {
    std::vector<Kernel> kernels = rehearsals_;
    for (const SharedText& shared : texts_) {
      const size_t room = room_for(shared.parts);
      for (std::span<const LaunchPart> left = shared.parts; !left.empty();) {
        const size_t count = std::min(room, left.size());
        kernels.push_back(launch_parts(gpu_, shared, left.first(count), room));
        left = left.subspan(count);
      }
    }
    for (size_t first = 0; first < sums_.size(); first += AddLines::kMostSums)
      kernels.push_back(add_lines(first));
    return in_sequence(std::move(kernels));
  }

 private:
  struct PendingSum {
    LineSum lines;
    In from;
    Out to;
  };

  void rehearse(const SharedText& text, LaunchPart part, size_t flag, size_t first_sum) {
    gpu_.require_fp8();
    part.set_printed_number(flag, 1);
    part.bytes = 0;  // As in all steps but the first.
    rehearsals_.insert(rehearsals_.end(),
                       {launch_parts(gpu_, text, {&part, 1}, 1), add_lines(first_sum)});
  }

  /// A few sizes of argument, so that models of any depth share their kernels.
  static size_t room_for(const std::vector<LaunchPart>& parts) {
    constexpr size_t kMostArgumentBytes = 32764;
    const size_t wanted = parts.size() == 1 ? 1 : (parts.size() <= 16 ? 16 : 256);
    return std::min(wanted, kMostArgumentBytes / (parts[0].words() * sizeof(int64_t)));
  }

  /// It is a constant of the plan, in a graph of its own.
  std::function<const void*()> table_for(const Filter& filter, LaunchPart& part) {
    const auto owner = std::make_shared<Graph>();
    const Value& table = *owner->add_literal(table_of(filter));
    part.bytes += static_cast<int64_t>(table.constant()->byte_size());
    return [owner, buffer = context_.view_input(table)] { return buffer.get(); };
  }

  std::function<const void*()> address_of(const Pointer& pointer) {
    const auto within = [offset = pointer.offset](In buffer) {
      return [=]() -> const void* { return reinterpret_cast<const char*>(buffer.get()) + offset; };
    };
    switch (pointer.to) {
      case Pointer::To::input: return within(operands_.input(*pointer.value));
      case Pointer::To::output: return within(operands_.output(*pointer.value));
      case Pointer::To::lines: return within(lines_.at(pointer.value));
      case Pointer::To::random: return within(context_.random<float>());
      default: return [&gpu = gpu_]() -> const void* { return gpu.fault(); };
    }
  }

  Kernel add_lines(size_t first) const {
    const std::span some = std::span(sums_).subspan(
        first, std::min<size_t>(AddLines::kMostSums, sums_.size() - first));
    return gpu_.kernel([sums = std::vector(some.begin(), some.end())] {
      AddLines args;
      for (const auto& [lines, from, to] : sums) {
        LineSum& sum = args.sums[args.count++] = lines;
        sum.lines = from.get();
        sum.y = typed(to);
      }
      return args;
    });
  }

  const Gpu& gpu_;
  KernelContext& context_;
  const TapeOperands& operands_;
  std::vector<SharedText> texts_;
  std::map<std::string, size_t> places_;  // Of each text among those.
  std::unordered_map<const Value*, In> lines_;
  std::vector<PendingSum> sums_;
  std::vector<Kernel> rehearsals_;
};

/// A result may take the place of an operand that only it reads, element for element.
void allow_in_place(KernelContext& context, const NodeTapes& node) {
  std::unordered_map<const Value*, int> uses;
  for (const Tape& tape : node.tapes) {
    for (const Tape::Step& step : tape.steps) {
      for (const Value* x : {step.value, step.places}) ++uses[x];
    }
    for (const Tape::Store& store : tape.stores) ++uses[store.value];
  }
  for (const Tape& tape : node.tapes) {
    if (tape.has(Tape::Step::Kind::scale)) continue;  // It may run twice.
    for (const Tape::Store& store : tape.stores) {
      if (uses[store.value] != 1 || !moves(store.access.columns)) continue;
      for (const Tape::Step& step : tape.steps) {
        if (step.kind == Tape::Step::Kind::load && uses[step.value] == 1 &&
            step.access == store.access && bits(step.dtype) == bits(store.value->dtype()))
          context.allow_in_place(node.outputs.at(store.value), node.inputs.at(step.value));
      }
    }
  }
}

}  // namespace

Kernel generated_kernel(const Gpu& gpu, KernelContext& context) {
  const std::optional<NodeTapes> node = NodeTapes::of(context);
  if (!node) return {};
  allow_in_place(context, *node);
  return launch_tapes(
      gpu, context, node->tapes,
      {.input = [&](const Value& x) { return context.input<float>(node->inputs.at(&x)); },
       .output = [&](const Value& y) { return context.output<float>(node->outputs.at(&y)); }});
}

Kernel launch_tapes(const Gpu& gpu, KernelContext& context, const std::vector<Tape>& tapes,
                    const TapeOperands& operands) {
  TapeLauncher launcher(gpu, context, operands);
  for (const Tape& tape : tapes) launcher.add(tape);
  return launcher.launches();
}

void add_region_kernels(const Kernels& kernels) {
  for (const char* op : {"Fusion", "Formula", "Dropout", "Softmax", "LogSoftmax", "NormalCdf",
                         "Positions", "Faultless", "Moments", "Reorder", "MaxPool", "MaxPoolGrad",
                         "AveragePool", "AveragePoolGrad", "Resize", "ResizeGrad"})
    kernels.add(op, generated_kernel);
}

}  // namespace solder::cuda
