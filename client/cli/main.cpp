// sandpool: the command line.
#include "client/cli/parsing/parser.h"

int main(int argc, char** argv) {
  sandpool::fill_standard_fds();
  try {
    return sandpool::cli::Parser().run({argv + 1, argv + argc});
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "sandpool: %s\n", exception.what());
    return sandpool::cli::kFailureExit;
  }
}
