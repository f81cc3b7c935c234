#pragma once

// An emulated stream does its work at once, unless it is part of a capture.

#include <functional>
#include <memory>
#include <utility>
#include <vector>

struct EmulatedGraph {
  int number = 0;  // Of the captures that its stream has begun.
  std::vector<std::function<void()>> nodes;
};

struct EmulatedStream {
  int captures = 0;

  // The graph is the caller's once the capture ends, which also ends it for the streams that have joined it.
  std::shared_ptr<EmulatedGraph*> capture = std::make_shared<EmulatedGraph*>();

  EmulatedGraph* graph() const { return *capture; }

  void enqueue(std::function<void()> work) const {
    graph() != nullptr ? graph()->nodes.push_back(std::move(work)) : work();
  }
};
