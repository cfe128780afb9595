#include "codegen/printer.h"

#include <algorithm>
#include <bit>
#include <format>

#include "solder/kernels/normal_tail.h"

namespace solder::cuda {

extern const char* const kPrelude;

namespace {

using Step = Tape::Step;
using Level = Tape::Level;
using To = PrintedKernel::Pointer::To;

const char* stored_type(DType dtype) {
  switch (dtype) {
    case DType::float16: return "Half";
    case DType::bfloat16: return "Brain";
    case DType::float8e4m3: return "E4M3";
    case DType::float8e5m2: return "E5M2";
    case DType::boolean: return "Flag";
    case DType::int8: return "signed char";
    case DType::uint8: return "unsigned char";
    case DType::int16: return "short";
    case DType::uint16: return "unsigned short";
    case DType::int32: return "int";
    case DType::uint32: return "unsigned";
    case DType::int64: return "Long";
    default: return "float";
  }
}

const char* formula(Scalar scalar) {
  switch (scalar) {
    case Scalar::copy: return "{0}";
    case Scalar::neg: return "negated({0})";
    case Scalar::abs: return "magnitude({0})";
    case Scalar::sign: return "{0} < 0 ? -1 : ({0} > 0 ? 1 : {0})";
    case Scalar::floor: return "floorf({0})";
    case Scalar::ceil: return "ceilf({0})";
    case Scalar::round: return "rintf({0})";
    case Scalar::reciprocal: return "1 / {0}";
    case Scalar::sqrt: return "sqrtf({0})";
    case Scalar::exp: return "expf({0})";
    case Scalar::log: return "logf({0})";
    case Scalar::relu: return "{0} < 0 ? 0 : {0}";
    case Scalar::sigmoid: return "1 / (1 + expf(-{0}))";
    case Scalar::erf: return "erff({0})";
    case Scalar::normal_cdf: return "normal_cdf({0})";
    case Scalar::sin: return "sinf({0})";
    case Scalar::cos: return "cosf({0})";
    case Scalar::tan: return "tanf({0})";
    case Scalar::asin: return "asinf({0})";
    case Scalar::acos: return "acosf({0})";
    case Scalar::atan: return "atanf({0})";
    case Scalar::sinh: return "sinhf({0})";
    case Scalar::cosh: return "coshf({0})";
    case Scalar::tanh: return "tanhf({0})";
    case Scalar::asinh: return "asinhf({0})";
    case Scalar::acosh: return "acoshf({0})";
    case Scalar::atanh: return "atanhf({0})";
    case Scalar::add: return "plus({0}, {1})";
    case Scalar::sub: return "minus({0}, {1})";
    case Scalar::mul: return "times({0}, {1})";
    case Scalar::div: return "{0} / {1}";
    case Scalar::pow: return "powf({0}, {1})";
    case Scalar::min: return "least({0}, {1})";
    case Scalar::max: return "greatest({0}, {1})";
    case Scalar::is_nan: return "{0} != {0}";
    case Scalar::logical_not: return "!{0}";
    case Scalar::logical_and: return "{0} && {1}";
    case Scalar::logical_or: return "{0} || {1}";
    case Scalar::equal: return "{0} == {1}";
    case Scalar::unequal: return "{0} != {1}";
    case Scalar::less: return "{0} < {1}";
    case Scalar::less_or_equal: return "{0} <= {1}";
    case Scalar::greater: return "{0} > {1}";
    case Scalar::greater_or_equal: return "{0} >= {1}";
    case Scalar::where: return "{0} ? {1} : {2}";
    default: fail("no generated kernel has that function");
  }
}

/// The function that a reduction combines with, and what it starts from.
std::pair<const char*, const char*> combination(Scalar scalar) {
  if (scalar == Scalar::add) return {"plus", "0"};
  if (scalar == Scalar::max) return {"greatest", "__uint_as_float(0xff800000)"};
  return {"least", "__uint_as_float(0x7f800000)"};
}

bool is_in_chunks(const Step& step) {
  return step.level == Level::element &&
         (step.kind == Step::Kind::load || step.kind == Step::Kind::keeps || step.filter);
}

const char* function_of(Filter::Kind kind) {
  constexpr const char* kNames[] = {"weighted_sum", "window_max", "window_place", "routed_sum"};
  return kNames[static_cast<size_t>(kind)];
}

const char* function_of(Tape::Sum::Rule rule) {
  return rule == Tape::Sum::Rule::max ? "greatest" : "plus";
}

// Step n is `vn`, and the chunk that it comes from is `cn`. Store n is `yn`, and sum n is `sn`.
class Printer {
 public:
  Printer(const Tape& tape, const Grid& grid, PrintedKernel& result)
      : tape_(tape), grid_(grid), result_(result) {}

  void print() {
    open("KERNEL");
    line("const Part& p = my_part(a);");
    line("const Place at = my_place(p);");
    const bool is_constant =
        tape_.has_fixed_columns && (tape_.reduces_rows() || tape_.sums_columns());
    line("const Index columns = {};", is_constant ? str("{}", tape_.columns) : "p.columns");
    has_whole_chunks_ = grid_.width == 1 || (is_constant && tape_.columns % grid_.width == 0);
    declare_operands();
    compute([](const Step& step) { return step.level == Level::whole; });
    if (tape_.has(Step::Kind::scale)) print_rehearsal();
    open("EACH_ROW");
    print_row();
    close();
    for (size_t n = 0; n < tape_.sums.size(); ++n) {
      const std::string lines = pointer({To::lines, tape_.sums[n].value});
      if (has_moments(n)) {
        line("leave_moments(s{0}, q{0}, seen, at, columns, {1});", n, lines);
      } else if (tape_.sums[n].kind == Tape::Sum::Kind::of_columns) {
        line("leave_line(s{}, at, columns, {});", n, lines);
      } else {
        line("leave_total(COMBINED(kThreads, {}, s{}), at, {});", function_of(tape_.sums[n].rule),
             n, lines);
      }
    }
    close();
  }

  bool has_whole_chunks() const { return has_whole_chunks_; }

 private:
  /// The offset of an element, as text with {0} for its column.
  struct Operand {
    std::string memory, offset;
    Lie lie = Lie::scattered;

    std::string at(const std::string& column) const {
      return std::vformat(offset, std::make_format_args(column));
    }
  };

  bool has_moments(size_t sum) const { return tape_.sums[sum].rule == Tape::Sum::Rule::moments; }
  bool counts_rows() const {
    return std::ranges::count(tape_.sums, Tape::Sum::Rule::moments, &Tape::Sum::rule) > 0;
  }

  void declare_operands() {
    operands_.resize(tape_.steps.size());
    for (size_t n = 0; n < tape_.steps.size(); ++n) {
      const Step& step = tape_.steps[n];
      if (step.kind == Step::Kind::load) {
        operands_[n] = operand(str("x{}", n), To::input, *step.value, step.access);
      } else if (step.kind == Step::Kind::position) {
        operands_[n] = {number(step.access.offset), offset_text(step.access)};
      } else if (step.kind == Step::Kind::keeps) {
        operands_[n] = dropout_operand(step);
      } else if (step.filter) {
        operands_[n] = filter_operand(step);
      }
    }
    for (const Tape::Store& store : tape_.stores)
      targets_.push_back(
          operand(str("to{}", targets_.size()), To::output, *store.value, store.access));
    for (size_t n = 0; n < tape_.sums.size(); ++n) {
      line("float s{}{};", n,
           tape_.sums[n].kind == Tape::Sum::Kind::of_columns ? "[kHeld][kWidth] = {}" : " = 0");
      if (has_moments(n)) line("float q{}[kHeld][kWidth] = {{}};", n);
    }
    if (counts_rows()) line("int seen = 0;");
  }

  Operand operand(const std::string& name, To to, const Value& value, const Access& access) {
    line("auto* const {} = static_cast<{}{}*>({});", name, to == To::input ? "const " : "",
         stored_type(value.dtype()),
         pointer({to, &value, access.offset * bits(value.dtype()) / 8}));
    return {name, offset_text(access), lie_of(access, grid_.width)};
  }

  Operand dropout_operand(const Step& step) {
    const int64_t first = static_cast<int64_t>(step.dropout.first) + step.access.offset;
    const std::string memory =
        str("{}, p.number + {}", pointer({To::random}), result_.numbers.size());
    result_.numbers.insert(result_.numbers.end(),
                           {first, step.dropout.stream, step.dropout.threshold});
    const bool starts_groups = lie_of(step.access, grid_.width) == Lie::dense && first % 4 == 0;
    return {memory, offset_text(step.access), starts_groups ? Lie::dense : Lie::scattered};
  }

  /// A chunk shares its taps if it lies along the inner axis.
  Operand filter_operand(const Step& step) {
    std::vector<std::string> arguments;
    for (const Value* x : {step.value, step.places}) {
      if (!x) continue;
      arguments.push_back(
          str("static_cast<const {}*>({})", stored_type(x->dtype()), pointer({To::input, x})));
    }
    arguments.push_back(pointer({.to = To::table, .filter = step.filter.get()}));
    const bool shares_taps =
        lie_of(step.access, grid_.width) == Lie::dense && step.filter->inner % grid_.width == 0;
    const std::string first = number(step.access.offset);
    return {join(arguments, ", "), first + " + " + offset_text(step.access),
            shares_taps ? Lie::dense : Lie::scattered};
  }
  std::string filter_text(size_t n, const char* count, const std::string& column) const {
    return str("{}<{}>({}, {})", function_of(tape_.steps[n].filter->kind), count,
               operands_[n].memory, operands_[n].at(column));
  }

  std::string offset_text(const Access& access) {
    std::vector<std::string> terms;
    for (const auto& [digits, index] :
         {std::pair(&access.rows, "row"), {&access.columns, "({0})"}}) {
      Digit faster;
      for (auto digit = digits->rbegin(); digit != digits->rend(); ++digit) {
        if (digit->stride != 0) {
          std::string term =
              faster.size == 1 ? index : str("over({}, {})", index, size_text(faster));
          if (digit + 1 != digits->rend()) term = str("modulo({}, {})", term, size_text(*digit));
          terms.push_back(digit->stride == 1 ? term : str("{} * {}", term, number(digit->stride)));
        }
        faster = {faster.size * digit->size, 0, faster.is_fixed && digit->is_fixed};
      }
    }
    return terms.empty() ? "0" : join(terms, " + ");
  }
  std::string size_text(const Digit& digit) {
    return digit.is_fixed ? str("{}", digit.size) : number(digit.size);
  }

  void print_rehearsal() {
    std::string has_history;
    for (const Step& step : tape_.steps) {
      if (step.kind == Step::Kind::scale) has_history += str(" && v{} != 0", step.operands[1]);
    }
    result_.rehearses = result_.numbers.size();
    line("if ({} != 0{}) return;", number(0), has_history);
  }

  std::string term_text(size_t sum) const {
    return str("s{0} = {1}(s{0}, v{2});", sum, function_of(tape_.sums[sum].rule),
               tape_.sums[sum].step);
  }

  void print_row() {
    const int last = std::ranges::max(tape_.steps, {}, &Step::phase).phase;
    if (counts_rows()) line("const float share = is_live ? 1.0F / float(++seen) : 0;");
    if (grid_.held > 0) {
      for (const size_t n : steps_where(is_in_chunks))
        line("Chunk<{}> c{}[kHeld];", stored_type(tape_.steps[n].dtype), n);
      open("EACH_HELD_CHUNK");
      for (const size_t n : steps_where(is_in_chunks)) line("c{}[k] = {};", n, chunk_text(n));
      close();
    }
    for (int phase = 0; phase <= last; ++phase) {
      compute([&](const Step& step) {
        return step.level == Level::row && step.phase == phase && step.kind != Step::Kind::reduce;
      });
      if (phase < last) print_reductions(phase + 1);
    }
    print_element_results();
    print_row_results();
  }

  void print_reductions(int phase) {
    const std::vector<size_t> reductions = steps_where(
        [&](const Step& step) { return step.kind == Step::Kind::reduce && step.phase == phase; });
    std::vector<size_t> terms;
    for (const size_t n : reductions) {
      line("float v{} = {};", n, combination(tape_.steps[n].scalar).second);
      terms.push_back(tape_.steps[n].operands[0]);
    }
    open_chunks(terms);
    open_elements(terms);
    for (const size_t n : reductions) {
      line("if (i < count) v{0} = {1}(v{0}, v{2});", n, combination(tape_.steps[n].scalar).first,
           tape_.steps[n].operands[0]);
    }
    close();
    close();
    for (const size_t n : reductions)
      line("v{0} = COMBINED(kTeam, {1}, v{0});", n, combination(tape_.steps[n].scalar).first);
  }

  // A chunk is loaded in full before any of it is stored, so a result may replace an operand.
  void print_element_results() {
    std::vector<size_t> stores;
    std::vector<size_t> wanted;
    for (size_t n = 0; n < tape_.stores.size(); ++n) {
      if (moves(tape_.stores[n].access.columns))
        wanted.push_back(tape_.stores[stores.emplace_back(n)].step);
    }
    for (const Tape::Sum& sum : tape_.sums) {
      if (sum.kind != Tape::Sum::Kind::of_rows) wanted.push_back(sum.step);
    }
    if (wanted.empty()) return;
    open_chunks(wanted);
    for (const size_t n : stores)
      line("Chunk<{}> y{};", stored_type(tape_.stores[n].value->dtype()), n);
    open_elements(wanted);
    for (const size_t n : stores) line("put(y{}.at[i], v{});", n, tape_.stores[n].step);
    for (size_t n = 0; n < tape_.sums.size(); ++n) {
      const Tape::Sum& sum = tape_.sums[n];
      if (has_moments(n)) {
        line("take_moments(s{0}[k][i], q{0}[k][i], v{1}, share);", n, sum.step);
      } else if (sum.kind == Tape::Sum::Kind::of_columns) {
        line("s{}[k][i] += v{};", n, sum.step);
      } else if (sum.kind == Tape::Sum::Kind::of_elements) {
        line("if (i < count) {}", term_text(n));
      }
    }
    close();
    for (const size_t n : stores) {
      const Operand& to = targets_[n];
      if (to.lie == Lie::dense) {
        line("store({} + {}, y{}, count);", to.memory, to.at("column"), n);
      } else {
        line("EACH(i, kWidth) if (i < count) {}[{}] = y{}.at[i];", to.memory, to.at("column + i"),
             n);
      }
    }
    close();
  }

  void print_row_results() {
    const char* const once = "if (is_live && at.strip == 0 && at.lane == 0)";
    for (size_t n = 0; n < tape_.stores.size(); ++n) {
      if (!moves(tape_.stores[n].access.columns))
        line("{} put({}[{}], v{});", once, targets_[n].memory, targets_[n].at("0"),
             tape_.stores[n].step);
    }
    for (size_t n = 0; n < tape_.sums.size(); ++n) {
      if (tape_.sums[n].kind == Tape::Sum::Kind::of_rows) line("{} {}", once, term_text(n));
    }
  }

  void open_chunks(const std::vector<size_t>& wanted) {
    open(grid_.held > 0 ? "EACH_HELD_CHUNK" : "EACH_CHUNK");
    for (const size_t n : grid_.held > 0 ? std::vector<size_t>() : elements_behind(wanted)) {
      if (is_in_chunks(tape_.steps[n]))
        line("const Chunk<{}> c{}[] = {{{}}};", stored_type(tape_.steps[n].dtype), n,
             chunk_text(n));
    }
  }
  void open_elements(const std::vector<size_t>& wanted) {
    open("EACH(i, kWidth)");
    for (const size_t n : elements_behind(wanted)) define(n);
  }

  std::vector<size_t> elements_behind(const std::vector<size_t>& wanted) const {
    std::vector<bool> is_needed(tape_.steps.size());
    for (const size_t n : wanted) is_needed[n] = true;
    std::vector<size_t> found;
    for (size_t n = tape_.steps.size(); n-- > 0;) {
      if (!is_needed[n] || tape_.steps[n].level != Level::element) continue;
      found.push_back(n);
      for (const size_t operand : tape_.steps[n].operands) is_needed[operand] = true;
    }
    std::ranges::reverse(found);
    return found;
  }

  std::string chunk_text(size_t n) const {
    const Operand& x = operands_[n];
    const bool is_drawn = tape_.steps[n].kind == Step::Kind::keeps;
    if (x.lie == Lie::repeated) return str("spread({})", element_text(n, "column"));
    if (x.lie == Lie::dense) {
      if (tape_.steps[n].filter) return filter_text(n, "kWidth", "column");
      return is_drawn ? str("draw({}, {})", x.memory, x.at("column"))
                      : str("load({} + {}, count)", x.memory, x.at("column"));
    }
    return str("gather<{}>(count, [&](int i) {{ return {}; }})", stored_type(tape_.steps[n].dtype),
               element_text(n, "column + i"));
  }
  std::string element_text(size_t n, const std::string& column) const {
    if (tape_.steps[n].filter) return filter_text(n, "1", column) + ".at[0]";
    const Operand& x = operands_[n];
    return tape_.steps[n].kind == Step::Kind::keeps ? str("keeps({}, {})", x.memory, x.at(column))
                                                    : str("{}[{}]", x.memory, x.at(column));
  }

  std::string value_text(size_t n) {
    const Step& step = tape_.steps[n];
    switch (step.kind) {
      case Step::Kind::constant:
        if (is_float(step.dtype)) return str("__uint_as_float({:#x})", step.bits);
        return str("as<{}>({:#x}ULL)", stored_type(step.dtype), static_cast<uint64_t>(step.bits));
      case Step::Kind::length: return "float(columns)";
      case Step::Kind::faultless:
        return str("*static_cast<const unsigned*>({}) == 0", pointer({To::fault}));
      case Step::Kind::position:
        return str("Long({} + {})", operands_[n].memory, operands_[n].at("column + i"));
      case Step::Kind::scale:
        return str("scale_of(v{}, v{}, v{}, v{}, {})", step.operands[0], step.operands[1],
                   step.operands[2], step.operands[3], pointer({To::output, step.value}));
      case Step::Kind::map: return map_text(step);
      default:
        return str("get({})", is_in_chunks(step) ? str("c{}[k].at[i]", n) : element_text(n, "0"));
    }
  }
  static std::string map_text(const Step& step) {
    std::array<std::string, 3> x;
    for (size_t k = 0; k < step.operands.size(); ++k) x.at(k) = str("v{}", step.operands[k]);
    return str("as<{}>({})", stored_type(step.dtype),
               std::vformat(formula(step.scalar), std::make_format_args(x[0], x[1], x[2])));
  }

  template <class Test>
  std::vector<size_t> steps_where(Test test) const {
    std::vector<size_t> found;
    for (size_t n = 0; n < tape_.steps.size(); ++n) {
      if (test(tape_.steps[n])) found.push_back(n);
    }
    return found;
  }
  template <class Test>
  void compute(Test test) {
    for (const size_t n : steps_where(test)) define(n);
  }
  void define(size_t n) { line("const auto v{} = {};", n, value_text(n)); }

  std::string pointer(PrintedKernel::Pointer pointer) {
    result_.pointers.push_back(pointer);
    return str("p.memory[{}]", result_.pointers.size() - 1);
  }
  std::string number(int64_t value) {
    result_.numbers.push_back(value);
    return str("Index(p.number[{}])", result_.numbers.size() - 1);
  }

  template <class... Args>
  void line(std::format_string<const Args&...> format, const Args&... args) {
    result_.body += std::string(2 * depth_, ' ') + std::format(format, args...) + '\n';
  }
  void open(const char* head) {
    line("{} {{", head);
    ++depth_;
  }
  void close() {
    --depth_;
    line("}}");
  }

  const Tape& tape_;
  const Grid& grid_;
  PrintedKernel& result_;
  std::vector<Operand> operands_, targets_;  // By step, and by store.
  bool has_whole_chunks_ = false;
  size_t depth_ = 0;
};

}  // namespace

PrintedKernel::PrintedKernel(const Tape& tape, const Grid& grid) {
  Printer printer(tape, grid, *this);
  printer.print();
  if (numbers.empty()) numbers.push_back(0);  // An array cannot be empty.
  settings =
      str("using Index = {0};\nusing Unsigned = unsigned {0};\n"
          "constexpr int kWidth = {1}, kTeam = {2}, kTeams = {3}, kHeld = {4};\n"
          "constexpr int kPointers = {5}, kNumbers = {6};\n"
          "constexpr bool kHasStrips = {7}, kHasWholeChunks = {8};\n",
          grid.has_long_indices ? "long long" : "int", grid.width, grid.team, grid.teams, grid.held,
          pointers.size(), numbers.size(), grid.has_strips, printer.has_whole_chunks());
}

std::string PrintedKernel::text(size_t parts) const {
  static const std::string kTail = [] {
    std::string terms;
    for (const double term : {SOLDER_NORMAL_TAIL_COEFFICIENTS}) terms += str("{}F, ", term);
    return str("#define TAIL_TERMS {}\n#define TAIL_SLOPE {}F\n", terms, kNormalTailSlope);
  }();
  return str("{}constexpr int kParts = {};\n{}{}{}", settings, parts, kTail, kPrelude, body);
}

Tensor table_of(const Filter& filter) {
  std::vector<int64_t> words = {filter.inner};
  words.resize(1 + 3 * filter.axes.size());
  size_t header = 1;
  for (const FilterAxis& axis : filter.axes) {
    for (const int64_t number : {axis.input, axis.output(), std::ssize(words)})
      words[header++] = number;
    const int64_t taps = std::ssize(words) + std::ssize(axis.starts);
    for (const int64_t start : axis.starts) words.push_back(taps + 2 * start);
    for (const auto& [index, weight] : axis.taps)
      words.insert(words.end(), {index, std::bit_cast<int32_t>(static_cast<float>(weight))});
  }
  if (filter.inner > INT32_MAX) fail("{} channels are too many", filter.inner);
  Tensor table(DType::int32, {std::ssize(words)});
  std::ranges::copy(words, static_cast<int32_t*>(table.mutable_data()));
  return table;
}

}  // namespace solder::cuda
