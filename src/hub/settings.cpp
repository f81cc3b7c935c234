#include <cctype>
#include <cstdlib>

#include <strings.h>

#include "core/environment.h"
#include "hub/hub.h"

namespace tonic {
namespace {

std::string without_spaces(std::string text) {
  std::erase_if(text, [](unsigned char byte) { return std::isspace(byte) != 0; });
  return text;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  HubSettings settings;
  settings.endpoint = text_variable("HF_ENDPOINT", "https://huggingface.co");
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();

  const Path home = path_variable("HF_HOME", user_cache_folder() / "huggingface");
  settings.cache = path_variable("HF_HUB_CACHE", path_variable("HUGGINGFACE_HUB_CACHE", home / "hub"));
  settings.assets = path_variable("HF_ASSETS_CACHE", home / "assets");

  settings.token = without_spaces(text_variable("HF_TOKEN", text_variable("HUGGING_FACE_HUB_TOKEN")));
  if (settings.token.empty()) {
    settings.token_file = path_variable("HF_TOKEN_PATH", home / "token");
    settings.token = settings.saved_token();
  }

  const std::string offline = text_variable("HF_HUB_OFFLINE");
  for (const char* yes : {"1", "on", "yes", "true"})
    settings.offline |= strcasecmp(offline.c_str(), yes) == 0;

  if (const int64_t seconds = std::strtol(text_variable("HF_HUB_DOWNLOAD_TIMEOUT").c_str(), nullptr, 10);
      seconds > 0) {
    settings.timeout = std::chrono::seconds(seconds);
  }
  return settings;
}

std::string HubSettings::saved_token() const {
  std::error_code unreadable;
  return std::filesystem::exists(token_file, unreadable) ? without_spaces(read_text(token_file)) : "";
}

}  // namespace tonic
