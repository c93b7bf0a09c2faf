#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <utility>

#include "cli/commands.hpp"
#include "cli/harness.hpp"
#include "cli/json.hpp"
#include "cli/summary.hpp"
#include "cli/sweep.hpp"
#include "cli/targets.hpp"

namespace fuse8::cli {
namespace {

struct Cell {
  const Case* test = nullptr;
  Shape shape{};
};

using Providers = std::vector<std::unique_ptr<Provider>>;

std::vector<Shape> shapes_of(const Case& c, const BenchOptions& options, Device device) {
  if (!options.shapes.empty()) return parse_shapes(options.shapes);
  if (options.host) return parse_shapes({"512x256"});  // The fewest rows that make 32 tensors.
  if (device.is_cuda() && group_of(c) == Group::Model) return model_shapes(c);
  return device.is_cuda() ? parse_shapes({"all"}) : std::vector<Shape>{Shape{1024, 1024}, Shape{515, 1001}};
}

std::vector<Cell> cells_of(const BenchOptions& options, const Run& run) {
  std::vector<Cell> cells;
  for (const Case* c : select_cases(options.cases.empty() ? std::vector<std::string>{"*"} : options.cases)) {
    if (run.width_sweep) {
      for (const std::int64_t width : parse_widths(options.widths)) {
        cells.push_back({c, shape_of_width(*c, width, run.formats)});
      }
    } else {
      for (const Shape shape : shapes_of(*c, options, run.machine.device)) cells.push_back({c, shape});
    }
  }
  return cells;
}

Providers peers_of(const BenchOptions& options, const Machine& machine) {
  Providers peers;
  const auto add = [&](std::unique_ptr<Provider> peer) {
    for (const auto& other : peers) {
      if (other->name() == peer->name()) {
        throw std::invalid_argument(
            fmt::format("two peers are called {}: link one to another name", peer->name()));
      }
    }
    peers.push_back(std::move(peer));
  };
  if (options.cudnn) add(make_native_provider(machine, Backend::Cudnn));
  for (const std::string& library : options.peers) {
    add(make_nvte_provider(machine, library, ""));
    if (!options.preload.empty()) add(make_nvte_provider(machine, library, options.preload));
  }
  return peers;
}

// An empty text clears the line.
void show_progress(const std::string& text) {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K{}", text);
}

void measure_cells(Run& run, Harness& harness, const std::vector<Cell>& cells, Provider& own,
                   const std::vector<Setting>& settings, const Providers& peers) {
  std::size_t started = 0;
  for (const Cell& cell : cells) {
    const std::string name = fmt::format("{} {}", cell.test->name, name_of(cell.shape));
    show_progress(fmt::format("[{}/{}] {}", ++started, cells.size(), name));
    try {
      harness.load(*cell.test, cell.shape);
      for (const Setting& setting : settings) {
        set_knobs(setting);
        Result& result = run.results.emplace_back(harness.measure(own));
        restore_knobs(setting);
        result.setting = name_of(setting);
        // A sweep may ask for the impossible. The library's own choices must always work.
        if (!result.passed() && setting.empty()) result.status = Status::Failed;
      }
      for (const auto& peer : peers) {
        if (group_of(*cell.test) != Group::Model && peer->competes_in(*cell.test))
          run.results.emplace_back(harness.measure(*peer)).peer = true;
      }
    } catch (const std::exception& error) {
      throw std::runtime_error(fmt::format("stopped at {}: {}", name, error.what()));
    }
  }
}

// Appending nothing shows whether a path can be written, and keeps what it holds.
void write_file(const std::string& path, const std::string& text, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << text << std::flush;
  if (!file) throw std::runtime_error(fmt::format("cannot write {}", path));
}

std::vector<Table> tables_of(const Run& run, const BenchOptions& options) {
  if (options.host) return {host_table(run)};
  if (run.width_sweep) return {width_table(run)};
  if (options.latency) return {cell_table(run, true)};
  return {cell_table(run, false), mean_table(run)};
}

void report(const Run& run, const BenchOptions& options) {
  std::string text = describe(run) + '\n';
  std::string markdown = text;
  for (const Table& table : tables_of(run, options)) {
    text += fmt::format("\n{}", as_text(table));
    markdown += fmt::format("\n{}", as_markdown(table));
  }
  fmt::print("{}", text);
  std::fflush(stdout);
  if (!options.json.empty()) write_file(options.json, as_json(run), std::ios::trunc);
  if (!options.markdown.empty()) write_file(options.markdown, markdown, std::ios::trunc);
}

bool meets_targets(const Run& run) {
  const Verdict verdict = check_targets(run);
  if (verdict.targets == 0) throw std::runtime_error("--check: none of these cases and shapes has a target");
  fmt::print("\nmissed {} of {} targets\n", verdict.misses.size(), verdict.targets);
  for (const std::string& miss : verdict.misses) fmt::print("  {}\n", miss);
  return verdict.misses.empty();
}

}  // namespace

int run_bench(const BenchOptions& options) {
  const std::unique_ptr<Machine> machine = open_machine(options.device);
  Run run{.machine = machine->info(),
          .formats = {parse_dtype(options.input), parse_dtype(options.output)},
          .width_sweep = !options.widths.empty()};
  const std::vector<Cell> cells = cells_of(options, run);
  const std::vector<Setting> settings = parse_sweeps(options.sweeps);
  const std::unique_ptr<Provider> own = make_native_provider(*machine, Backend::Automatic);
  const Providers peers = peers_of(options, *machine);
  for (const std::string* path : {&options.json, &options.markdown}) {
    if (!path->empty()) write_file(*path, "", std::ios::app);
  }

  Harness harness(*machine, run.formats, options.host ? Timing::Host : Timing::Device);
  // What was measured before a device fault is still worth reporting.
  std::string fault;
  try {
    measure_cells(run, harness, cells, *own, settings, peers);
  } catch (const std::runtime_error& error) {
    fault = error.what();
  }
  show_progress("");

  if (!run.results.empty()) report(run, options);
  const bool correct = print_failures(run) == 0;
  if (!fault.empty()) throw std::runtime_error(fault);
  const bool fast = !options.check || meets_targets(run);
  return correct && fast ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace fuse8::cli
