#include "server/api/api.h"

#include <atomic>
#include <cstring>
#include <future>
#include <queue>
#include <sstream>
#include <thread>

#include <nlohmann/json.hpp>

#include "server/client.h"
#include "support/expect_error.h"
#include "text/bpe_trainer.h"

namespace tonic {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;
using namespace std::chrono_literals;

// Follows a prompt of one token with the same tokens over and over. It runs one sequence at a time, so a
// request that is never cancelled blocks the next for hours. Its steps overlap, as a GPU's do.
class ScriptedRunner final : public Runner {
 public:
  static constexpr int32_t kExhaustingToken = 298;  // As a prompt.

  explicit ScriptedRunner(std::vector<int32_t> script) : script_(std::move(script)) {}

  const Limits& limits() const override { return limits_; }
  void wait_for_work() const { working_.wait(false); }

  void start(const Step& step) override {
    require(!script_.empty(), "the device is lost");
    if (!step.is_ahead) unfinished_ = {};
    if (step.pieces.front().tokens.front() == kExhaustingToken) throw std::bad_alloc();
    working_ = true;
    working_.notify_all();
    std::this_thread::sleep_for(1ms);
    std::vector<Token>& tokens = unfinished_.emplace();
    for (const SamplingControls& controls : step.controls) {
      tokens.push_back({script_[(controls.position - 1) % script_.size()], -1});
    }
  }

  StepOutputs finish() override {
    std::vector<Token> tokens = std::move(unfinished_.front());
    unfinished_.pop();
    return {tokens};
  }

 private:
  Limits limits_{.vocabulary = 300,
                 .context = 1 << 24,
                 .pages = 1 << 20,
                 .sequences = 1,
                 .step_tokens = 64,
                 .step_outputs = 64,
                 .overlaps_steps = true};
  std::vector<int32_t> script_;
  std::queue<std::vector<Token>> unfinished_;
  std::atomic<bool> working_ = false;
};

// A token for each byte.
const Tokenizer& byte_tokenizer() {
  static const Tokenizer tokenizer = train_bpe({}, kMinTrainedVocab);
  return tokenizer;
}

std::string post(std::string_view body, std::string_view version = "1.0") {
  return fmt::format("POST /v1/completions HTTP/{}\r\nContent-Length: {}\r\n\r\n{}", version, body.size(),
                     body);
}

class TestServer {
 public:
  explicit TestServer(std::vector<int32_t> script, const HttpLimits& limits = {},
                      const ApiOptions& options = {}, const std::string& name = "scripted")
      : runner_(std::move(script)),
        server_("localhost", 0, limits),
        port_(server_.port()),
        model_(name, byte_tokenizer(), {*byte_tokenizer().eos_id()}),
        api_(server_, runner_, model_, options),
        running_(std::async(std::launch::async, [this] { server_.run(api_); })) {}
  ~TestServer() { server_.stop(); }

  int port() const { return port_; }
  const ScriptedRunner& runner() const { return runner_; }

  // Returns once the server has begun to.
  void drain() {
    server_.drain();
    const auto begun = std::make_shared<std::promise<void>>();
    std::future<void> news = begun->get_future();
    server_.post([begun] { begun->set_value(); });
    news.wait();
  }

  void wait() { running_.get(); }

  std::string exchange(std::string_view request) const {
    Client client(port_);
    client.send(request);
    return client.read_to_end();
  }

  // The text and the finish reason, which must be the same streamed and not.
  std::pair<std::string, std::string> complete(std::string_view settings) const {
    const auto body_of = [&](bool stream) {
      const std::string reply =
          exchange(post(fmt::format(R"({{"prompt": "?", "stream": {}, {}}})", stream, settings)));
      EXPECT_THAT(reply, StartsWith("HTTP/1.1 200"));
      return reply.substr(reply.find("\r\n\r\n") + 4);
    };
    const Json whole = parse_json(body_of(false), "the reply")["choices"][0];

    std::string text;
    Json finish;
    std::istringstream events(body_of(true));
    for (std::string line; std::getline(events, line) && line != "data: [DONE]"; events.ignore()) {
      EXPECT_TRUE(finish.is_null()) << "an event after the end";
      const Json choice = parse_json(line.substr(std::strlen("data: ")), "an event")["choices"][0];
      text += choice["text"].get<std::string>();
      finish = choice["finish_reason"];
    }
    EXPECT_EQ(whole["text"], text);
    EXPECT_EQ(whole["finish_reason"], finish);
    return {text, finish};
  }

 private:
  ScriptedRunner runner_;
  HttpServer server_;
  int port_;
  ServedModel model_;
  Api api_;
  std::future<void> running_;
};

std::vector<int32_t> script(std::string_view text) { return byte_tokenizer().encode(text); }

std::pair<std::string, std::string> ending(const char* text, const char* reason) { return {text, reason}; }

constexpr std::string_view kEndlessStream = R"({"prompt": "?", "max_tokens": 16000000, "stream": true})";

TEST(Api, ACharacterSplitAcrossTokensStaysWhole) {
  const TestServer server(script("a🌊b"));
  EXPECT_EQ(server.complete(R"("max_tokens": 6)"), ending("a🌊b", "length"));
  EXPECT_EQ(server.complete(R"("max_tokens": 3)"), ending("a\uFFFD", "length"));
}

TEST(Api, AStopStringEndsTheReplyAndTheWork) {
  const TestServer server(script("go HAT, go HALT now"));
  EXPECT_EQ(server.complete(R"("max_tokens": 16000000, "stop": "HALT")"), ending("go HAT, go ", "stop"));
  EXPECT_EQ(server.complete(R"("max_tokens": 14, "stop": ["HALT"])"), ending("go HAT, go HAL", "length"));
}

TEST(Api, TheEndOfTextEndsTheReplyUnlessIgnored) {
  const TestServer server(script("ab<|endoftext|>"));
  EXPECT_EQ(server.complete(R"("max_tokens": 5)"), ending("ab", "stop"));
  EXPECT_EQ(server.complete(R"("max_tokens": 5, "ignore_eos": true)"), ending("abab", "length"));
}

TEST(Api, AnIdThatTheTokenizerLacksHasNoText) {
  const TestServer server({299, script("x")[0]});
  EXPECT_EQ(server.complete(R"("max_tokens": 2, "logprobs": 0)"), ending("x", "length"));
  EXPECT_THAT(server.exchange(post(R"({"prompt": [299], "max_tokens": 1})")), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(server.exchange(post(R"({"prompt": [300]})")),
              AllOf(StartsWith("HTTP/1.1 400"), HasSubstr("0 to 299")));
}

TEST(Api, AStreamThatIsDroppedIsCancelledAndLeavesNothingBehind) {
  const TestServer server(script("HAL"));
  {
    Client client(server.port());
    client.send(
        post(R"({"prompt": "?", "n": 3, "max_tokens": 16000000, "stop": "HALT", "stream": true})", "1.1"));
    client.read_until("data: ");
  }
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("HA", "length"));
}

TEST(Api, AnUnstreamedRequestIsCancelledWhenItsClientLeaves) {
  const TestServer server(script("a"));
  {
    const Client client(server.port());
    client.send(post(R"({"prompt": "?", "max_tokens": 16000000})"));
    server.runner().wait_for_work();
  }
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("aa", "length"));
}

TEST(Api, AFullQueueRefusesAtOnce) {
  const TestServer server(script("a"), {}, {.queue = {.choices = 2}, .max_unparsed_bytes = 100});
  EXPECT_THAT(server.exchange(post(std::string(101, ' '))), StartsWith("HTTP/1.1 503"));
  Client first(server.port());
  first.send(post(kEndlessStream));
  first.read_until("data: ");
  EXPECT_THAT(server.exchange(post(R"({"prompt": "?", "n": 2})")), StartsWith("HTTP/1.1 503"));
  EXPECT_THAT(server.exchange(post(R"({"prompt": "?", "n": 3})")), StartsWith("HTTP/1.1 400"));
}

TEST(Api, GrammarsShareABudget) {
  const TestServer server(script("a"), {}, {.queue = {.grammar_bytes = 1}});
  const std::string guided = post(R"({"prompt": "?", "max_tokens": 1, "guided_regex": "a+"})");
  {
    Client first(server.port());
    first.send(post(R"({"prompt": "?", "max_tokens": 16000000, "stream": true, "guided_regex": "a+"})"));
    first.read_until("data: ");
    EXPECT_THAT(server.exchange(guided), StartsWith("HTTP/1.1 503"));
  }
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("aa", "length"));  // So the first has ended.
  EXPECT_THAT(server.exchange(guided), StartsWith("HTTP/1.1 200"));
}

TEST(Api, AClientThatStopsReadingIsCancelled) {
  const std::string name_in_each_event(8000, 'x');  // Soon fills the socket.
  const TestServer server(script("a"), {.patience = 500ms}, {}, name_in_each_event);
  Client stalled(server.port());
  stalled.send(post(kEndlessStream));
  stalled.read_until("data: ");
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("aa", "length"));
}

TEST(Api, TheEngineOutlivesAFailedAllocation) {
  const TestServer server(script("a"));
  EXPECT_THAT(server.exchange(post(R"({"prompt": [298]})")),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("out of memory")));
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("aa", "length"));
}

TEST(Api, HeldTokensShareABudget) {
  const TestServer server(script("a"), {}, {.queue = {.token_bytes = 4000}});
  EXPECT_THAT(server.exchange(post(R"({"prompt": "?", "logprobs": 0, "max_tokens": 100})")),
              AllOf(StartsWith("HTTP/1.1 503"), HasSubstr("stream it")));
  EXPECT_THAT(server.exchange(post(R"({"prompt": "Name a river.", "n": 128})")), StartsWith("HTTP/1.1 400"));
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("aa", "length"));
}

TEST(Api, AFailedEngineStopsTheServer) {
  TestServer server({});
  const Client client(server.port());
  client.send(post(kEndlessStream));
  EXPECT_ERROR(server.wait(), "the device is lost");
}

TEST(Api, StopsWithStreamsOpen) {
  auto server = std::make_unique<TestServer>(script("a"));
  Client client(server->port());
  client.send(post(kEndlessStream, "1.1"));
  client.read_until("data: ");
  server.reset();
  EXPECT_THAT(client.read_to_end(), Not(HasSubstr("[DONE]")));
}

TEST(Api, DrainingFinishesWhatIsUnderWayAndTakesNothingNew) {
  TestServer server(script("a"));
  Client idle(server.port());
  Client arriving(server.port());
  const std::string body = R"({"prompt": "?", "max_tokens": 50, "stream": true})";
  arriving.send(fmt::format(
      "POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", body.size()));
  arriving.read_until("100 Continue");

  server.drain();
  idle.send("GET /health HTTP/1.1\r\n\r\n");
  EXPECT_THAT(idle.read_until("}"), StartsWith("HTTP/1.1 503"));
  arriving.send(body);
  arriving.read_until("[DONE]");
  server.wait();
}

TEST(Api, DrainingGivesUpAfterItsGrace) {
  TestServer server(script("a"), {.grace = 200ms});
  Client client(server.port());
  client.send(post(kEndlessStream));
  client.read_until("data: ");
  server.drain();
  server.wait();
}

// Keeps all of the server's threads busy at once, which is what ThreadSanitizer needs to see.
TEST(Api, ACrowdOfClientsDoesNotMixUpReplies) {
  const TestServer server(script("abc"));
  const auto be_a_client = [&](int first_turn) {
    for (int turn = first_turn; turn < first_turn + 4; ++turn) {
      if (turn % 4 == 0) {
        Client(server.port()).send(post(kEndlessStream));
      } else if (turn % 4 == 1) {
        EXPECT_EQ(server.complete(R"("max_tokens": 4, "guided_regex": ".*")"), ending("abca", "length"));
      } else if (turn % 4 == 2) {
        EXPECT_THAT(server.exchange(post("{")), StartsWith("HTTP/1.1 400"));
      } else {
        EXPECT_THAT(server.exchange("GET /metrics HTTP/1.0\r\n\r\n"), HasSubstr("waiting"));
      }
    }
  };
  std::vector<std::jthread> clients(16);
  for (int turn = 0; std::jthread & client : clients) client = std::jthread(be_a_client, turn++);
}

TEST(Http, RefusesWhatIsTooLargeOrMalformed) {
  const TestServer server(script("a"), {.header_bytes = 1000, .body_bytes = 2000});
  const std::string padding(3000, ' ');
  EXPECT_THAT(server.exchange(post(padding)), StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(
      server.exchange("POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nbb8\r\n" + padding),
      StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(server.exchange("GET /health HTTP/1.1\r\nA: a" + padding + "\r\n\r\n"),
              StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(server.exchange("hello\r\n\r\n"), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(server.exchange(post(std::string(1000, '['))), HasSubstr("nests deeper"));
  EXPECT_THAT(server.exchange(post("{\"prompt\": \"\xff\"}")), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(server.exchange("GET /\xff HTTP/1.0\r\n\r\n"), StartsWith("HTTP/1.1 404"));
  EXPECT_THAT(server.exchange("GET /models HTTP/1.0\r\n\r\n"), HasSubstr("ends in /v1"));
  EXPECT_THAT(server.exchange("GET /v1/completions HTTP/1.0\r\n\r\n"), HasSubstr("Allow: POST"));
}

TEST(Http, DropsAClientThatStalls) {
  const TestServer server(script("a"), {.patience = 50ms});
  EXPECT_EQ(server.exchange(""), "");
  EXPECT_THAT(server.exchange("GET /health HT"), StartsWith("HTTP/1.1 408"));
  EXPECT_THAT(server.exchange("POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"),
              StartsWith("HTTP/1.1 408"));
}

TEST(Http, SlowUploadsKeepOutOnlyOtherLargeBodies) {
  const TestServer server(script("a"), {.arriving_bytes = 1000, .small_body_bytes = 100});
  const std::string large = post(R"({"prompt": "?", "max_tokens": 1})" + std::string(100, ' '));
  Client slow(server.port());
  slow.send("POST /v1/completions HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 1000\r\n\r\n");
  slow.read_until("100 Continue");
  EXPECT_THAT(server.exchange(large), StartsWith("HTTP/1.1 503"));
  EXPECT_EQ(server.complete(R"("max_tokens": 2)"), ending("aa", "length"));
  slow.send(std::string(1000, ' '));
  slow.read_to_end();
  EXPECT_THAT(server.exchange(large), StartsWith("HTTP/1.1 200"));
}

TEST(Http, RefusesConnectionsPastTheLimit) {
  const TestServer server(script("a"), {.connections = 1});
  Client first(server.port());
  first.send("GET /health HTTP/1.1\r\n\r\n");
  first.read_until("ok");
  EXPECT_THAT(server.exchange("GET /health HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 503"));
}

TEST(Http, OneConnectionTakesRequestAfterRequest) {
  const TestServer server(script("a"));
  Client client(server.port());
  const std::string body = R"({"prompt": "?", "max_tokens": 20, "stream": true})";
  client.send(fmt::format(
      "POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", body.size()));
  client.read_until("100 Continue");
  client.send(body);
  client.read_until("data: ");
  client.send("HEAD /health HTTP/1.1\r\n\r\nGET /v1/models?page=1 HTTP/1.1\r\nConnection: close\r\n\r\n");
  EXPECT_THAT(client.read_to_end(), AllOf(HasSubstr("[DONE]\n\n\r\n0\r\n\r\nHTTP/1.1 200"),
                                          Not(HasSubstr("status")), HasSubstr("max_model_len")));
}

}  // namespace
}  // namespace tonic
