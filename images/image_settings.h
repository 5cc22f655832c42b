// What a container image says about running commands in it.
#pragma once

#include "protocol/fields.h"

namespace sandpool::images {

struct ImageSettings {
  protocol::StringMap env;
  std::string cwd;
  std::string user;
  /// Of a Dockerfile's commands that are written as text.
  protocol::Strings shell{"/bin/sh", "-c"};
  protocol::Strings entrypoint;
  protocol::Strings command;
  protocol::Strings health_check;
  /// Only a Dockerfile that builds on it needs these: its ONBUILD instructions.
  protocol::Strings triggers;

  void fields(auto& v) {
    v.required("env", env);
    v.required("cwd", cwd);
    v.required("user", user);
    v.required("entrypoint", entrypoint);
    v.required("command", command);
    v.required("health_check", health_check);
  }
};

}  // namespace sandpool::images
