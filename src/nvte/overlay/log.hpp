// With FUSE8_LOG=1, counts the calls of each function and prints the counts at exit.
#pragma once

namespace fuse8::nvte {

// `function` must last as long as the process.
void log_call(const char* function, bool served);

}  // namespace fuse8::nvte
