#include "program.h"

#include "maps.h"
#include "tiles.h"

namespace solder::cpu {
namespace {

constexpr int64_t kTile = 1024;
constexpr int64_t kLongRun = 256;
constexpr int64_t kCacheLine = 64;

}  // namespace

Program::Program(const Machine& machine, KernelContext& context, const Operands& operands,
                 Tape given, int least_parts)
    : machine(machine),
      tape(std::move(given)),
      by_rows(tape.reduces_rows() || tape.sums_columns()),
      parts(by_rows ? machine.parts(tape.rows, tape.columns)
                    : std::max(machine.parts(tape.columns), least_parts)),
      stored_in(tape.steps.size(), Tape::kNone) {
  if (by_rows && tape.columns < kLongRun) tile_rows = std::min(tape.rows, kTile / tape.columns);
  tile_length = by_rows ? tile_rows * tape.columns : std::min(kTile, tape.columns);
  for (const Tape::Step& step : tape.steps) {
    const bool is_load = step.kind == Tape::Step::Kind::load;
    loads.push_back(port(is_load ? operands.input(*step.value) : Buffer<const char>(), step.dtype,
                         step.access));
  }
  find_repeating_loads();
  for (const auto& [step, value, access] : tape.stores) {
    if (value->dtype() == DType::float32 && moves(access.columns)) stored_in[step] = stores.size();
    stores.push_back(port(operands.output(*value), value->dtype(), access));
  }
  for (const Tape::Sum& sum : tape.sums) {
    const bool of_columns = sum.kind == Tape::Sum::Kind::of_columns;
    sums.push_back(
        {operands.output(*sum.value), sum.value->dtype(),
         context.scratch<float>(of_columns ? parts * tape.columns : 0),
         context.scratch<float>(sum.rule == Tape::Sum::Rule::moments ? parts * tape.columns : 0),
         context.scratch<double>(parts)});
  }
  const std::vector<int> readers = count_readers();
  list_instructions(readers);
  assign_rooms(readers);
  const bool has_integers = std::ranges::any_of(tape.steps, is_held_as_integer, &Tape::Step::dtype);
  room_bytes = (tile_length * (has_integers ? 8 : 4) + kCacheLine - 1) / kCacheLine * kCacheLine;
  memory = context.shared_scratch<char>(parts * room_count * room_bytes);
  if (needs_no_room()) tile_length = tape.columns;
}

Port Program::port(Buffer<const char> buffer, DType dtype, const Access& access) {
  Digits digits = access.rows;
  if (moves(access.columns))
    digits.insert(digits.end(), access.columns.begin(), access.columns.end());
  digits = merged(digits);
  if (!by_rows && digits.size() > 1 && digits.back().size >= kLongRun &&
      std::ranges::count(long_runs, digits.back().size) == 0)
    long_runs.push_back(digits.back().size);
  return {buffer, access.offset * bits(dtype) / 8, std::move(digits)};
}

void Program::find_repeating_loads() {
  for (size_t n = 0; n < loads.size(); ++n) {
    if (tape.steps[n].kind != Tape::Step::Kind::load || tape.steps[n].level != Tape::Level::element)
      continue;
    Port& load = loads[n];
    int64_t period = 1;
    for (auto digit = load.digits.rbegin(); digit != load.digits.rend() && period < kLongRun;
         period *= digit++->size) {
      if (digit->stride == 0 && period > 1)
        std::tie(load.same_for, load.period) = std::pair(digit->size * period, period);
    }
    if (load.same_for > 0 && !by_rows && tape.columns > kTile)
      tile_length = kTile / load.period * load.period;
  }
}

std::vector<int> Program::count_readers() const {
  std::vector<int> readers(tape.steps.size());
  for (const Tape::Step& step : tape.steps) {
    for (const size_t operand : step.operands) ++readers[operand];
  }
  for (const Tape::Store& store : tape.stores) ++readers[store.step];
  for (const Tape::Sum& sum : tape.sums) ++readers[sum.step];
  return readers;
}

// Loads come first, so that the steps of a chain follow one another.
void Program::list_instructions(const std::vector<int>& readers) {
  for (size_t n = 0; n < tape.steps.size(); ++n) {
    if (tape.steps[n].level == Tape::Level::whole) {
      once.push_back(n);
    } else if (tape.steps[n].operands.empty()) {
      instructions.push_back({{n}});
    }
  }
  for (size_t n = 0; n < tape.steps.size(); ++n) {
    const Tape::Step& step = tape.steps[n];
    if (step.level == Tape::Level::whole || step.operands.empty()) continue;
    const std::optional<Binary> op = binary_for(step.scalar);
    if (!op || step.level != Tape::Level::element || step.dtype != DType::float32 ||
        !is_one_number(step.operands[1])) {
      instructions.push_back({{n}});
      continue;
    }
    const Instruction& last = instructions.back();
    if (last.chain.empty() || last.chain.size() == kLongestChain ||
        last.steps.back() != step.operands[0] || readers[step.operands[0]] > 1)
      instructions.emplace_back();
    instructions.back().steps.push_back(n);
    instructions.back().chain.push_back(*op);
  }
}

// A room is used again once its tile has been read for the last time.
void Program::assign_rooms(std::vector<int> unread) {
  rooms.resize(tape.steps.size(), -1);
  for (const size_t n : once) rooms[n] = room_count++;
  Ints free;
  for (const Instruction& instruction : instructions) {
    if (const size_t n = instruction.steps[0]; loads[n].same_for > 0) {
      rooms[n] = room_count++;
      ++unread[n];  // The next tile may read it.
      continue;
    }
    if (free.empty()) free.push_back(room_count++);
    rooms[instruction.steps.back()] = free.back();
    free.pop_back();
    for (const size_t n : instruction.steps) {
      for (const size_t x : tape.steps[n].operands) {
        if (--unread[x] == 0 && rooms[x] >= 0 && tape.steps[x].level != Tape::Level::whole)
          free.push_back(rooms[x]);
      }
    }
  }
}

/// Whether each tile of a map lies within one run of that stride.
bool Program::has_long_runs(const Port& port, int64_t stride) const {
  return !by_rows && !port.digits.empty() && port.digits.back().stride == stride &&
         (port.digits.size() == 1 || port.digits.back().size >= kLongRun);
}

bool Program::is_one_number(size_t step) const {
  const Tape::Level level = tape.steps[step].level;
  return level == Tape::Level::whole || (level == Tape::Level::row && tile_rows == 1) ||
         (tape.steps[step].kind == Tape::Step::Kind::load && has_long_runs(loads[step], 0));
}

/// One chain from memory to memory has nothing to keep in cache, so its tiles may be of any length.
bool Program::needs_no_room() const {
  if (instructions.empty() || instructions.back().chain.empty() || stores.size() != 1 ||
      !sums.empty())
    return false;
  const size_t first = tape.steps[instructions.back().steps[0]].operands[0];
  const auto is_in_place = [&](const Instruction& load) {
    const size_t n = load.steps[0];
    return tape.steps[n].kind == Tape::Step::Kind::load && tape.steps[n].dtype == DType::float32 &&
           has_long_runs(loads[n], n == first ? 1 : 0);
  };
  return stored_in[instructions.back().steps.back()] == 0 && has_long_runs(stores[0], 1) &&
         std::all_of(instructions.begin(), instructions.end() - 1, is_in_place);
}

}  // namespace solder::cpu
