#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>

#include "cli/commands.hpp"
#include "cli/gemms.hpp"
#include "cli/targets.hpp"
#include "plan/inspect.hpp"

namespace fuse8::cli {
namespace {

// Launch choices to try in place of the library's own.
using Setting = std::vector<std::pair<std::string, int>>;

// Every combination of the values in words like "knob=1,2,4". No words give one empty setting.
std::vector<Setting> parse_sweeps(const std::vector<std::string>& words) {
  std::vector<Setting> settings(1);
  for (const std::string& word : words) {
    const std::string name = word.substr(0, word.find('='));
    const std::vector<int64_t> values =
        parse_integers(word.substr(std::min(name.size() + 1, word.size())), ',');
    if (const auto names = detail::knob_names(); std::ranges::count(names, name) == 0)
      throw std::invalid_argument(
          fmt::format("there is no knob '{}'; the knobs are {}", name, fmt::join(names, " ")));
    if (values.empty() || !std::ranges::all_of(values, std::in_range<int, int64_t>) ||
        std::ranges::count(settings[0], name, &Setting::value_type::first) > 0)
      throw std::invalid_argument(
          fmt::format("'{}' is no sweep: give KNOB=V1,V2,..., once for each knob", word));
    for (const Setting& setting : std::exchange(settings, {})) {
      for (const int64_t value : std::set(values.begin(), values.end()))
        settings.emplace_back(setting).emplace_back(name, value);
    }
  }
  return settings;
}

std::vector<Cell> cells_of(const BenchOptions& options, Device device, Formats formats) {
  const std::vector<const Case*> cases = select_cases(options.cases);
  std::vector<std::string> shapes = options.shapes;
  if (shapes.empty() && options.host) shapes = {"512x256"};  // The fewest rows that make 32 tensors.
  if (shapes.empty() && !device.is_cuda()) shapes = {"1024x1024", "515x1001"};
  if (shapes.empty() && options.widths.empty() && options.check) return checked_cells(cases, formats);
  std::vector<Cell> cells;
  for (const Case* c : cases) {
    for (const int64_t width : parse_widths(options.widths))
      cells.push_back({c, shape_of_width(*c, width, formats), true});
    if (!options.widths.empty()) continue;
    for (const Shape shape : parse_shapes(shapes, *c)) cells.push_back({c, shape});
  }
  return cells;
}

std::vector<Provider> peers_of(const BenchOptions& options, const Machine& machine) {
  std::vector<Provider> peers;
  if (options.cudnn) peers.push_back(native_provider(machine, Backend::Cudnn));
  for (const std::string& library : options.peers) {
    peers.push_back(nvte_provider(machine, library, ""));
    if (!options.preload.empty()) peers.push_back(nvte_provider(machine, library, options.preload));
  }
  for (const Provider& peer : peers) {
    if (std::ranges::count(peers, peer.name, &Provider::name) > 1)
      throw std::invalid_argument(
          fmt::format("two peers are called {}: link one to another name", peer.name));
  }
  return peers;
}

// Calls `work` under the setting, and returns its name.
std::string under(const Setting& setting, const Work& work) {
  for (const auto& [knob, value] : setting) detail::set_knob(knob, value);
  work();
  std::string name;
  for (const auto& [knob, value] : setting) {
    detail::set_knob(knob, -1);
    name += fmt::format("{}{}={}", name.empty() ? "" : " ", knob, value);
  }
  return name;
}

int run_gemms(Machine& machine, const BenchOptions& options) {
  bool is_met = true;
  for (const Setting& setting : parse_sweeps(options.sweeps)) {
    const std::string name = under(setting, [&] { is_met = measure_gemms(machine, options.check); });
    if (!name.empty()) fmt::print("with {}\n\n", name);
  }
  return is_met ? EXIT_SUCCESS : EXIT_FAILURE;
}

Result measure_with(const Setting& setting, Harness& harness, const Provider& own) {
  Result result;
  result.setting = under(setting, [&] { result = harness.measure(own); });
  // A sweep may ask for the impossible. The library's own choices must always work.
  if (!result.passed() && setting.empty()) result.status = Status::Failed;
  return result;
}

// An empty text clears the line.
void show_progress(const std::string& text) {
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K{}", text);
}

void write_file(const std::string& path, const std::string& text, std::ios::openmode mode = std::ios::trunc) {
  if (!path.empty() && !(std::ofstream(path, mode) << text << std::flush))
    throw std::runtime_error(fmt::format("cannot write {}", path));
}

}  // namespace

int run_bench(const BenchOptions& options) {
  const std::unique_ptr<Machine> machine = open_machine(options.device);
  if (options.gemms) return run_gemms(*machine, options);
  const Formats formats{parse_dtype(options.input), parse_dtype(options.output)};
  const std::vector<Cell> cells = cells_of(options, machine->device, formats);
  const std::vector<Setting> settings = parse_sweeps(options.sweeps);
  const Provider own = native_provider(*machine, Backend::Automatic);
  const std::vector<Provider> peers = peers_of(options, *machine);
  // Appending nothing shows whether a path can be written, and keeps what it holds.
  for (const std::string& path : {options.json, options.markdown}) write_file(path, "", std::ios::app);

  Harness harness(*machine, formats, options.host);
  Results results;
  std::string fault;  // What was measured before one is still worth reporting.
  for (std::size_t k = 0; k < cells.size() && fault.empty(); ++k) {
    const Case& c = *cells[k].test;
    show_progress(fmt::format("[{}/{}] {} {}", k + 1, cells.size(), c.name, name_of(cells[k].shape)));
    try {
      harness.load(cells[k]);
      for (const Setting& setting : settings) results.push_back(measure_with(setting, harness, own));
      for (const Provider& peer : peers) {
        if (c.group != "model" && (c.is_norm() || !peer.norms_only)) results.push_back(harness.measure(peer));
      }
    } catch (const std::exception& error) {
      fault = fmt::format("stopped at {} {}: {}", c.name, name_of(cells[k].shape), error.what());
    }
  }
  show_progress("");
  if (results.empty()) throw std::runtime_error(fault);

  std::string text = describe(*machine, formats) + '\n', markdown = text;
  for (const Table& table : tables_of(results, options.latency, options.host)) {
    text += '\n' + as_text(table);
    markdown += '\n' + as_markdown(table);
  }
  fmt::print("{}", text);
  std::fflush(stdout);
  write_file(options.json, as_json(*machine, formats, results));
  write_file(options.markdown, markdown);
  const bool correct = !print_failures(results);
  if (!fault.empty()) throw std::runtime_error(fault);
  return (!options.check || meets_targets(results, formats)) && correct ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace fuse8::cli
