// solder optimize, solder verify.
#include <algorithm>
#include <cctype>
#include <fstream>

#include "report.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"

namespace solder::cli {
namespace {

void report_passes(Console& console, const std::vector<PassReport>& reports) {
  Json& list = console["passes"] = Json::array();
  for (const PassReport& report : reports) {
    Json declined = Json::array();
    for (const auto& [rule, node, reason] : report.declined)
      declined.push_back({{"rule", rule}, {"node", node}, {"reason", reason}});
    list.push_back({{"name", report.pass},
                    {"rewrites", report.rewrites},
                    {"ms", 1e3 * report.seconds},
                    {"declined", declined}});
    if (report.rewrites == 0) continue;
    console.say("  {:<28}{:>6}{:>9.1f} ms", report.pass, report.rewrites, 1e3 * report.seconds);
  }
}

void report_misses(Console& console, const std::vector<NearMiss>& misses, bool explains) {
  Json& list = console["near_misses"] = Json::array();
  for (const auto& [pass, first, others] : misses) {
    list.push_back({{"pass", pass},
                    {"rule", first.rule},
                    {"node", first.node},
                    {"reason", first.reason},
                    {"other_nodes", others}});
    if (!explains) continue;
    console.say("not fused: {} ({} at {}{})", first.reason, first.rule, first.node,
                others.empty() ? "" : str(", and {} more like it", others.size()));
  }
  if (explains && misses.empty()) console.say("no near misses");
  if (!explains && !misses.empty())
    console.say("near misses: {}; --explain lists them", misses.size());
}

void report_fusions(Console& console, const std::map<std::string, size_t>& ops) {
  Json& fused = console["fused"] = Json::object();
  std::vector<std::string> parts;
  for (const auto& [op, count] : ops) {
    fused[op] = count;
    parts.push_back(str("{} {}", count, op));
  }
  console.say("fused: {}", parts.empty() ? "nothing" : join(parts));
}

void report_regions(Console& console, const OptimizeReport& report) {
  if (report.is_rejected || report.regions == 0) return;
  console["verification"]["regions"] = report.regions;
  console["verification"]["regions_verified"] = report.regions_verified;
  console.say("verified on their own: {} of {}", report.regions_verified,
              counted(report.regions, "rewritten region"));
}

void save_reproducer(Console& console, const Culprit& culprit, const Arguments& arguments) {
  if (!culprit.reproducer) {
    if (culprit.stage == Culprit::Stage::rewrite && !arguments.data.empty() &&
        !arguments.repro_inputs)
      console.say("  --repro-inputs lets a reproducer hold values that come from {}",
                  arguments.data);
    return;
  }
  try {
    const std::string path = unused_path(arguments.output, "repro", ".onnx");
    save_model(*culprit.reproducer, path);
    console["culprit"]["reproducer"] = path;
    console.say("  {} ({}) reproduces it, with the same passes", path,
                counted(culprit.reproducer->node_count(), "node"));
  } catch (const Error& error) {
    warn(error.what());
  }
}

const char* way_out(const OptimizeReport& report, const Arguments& arguments) {
  if (report.verdict.kind == Verdict::Kind::unverified)
    return ": a change of precision must be verified, unless --no-verify is given";
  return arguments.precision.value_or("fp32") == "fp32"
             ? ""
             : "; --rtol allows a larger loss of precision";
}

constexpr std::string_view kDumpMark = "# solder --dump: ";

bool is_dump(const std::filesystem::directory_entry& entry) {
  std::string head(kDumpMark.size(), '\0');
  std::error_code none;
  return entry.is_regular_file(none) && std::isdigit(entry.path().filename().native()[0] & 0xff) &&
         std::ifstream(entry.path()).read(head.data(), std::ssize(head)) && head == kDumpMark;
}

/// In place of an earlier run's: a file for the graph as it is now, and one after each pass.
auto dump_into(const std::filesystem::path& folder, const Graph& first) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot create the folder {}: {}", folder.string(), error.message());
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (is_dump(entry)) std::filesystem::remove(entry, error);
  }
  auto dump = [folder, count = 0](std::string pass, const Graph& graph) mutable {
    std::ranges::replace(pass, '/', '_');
    write_file(folder / str("{:02}-{}.txt", count++, pass),
               str("{}{}\n{}", kDumpMark, pass, graph));
  };
  dump("original", first);
  return dump;
}

}  // namespace

Exit optimize_command(const Arguments& arguments) {
  Console console(arguments);
  OptimizeOptions options = options_of(arguments);
  if (!arguments.no_verify) options.device = device_of(arguments);
  const InputSizes sizes = sizes_of(arguments);
  options.output = arguments.output;
  options.reproducer_holds_inputs = arguments.repro_inputs;
  Graph graph = options.source.emplace(arguments.model).load();
  spare_weights(graph, arguments.report);
  if (!sizes.empty()) pin_shapes(graph, sizes);
  prepare(graph, arguments);
  options.inputs = data_of(arguments, graph);
  const size_t nodes_before = all_nodes(graph).size();
  console["ops_before"] = op_counts(graph);
  Json rewrites = Json::array();
  if (!arguments.report.empty()) {
    options.listener.rewritten = [&](const std::string& pass, std::string_view rule,
                                     const Region& region) {
      rewrites.push_back(describe_rewrite(pass, rule, region));
    };
  }
  if (!arguments.dump.empty()) options.listener.after_pass = dump_into(arguments.dump, graph);
  const OptimizeReport report = optimize(graph, options);

  console.say("  {:<26}{:>8}{:>12}", "pass", "rewrites", "time");
  report_passes(console, report.passes);
  report_misses(console, near_misses(report.passes), arguments.explain);
  report_fusions(console, report.fused);
  console["ops_after"] = op_counts(graph);
  console["nodes_before"] = nodes_before;
  const size_t nodes_after = all_nodes(graph).size();
  console["nodes_after"] = nodes_after;
  console.say("nodes: {} -> {}", nodes_before, nodes_after);
  report_verdict(console, report.verdict);
  report_regions(console, report);
  if (report.culprit) {
    report_culprit(console, *report.culprit);
    save_reproducer(console, *report.culprit, arguments);
  }
  if (!arguments.report.empty()) {
    Json facts = console.json();
    facts["rewrites"] = std::move(rewrites);
    write_report(console, arguments, std::move(facts));
  }
  if (report.is_rejected) {
    console.say("{} was not written{}", arguments.output, way_out(report, arguments));
    return console.finish(Exit::differ);
  }
  console.say("wrote {}", arguments.output);
  return console.finish();
}

Exit verify_command(const Arguments& arguments) {
  Console console(arguments);
  const ModelFile first(arguments.model);
  const ModelFile second(arguments.other_model);
  const Graph a = first.load();
  const Graph b = second.load();
  const VerifyOptions options{.inputs = data_of(arguments, a),
                              .sizes = sizes_of(arguments),
                              .seed = arguments.random_seed(),
                              .steps = arguments.verified_steps,
                              .tolerance = Tolerance::of(a, b, arguments.rtol, arguments.atol),
                              .original_file = first,
                              .changed_file = second};
  const Verdict verdict = verify(a, b, device_of(arguments), options);
  if (verdict.kind == Verdict::Kind::unverified)
    fail("cannot verify against {}: {}", arguments.model, verdict.reason);
  report_verdict(console, verdict);
  return console.finish(verdict.kind == Verdict::Kind::agree ? Exit::done : Exit::differ);
}

}  // namespace solder::cli
