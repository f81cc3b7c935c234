#pragma once

// OpenAI's Responses API.

#include <set>

#include "server/dialect/reply_writer.h"
#include "server/dialect/response_store.h"

namespace tonic {

// Each takes a request's body, and throws as parse_completion() does. The store outlives the job.
JobSpec parse_response_request(std::string_view body, const ServedModel& model, const Limits& limits,
                               ResponseStore& store);
HttpResponse count_response_tokens(std::string_view body, const ServedModel& model, ResponseStore& store);

// Both throw an ApiError if the store lacks it.
HttpResponse retrieve_response(const std::string& id, ResponseStore& store);
HttpResponse delete_response(const std::string& id, ResponseStore& store);

// What a response needs of its request. The JSON is made ahead, since it may be long, and lacks its brackets.
struct ResponseTerms {
  std::string settings;              // The members that a response repeats.
  std::set<std::string> namespaces;  // The model knows their tools as NAMESPACE.NAME.

  ResponseStore* store = nullptr;  // Null if the response is not to be kept.
  std::string previous_id;
  std::string input;  // As chat messages.
};

// An item of the output has the id KIND_DIGITS_INDEX, where its response's is resp_DIGITS.
std::unique_ptr<ReplyWriter> make_response_writer(const ReplyContext& context,
                                                  std::shared_ptr<const ResponseTerms> terms);

}  // namespace tonic
