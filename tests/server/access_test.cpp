#include "server/api/access.h"

#include "support/expect_error.h"

namespace tonic {
namespace {

int status_of(const Access& access, const HttpRequest& request, Guard guard = Guard::key) {
  const std::optional<ApiError> objection = objection_to(access, request, guard);
  return objection ? objection->status : 200;
}

TEST(Access, AWideBindNeedsAKeyOrAnOptOut) {
  for (const char* host : {"localhost", "127.0.0.1", "127.8.0.1", "::1"})
    EXPECT_NO_THROW(check_exposure({}, host));
  for (const char* host : {"0.0.0.0", "::", "192.0.2.1"}) {
    EXPECT_ERROR(check_exposure({}, host), "--api-key");
    EXPECT_NO_THROW(check_exposure({.api_keys = {"k"}}, host));
    EXPECT_NO_THROW(check_exposure({.allow_unauthenticated = true}, host));
  }
  EXPECT_ERROR(check_exposure({}, "127.0.0.1.example"), "must be an IP address");
  EXPECT_ERROR(check_exposure({.api_keys = {"k", ""}}, "0.0.0.0"), "--api-key is empty");
}

TEST(Access, OnlyTheWholeKeyPasses) {
  const Access access{.api_keys = {"sesame"}};
  EXPECT_EQ(status_of(access, {.host = "any.example", .authorization = "bearer sesame"}), 200);
  for (const char* wrong :
       {"", "Bearer", "Bearer ", "Bearer sesam", "Bearer sesamesesame", "Bearer Sesame", "sesame"}) {
    EXPECT_EQ(status_of(access, {.authorization = wrong}), 401) << wrong;
  }
}

TEST(Access, EitherHeaderMayCarryAnyOfTheKeys) {
  const Access access{.api_keys = {"first", "second"}};
  EXPECT_EQ(key_index(access, {.authorization = "Bearer second"}), 1);
  EXPECT_EQ(key_index(access, {.api_key = "first"}), 0);
  EXPECT_EQ(key_index(access, {.authorization = "Bearer stale", .api_key = "second"}), 1);
  EXPECT_EQ(key_index(access, {.api_key = "firstsecond"}), std::nullopt);
}

TEST(Access, AKeylessServerChecksItsName) {
  const Access access{.allowed_hosts = {"model.example"}};
  for (const char* host : {"localhost:8000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000", "Model.Example:80"}) {
    EXPECT_EQ(status_of(access, {.host = host}), 200) << host;
  }
  for (const char* host : {"other.example", "localhost.example:8000", "127.0.0.1.example"}) {
    EXPECT_EQ(status_of(access, {.host = host}), 403) << host;
  }
}

TEST(Access, OtherOriginsAreRefused) {
  EXPECT_EQ(status_of({}, {.host = "localhost:8000", .origin = "http://localhost:8000"}), 200);
  for (const char* origin : {"http://localhost:3000", "https://other.example", "null"}) {
    EXPECT_EQ(status_of({}, {.host = "localhost:8000", .origin = origin}), 403) << origin;
  }
}

TEST(Access, AnAllowedOriginStillNeedsTheKey) {
  const Access access{.api_keys = {"sesame"}, .allowed_origins = {"https://app.example"}};
  const HttpRequest guest{.host = "localhost", .origin = "https://app.example"};
  EXPECT_EQ(status_of(access, guest), 401);
  EXPECT_EQ(status_of(access, guest, Guard::origin), 200);
  EXPECT_FALSE(cross_origin_headers(access, guest).empty());

  const HttpRequest stranger{.origin = "https://app.example.org", .authorization = "Bearer sesame"};
  EXPECT_EQ(status_of(access, stranger), 403);
  EXPECT_TRUE(cross_origin_headers(access, stranger).empty());
}

}  // namespace
}  // namespace tonic
