#include "grammar/formats.h"

#include <map>
#include <set>
#include <string>

#include <fmt/core.h>

namespace tonic {
namespace {

// Each is a part of what its standard allows, and covers the forms in common use.
std::map<std::string_view, std::string> format_patterns() {
  const std::string leap_year = R"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
  const std::string date =
      R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
      leap_year + ")-02-29)";
  const std::string hour_and_minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = hour_and_minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[-+])" + hour_and_minute + ")";
  const std::string clock_period = R"(T(\d{1,9}H(\d{1,9}M(\d{1,9}S)?)?|\d{1,9}M(\d{1,9}S)?|\d{1,9}S))";
  const std::string calendar_period = R"((\d{1,9}Y(\d{1,9}M(\d{1,9}D)?)?|\d{1,9}M(\d{1,9}D)?|\d{1,9}D))";
  const std::string label = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,23}";
  const std::string host = label + R"((\.)" + label + "){0,4}";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string uri_character = R"(([-\w.~!$&'()*+,;=:@/?]|%)" + hex + "{2})";

  const std::string group = hex + "{1,4}";
  const auto groups = [&](int least, int most) {
    return most == 0 ? "" : fmt::format("{0}(:{0}){{{1},{2}}}", group, least - 1, most - 1);
  };
  std::string ipv6 = groups(8, 8);
  for (int before = 0; before < 8; ++before) {
    ipv6 += "|" + groups(before, before) + "::(" + groups(1, 7 - before) + ")?";
  }

  const std::string ipv4 = octet + R"((\.)" + octet + "){3}";
  const std::string ipv4_interface = ipv4 + R"(/(3[0-2]|[12]?\d))";
  const std::string ipv6_interface = "(" + ipv6 + R"()/(12[0-8]|1[01]\d|[1-9]?\d))";
  const std::string email = R"([-\w+](\.?[-\w+]){0,31}@()" + label + R"(\.){1,4}[a-zA-Z]{2,24})";

  // A URL parser takes a last label that starts with a digit for a part of an address.
  const std::string server = "((" + label + R"(\.){0,4}[a-zA-Z](-?[a-zA-Z0-9]){0,23}|)" + ipv4 + ")";
  const std::string fragment = "(#" + uri_character + "*)?";
  const std::string uri = "([a-z][-a-z0-9+.]{0,15}://" + server + R"((:[1-9]\d{0,3})?([/?])" + uri_character +
                          "*)?|file:///" + uri_character + "*)" + fragment;
  const std::string relative_uri = R"(/?([-\w.~]+(/[-\w.~]+)*/?)?(\?)" + uri_character + "*)?" + fragment;

  const auto uuid = [&](std::string_view version, std::string_view variant) {
    return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", hex, version, variant);
  };
  const auto base64 = [](std::string_view digit) {
    return fmt::format("({0}{{4}})*({0}[AQgw]==|{0}{{2}}[AEIMQUYcgkosw048]=)?", digit);
  };

  return {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P(\d{1,9}W|)" + clock_period + "|" + calendar_period + "(" + clock_period + ")?)"},
      {"hostname", host},
      {"email", email},
      {"ipv4", ipv4},
      {"ipv6", ipv6},
      {"uuid", uuid(hex, hex)},
      {"uri", uri},
      {"uri-reference", uri + "|" + relative_uri},
      {"json-pointer", R"((/([^\x00-\x1F"\\/~]|~[01])*)*)"},

      // OpenAPI's and pydantic's.
      {"url", uri},
      {"multi-host-uri", uri},
      {"name-email", "[a-zA-Z]+( [a-zA-Z]+)* <" + email + ">"},
      {"color", "#" + hex + "{6}"},
      {"byte", base64("[A-Za-z0-9+/]")},
      {"base64", base64("[A-Za-z0-9+/]")},
      {"base64url", base64(R"([-\w])")},
      {"fraction", R"(-?\d{1,20}(/[1-9]\d{0,19})?)"},
      {"ipvanyaddress", ipv4 + "|" + ipv6},
      {"ipv4interface", ipv4_interface},
      {"ipv6interface", ipv6_interface},
      {"ipvanyinterface", ipv4_interface + "|" + ipv6_interface},
      {"uuid1", uuid("1", "[89abAB]")},
      {"uuid3", uuid("3", "[89abAB]")},
      {"uuid4", uuid("4", "[89abAB]")},
      {"uuid5", uuid("5", "[89abAB]")},
      {"uuid6", uuid("6", "[89abAB]")},
      {"uuid7", uuid("7", "[89abAB]")},
      {"uuid8", uuid("8", "[89abAB]")},
  };
}

}  // namespace

std::optional<std::string_view> pattern_of_format(std::string_view name) {
  static const auto patterns = format_patterns();
  const auto found = patterns.find(name);
  return found == patterns.end() ? std::nullopt : std::optional<std::string_view>(found->second);
}

bool is_mere_label(std::string_view format, bool has_pattern) {
  static const std::set<std::string_view> any_string{"binary", "directory-path", "file-path", "password",
                                                     "path"};
  static const std::set<std::string_view> names_of_patterns{
      "cidrv4", "cidrv6",    "cuid", "cuid2",  "e164",        "ends_with", "guid",      "hex", "includes",
      "ksuid",  "lowercase", "mac",  "nanoid", "starts_with", "ulid",      "uppercase", "xid"};
  return any_string.contains(format) || (has_pattern && names_of_patterns.contains(format));
}

}  // namespace tonic
