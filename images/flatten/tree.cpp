#include "images/flatten/tree.h"

#include <algorithm>
#include <climits>
#include <filesystem>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::images {
namespace {

[[noreturn]] void refuse(std::string_view path, std::string_view problem) {
  throw Failure(Code::bad_request, cat("the path ", quote(path), " ", problem));
}

std::vector<std::string_view> parts_of(std::string_view path) {
  std::vector<std::string_view> parts = split(path, '/');
  std::erase_if(parts, [](std::string_view part) { return part.empty() || part == "."; });
  return parts;
}

/// Its folder, and its name, which is empty for the root.
std::pair<std::string, std::string_view> divide(std::string_view path) {
  std::vector<std::string_view> parts = parts_of(path);
  if (std::ranges::count(parts, "..") > 0) refuse(path, "has '..' in it, which could lead out of the root");
  if (parts.empty()) return {};
  const std::string_view name = parts.back();
  parts.pop_back();
  return {join(parts, "/"), name};
}

bool is_folder(const Tree::Node& node) { return S_ISDIR(node.inode->mode); }

}  // namespace

Tree::Node* Tree::walk(std::string_view path, bool follow, bool make) {
  std::vector<std::pair<Node*, size_t>> way{{&root_, 0}};  // each with the length of its path
  std::vector<std::string_view> ahead = parts_of(path);
  std::ranges::reverse(ahead);
  for (size_t links = 0; !ahead.empty();) {
    const std::string_view name = ahead.back();
    ahead.pop_back();
    const auto [here, length] = way.back();
    if (!is_folder(*here) && make) refuse(path, "leads through a file");
    if (!is_folder(*here)) return nullptr;
    if (name == "..") {
      if (way.size() > 1) way.pop_back();
      continue;
    }
    const auto found = here->children.find(name);
    if (found == here->children.end() && !make) return nullptr;
    Node& next = found != here->children.end() ? *found->second : make_child(*here, name, way.size() - 1, length);
    if (!S_ISLNK(next.inode->mode) || (ahead.empty() && !follow)) {
      if (make) next.layer = layer_;
      way.emplace_back(&next, length + 1 + name.size());
      continue;
    }
    if (++links > kMostLinks && make) refuse(path, "leads through a loop of links");
    if (links > kMostLinks) return nullptr;
    if (next.inode->data.starts_with('/')) way.resize(1);
    const std::vector<std::string_view> target = parts_of(next.inode->data);
    ahead.insert(ahead.end(), target.rbegin(), target.rend());
  }
  depth_ = way.size() - 1;
  length_ = way.back().second;
  return way.back().first;
}

Tree::Node& Tree::make_child(Node& parent, std::string_view name, size_t depth, size_t length) {
  if (name.size() > NAME_MAX) refuse(name, cat("has a part of more than ", NAME_MAX, " bytes"));
  if (depth >= kDeepest || length + 1 + name.size() > kLongestPath)
    refuse(name, cat("lies more than ", kDeepest, " folders or ", kLongestPath, " bytes deep"));
  if (++made_ > kMostNodes) throw Failure(Code::too_large, cat("there are more than ", kMostNodes, " files"));
  auto& child = parent.children[std::string(name)] = std::make_unique<Node>();
  child->inode = std::make_shared<Inode>();
  return *child;
}

void Tree::attach(std::string_view path, std::shared_ptr<Inode> inode) {
  const auto [folder, name] = divide(path);
  Node& parent = *walk(folder, true, true);
  if (!is_folder(parent)) refuse(path, "leads through a file");
  if (name.empty() && !S_ISDIR(inode->mode)) refuse(path, "would replace the root with a file");
  const auto found = parent.children.find(name);
  Node& node = name.empty()                     ? parent
               : found != parent.children.end() ? *found->second
                                                : make_child(parent, name, depth_, length_);
  if (!S_ISDIR(inode->mode)) node.children.clear();
  node.inode = std::move(inode);
  node.layer = layer_;
}

void Tree::add(std::string_view path, Inode inode) {
  if (S_ISLNK(inode.mode) && (inode.data.empty() || inode.data.size() >= PATH_MAX))
    refuse(path, "is a link whose target is empty or too long");
  attach(path, std::make_shared<Inode>(std::move(inode)));
}

void Tree::link(std::string_view path, std::string_view existing) {
  divide(existing);
  const Node* other = walk(existing, false, false);
  if (other == nullptr || is_folder(*other))
    refuse(path, cat("is a hard link to ", quote(existing), ", which is not a file of the image"));
  attach(path, other->inode);
}

void Tree::prune(Node& folder) const {
  std::erase_if(folder.children, [this](const auto& child) { return child.second->layer < layer_; });
  for (auto& child : folder.children) prune(*child.second);
}

void Tree::hide(std::string_view path) {
  const auto [folder, name] = divide(path);
  Node* parent = walk(folder, true, false);
  if (parent == nullptr) return;
  const auto found = parent->children.find(name);
  if (found == parent->children.end()) return;
  found->second->layer < layer_ ? void(parent->children.erase(found)) : prune(*found->second);
}

void Tree::hide_within(std::string_view folder) {
  divide(folder);
  prune(*walk(folder, true, true));
}

std::string Tree::without_link(std::string path) {
  for (size_t links = 0; links < kMostLinks; ++links) {
    const Inode* there = find(path, false);
    if (there == nullptr || !S_ISLNK(there->mode)) return path;
    path = (std::filesystem::path(path).parent_path() / there->data).lexically_normal();
  }
  refuse(path, "leads through a loop of links");
}

const Inode* Tree::find(std::string_view path, bool follow) {
  const Node* node = walk(path, follow, false);
  return node != nullptr ? node->inode.get() : nullptr;
}

}  // namespace sandpool::images
