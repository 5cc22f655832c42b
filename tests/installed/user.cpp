// Prints a file of the folder that it is given, from a sandbox.
#include <sandpool/client.h>
#include <sandpool/forward.h>
#include <sandpool/workspace.h>

#include <cstdio>

int main(int /*argc*/, char** argv) {
  try {
    sandpool::Client client;
    sandpool::protocol::Run command;
    command.workspace = sandpool::send_workspace(client, argv[1]);
    command.argv = {"cat", "answer"};
    std::fputs(client.run(command).out.data.c_str(), stdout);
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
    return 1;
  }
}
