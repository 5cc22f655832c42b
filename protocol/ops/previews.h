// The ops that give a sandbox's port a URL, and those with which the gateway serves it.
#pragma once

#include "protocol/ops/interaction.h"

namespace sandpool::protocol {

struct AddPreview {
  uint64_t port = 0;
  std::optional<Millis> ttl;
  bool is_public = false;
  void fields(auto& v) {
    v.required("port", port);
    v.optional("ttl_ms", ttl);
    v.optional("public", is_public);
  }
};

/// As its sandbox keeps it.
struct Preview {
  std::string preview;  ///< The first label of its host name.
  uint64_t port = 0;
  std::optional<std::string> token;  ///< None if it is public.
  uint64_t expires_ms = 0;           ///< Since 1970.
  void fields(auto& v) {
    v.required("preview", preview);
    v.required("port", port);
    v.nullable("token", token);
    v.required("expires_ms", expires_ms);
  }
};

struct PreviewInfo : Preview {
  std::string url;
  void fields(auto& v) {
    Preview::fields(v);
    v.required("url", url);
  }
};

struct PreviewList {
  std::vector<PreviewInfo> previews;
  void fields(auto& v) { v.required("previews", previews); }
};

struct RevokePreviews {
  std::optional<std::string> preview;
  std::optional<uint64_t> port;
  void fields(auto& v) {
    v.optional("preview", preview);
    v.optional("port", port);
  }
};

struct ServePreviews {
  std::string url;
  void fields(auto& v) { v.required("url", url); }
};

struct VisitPreview {
  std::string preview;
  std::optional<std::string> token;
  void fields(auto& v) {
    v.required("preview", preview);
    v.optional("token", token);
  }
};

struct ConnectPreview : VisitPreview {
  std::optional<uint64_t> window;
  void fields(auto& v) {
    VisitPreview::fields(v);
    v.optional("window", window);
  }
};

struct FindTenant {
  std::string id;
  void fields(auto& v) { v.required("of", id); }
};

struct FoundTenant {
  std::string tenant;
  void fields(auto& v) { v.required("tenant", tenant); }
};

// clang-format off
using PreviewOps = OpTable<
    Op<"add_preview", InSandbox<AddPreview>, PreviewInfo>,
    Op<"list_previews", InSandbox<Empty>, PreviewList, kAlwaysTaken>,
    Op<"revoke_previews", InSandbox<RevokePreviews>, Empty, kAlwaysTaken>,
    Op<"serve_previews", ServePreviews, Empty, kRoutine | kNotInSdk>,
    Op<"find_tenant", FindTenant, FoundTenant, kRoutine | kNotInSdk>,
    Op<"check_preview", VisitPreview, Preview, kRoutine | kNotInSdk>,
    Op<"connect_preview", ConnectPreview, Carried, kInGuest | kRoutine | kNotInSdk>>;
// clang-format on

}  // namespace sandpool::protocol
