#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/dialect/reply_writer.h"

namespace tonic {

// The JSON of an object or a list without its brackets, which lets long texts be joined and not parsed.
std::string inside_of(const Json& value);

// The Responses and Messages APIs both give their one choice as a series of blocks, which a stream opens,
// extends and closes in turn. This finds the blocks, and a subclass words them.
class BlockWriter : public ReplyWriter {
 public:
  void add_whole(std::span<const Choice> choices, const Usage& usage) final;
  void add_event(const Event& event) final;
  std::string last_events(const Usage& usage) final;
  std::string error_events(const ApiError& error) final;
  int64_t held_bytes() const override { return held_bytes_; }

 protected:
  enum class Kind : uint8_t { reasoning, text, call };

  struct Block {
    Kind kind;
    std::string text;  // A call's is its arguments.
    std::string name;
    std::string call_id;
  };

  explicit BlockWriter(const ReplyContext& context) : context_(context) {}

  // The JSON of the finished reply.
  virtual std::string whole() = 0;

  // For a stream alone. The three in the middle are about the last block.
  virtual void on_begin() = 0;
  virtual void on_open() = 0;
  virtual void on_text(const std::string& piece) = 0;
  virtual void on_close() = 0;
  virtual void on_end() = 0;
  virtual void on_error(const ApiError& error) = 0;

  // Adds an event to the stream. `members` are those of its JSON that follow its type.
  void emit(std::string_view type, std::string_view members);

  const ReplyContext& context() const { return context_; }
  const std::vector<Block>& blocks() const { return blocks_; }  // A finished reply has at least one.
  const Usage& usage() const { return usage_; }
  const Outcome& outcome() const { return outcome_; }

 private:
  void take(const Delta& delta);
  void add_text(Kind kind, const std::string& piece);
  void open(Block block);
  void extend(const std::string& piece);

  ReplyContext context_;
  std::vector<Block> blocks_;
  Usage usage_;
  Outcome outcome_;
  std::string events_;
  int64_t held_bytes_ = 0;
  bool has_begun_ = false;
};

}  // namespace tonic
