// A run as tables, and as JSON.
#pragma once

#include "cli/harness.hpp"

namespace fuse8::cli {

using Results = std::vector<Result>;
using Row = std::vector<std::string>;

// The first row is the header, in which a title may have a line break. A row may stop short.
using Table = std::vector<Row>;
std::string as_text(const Table& table);
std::string as_markdown(const Table& table);

// Scores and their means, or with `latency` microseconds; a sweep's worst width and mean; or host times.
std::vector<Table> tables_of(const Results& results, bool latency, bool host);
std::string as_json(const Machine& machine, Formats formats, const Results& results);

// The device and the formats, in a line.
std::string describe(const Machine& machine, Formats formats);
// Over those that passed. NaN if none did.
double geometric_mean(const Results& results);
// Prints why results failed, and returns whether any did.
bool print_failures(const Results& results);

}  // namespace fuse8::cli
