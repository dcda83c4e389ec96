#include "hub/hub_client.h"

#include <algorithm>
#include <set>
#include <thread>

#include "hub/settings.h"

namespace zerotrain {
namespace {

constexpr int kRetries = 5;
constexpr int64_t kLongestBackOff = 8;  // in seconds
constexpr int64_t kLongestWait = 3600;  // in seconds

std::string trimmed(const std::string& text, const char* unwanted) {
  const size_t first = text.find_first_not_of(unwanted);
  return first == std::string::npos
             ? ""
             : text.substr(first, text.find_last_not_of(unwanted) + 1 - first);
}

// Returns the "https://host:port" part of a URL.
std::string origin_of(const std::string& url) {
  return lowercase(url.substr(0, url.find('/', url.find("://") + 3)));
}

// A large file is redirected to storage, whose URL may be signed for GET alone. The hub's own
// response then describes the file. Other redirects, such as a renamed repository's or a mirror's,
// are followed.
HttpResponse describe_file(HttpRequest request) {
  std::map<std::string, std::string> earlier_headers;
  for (int redirects = 0; redirects <= kMostRedirects; ++redirects) {
    HttpResponse response = http_head(request);
    response.headers.merge(earlier_headers);
    if (!response.redirect.starts_with("http")) return response;
    response.headers.erase("content-length");
    if (origin_of(response.redirect) != origin_of(request.url)) {
      if (response.headers.contains("x-linked-etag")) return {200, response.headers};
      request.bearer_token.reset();
    }
    request.url = response.redirect;
    earlier_headers = std::move(response.headers);
  }
  throw HubRefusal("{} redirects without end", origin_of(request.url));
}

// The end of an error message that tells the user to set a token.
const char* the_token() {
  return hub_token_is_withheld() ? "HF_TOKEN, without HF_HUB_DISABLE_IMPLICIT_TOKEN" : "HF_TOKEN";
}

std::string escaped_for_url(const std::string& path) {
  std::string escaped;
  for (const unsigned char letter : path) {
    const bool is_plain = std::isalnum(letter) != 0 ||
                          std::string_view("/._-").find(letter) != std::string_view::npos;
    escaped += is_plain ? std::string(1, static_cast<char>(letter)) : formatted("%{:02X}", letter);
  }
  return escaped;
}

// Returns the next page's URL from a header such as `<https://...>; rel="next"`.
std::string next_page_in(const std::string& links) {
  const size_t end = links.rfind('>', links.find(R"(rel="next")"));
  if (end == std::string::npos || links.find(R"(rel="next")") == std::string::npos) return "";
  const size_t begin = links.rfind('<', end) + 1;
  return links.substr(begin, end - begin);
}

// The hub's rate limit header reads `"resolvers";r=0;t=55`: no request remains for 55 seconds.
int64_t seconds_to_wait(const HttpResponse& response) {
  const std::vector<std::string> limit = split(response.header("ratelimit"), ';');
  if (limit.size() == 3 && limit[1] == "r=0" && limit[2].starts_with("t="))
    return parse_count(limit[2].substr(2)).value_or(0);
  return response.retry_after;
}

}  // namespace

bool is_plain_name(const std::string& name) {
  return !name.empty() && std::ranges::all_of(name, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-';
  });
}

HubClient::HubClient(const std::string& name, RepositoryKind kind, Log& log)
    : place_(kind == RepositoryKind::kDataset ? "datasets/" + name : name),
      kind_(kind == RepositoryKind::kDataset ? "dataset" : "model"),
      log_(log),
      endpoint_(hub_endpoint()) {}

HttpRequest HubClient::request(const std::string& revision, const std::string& file) const {
  return {formatted("{}/{}/resolve/{}/{}", endpoint_, place_, join(split(revision, '/'), "%2F"),
                    escaped_for_url(file)),
          hub_token()};
}

// Returns the response if it is a success, or says that the file or the range does not exist.
// Throws for any other.
HttpResponse HubClient::checked(HttpResponse response, const std::string& revision,
                                const std::string& file) {
  const int64_t status = response.status;
  const std::string code = response.header("x-error-code");
  if (status == 408 || status == 429 || status >= 500) {
    seconds_asked_for_ = seconds_to_wait(response);
    throw NetworkError("{} answered HTTP {}", endpoint_, status);
  }
  if (code == "RevisionNotFound")
    throw HubRefusal("{} has no revision {} of it. Check --revision", endpoint_, revision);
  if (code == "GatedRepo") {
    throw HubRefusal("it is gated (HTTP {}). Ask for access at {}/{}, and set {}", status,
                     endpoint_, place_, the_token());
  }
  if (code == "RepoNotFound" || status == 401) {
    throw HubRefusal("{0} has no such {1} (HTTP {2}). Check the name; a private {1} also needs {3}",
                     endpoint_, kind_, status, the_token());
  }
  if (status == 200 || status == 206 || status == 404 || status == 416) return response;
  const std::string reason = response.header("x-error-message");
  throw HubRefusal("{} refuses its {} (HTTP {}{}{}). Check the name, and that HF_TOKEN may read it",
                   endpoint_, file, status, reason.empty() ? "" : ": ", reason);
}

void HubClient::retrying(int retries, const std::function<void()>& attempt,
                         const std::function<int64_t()>& headway) {
  int64_t farthest = headway();
  for (int failures = 0;; ++failures) {
    try {
      return attempt();
    } catch (const NetworkError& error) {
      if (headway() > farthest) std::tie(farthest, failures) = std::pair(headway(), 0);
      const int64_t asked = std::exchange(seconds_asked_for_, 0);
      if (failures >= retries || asked > kLongestWait) throw;
      const int64_t seconds =
          asked > 0 ? asked + 1 : std::min(int64_t{1} << failures, kLongestBackOff);
      log_.note(formatted("{}; trying again in {} s", error.what(), seconds));
      for (int64_t second = 0; second < seconds; ++second) {
        log_.progress("waiting for the hub", 0, 0);
        std::this_thread::sleep_for(std::chrono::seconds(1));
      }
    }
  }
}

std::string HubClient::commit_of(const std::string& revision, bool patient) {
  HttpResponse response;
  retrying(patient ? kRetries : 0, [&] {
    response = checked(describe_file(request(revision, "config.json")), revision, "config.json");
  });
  if (response.status != 200) {
    throw HubRefusal(
        "{} has no such model, or none with a config.json (HTTP {}). Check the name; a private or "
        "gated model also needs {}",
        endpoint_, response.status, the_token());
  }
  if (!is_plain_name(response.header("x-repo-commit")))
    throw HubRefusal("{} does not answer as a Hugging Face hub", endpoint_);
  return response.header("x-repo-commit");
}

std::pair<Json, std::string> HubClient::ask_api(const std::string& url, bool patient) {
  std::string body;
  HttpResponse response;
  retrying(patient ? kRetries : 0, [&] {
    const auto receive = [&](int64_t offset, std::string_view bytes) {
      if (offset > kLargestTextFile) throw HubRefusal("{} sends an answer without end", endpoint_);
      body.resize(offset);
      body += bytes;
    };
    response = checked(http_get({url, hub_token()}, 0, receive), "main", "listing");
  });
  if (response.status != 200 || !Json::accept(body))
    throw HubRefusal("{} has no such {} (HTTP {}). Check the name", endpoint_, kind_,
                     response.status);
  return {parse_json(body, {url}), next_page_in(response.header("link"))};
}

Json HubClient::description_of(const std::string& revision, bool patient) {
  Json description =
      ask_api(formatted("{}/api/{}/revision/{}", endpoint_, place_, revision), patient).first;
  if (!description.contains("sha") || !is_plain_name(as_typed(description["sha"])))
    throw HubRefusal("{} does not answer as a Hugging Face hub", endpoint_);
  return description;
}

// Only the query is taken from the next page's URL, so that the token goes to no other host.
std::vector<std::string> HubClient::files_at(const std::string& commit) {
  const std::string tree = formatted("{}/api/{}/tree/{}", endpoint_, place_, commit);
  std::vector<std::string> files;
  std::set<std::string> asked;
  for (std::string query = "?recursive=true"; !query.empty();) {
    if (!asked.insert(query).second)
      throw HubRefusal("{} lists the same files again and again", endpoint_);
    const auto [page, next] = ask_api(tree + query, /*patient=*/true);
    for (const Json& entry : page) {
      if (entry.is_object() && entry.value("type", Json()) == "file")
        files.push_back(as_typed(entry.value("path", Json())));
    }
    log_.progress("listing " + place_, 0, 0);
    query = next.substr(std::min(next.find('?'), next.size()));
  }
  return files;
}

HubClient::Answer HubClient::look_up(const std::string& commit, const std::string& name) {
  HttpResponse head;
  retrying(kRetries, [&] { head = checked(describe_file(request(commit, name)), commit, name); });
  if (head.status != 200) return {.surely_absent = head.header("x-error-code") == "EntryNotFound"};
  const auto header = [&](const std::string& linked, const std::string& plain) {
    return head.header(head.headers.contains(linked) ? linked : plain);
  };
  std::string etag = header("x-linked-etag", "etag");
  etag = trimmed(etag.starts_with("W/") ? etag.substr(2) : etag, "\"");
  if (!is_plain_name(etag)) throw HubRefusal("{} sent no usable ETag for {}", endpoint_, name);
  return {RemoteFile{name, commit, etag,
                     std::strtoll(header("x-linked-size", "content-length").c_str(), nullptr, 10)}};
}

// A large file's etag is its SHA-256, and a small file's is its git blob hash. A mirror may use
// neither.
bool HubClient::has_hash_of(const RemoteFile& file, const File& contents) {
  const auto progress = [&] { log_.progress("checking " + file.name, 0, 0); };
  if (file.etag.size() == 64) return digest_of("SHA256", "", contents, progress) == file.etag;
  if (file.etag.size() != 40) return file.size == 0 || contents.size() == file.size;
  return digest_of("SHA1", formatted("blob {}", contents.size()) + '\0', contents, progress) ==
         file.etag;
}

void HubClient::download(const RemoteFile& file, const File& partial) {
  const auto receive = [&](int64_t offset, std::string_view bytes) {
    const int64_t end = offset + std::ssize(bytes);
    if (file.size > 0 && end > file.size) {
      partial.resize(0);
      throw NetworkError("{} sent more of {} than its {} bytes", endpoint_, file.name, file.size);
    }
    if (offset == 0) partial.resize(0);
    partial.write_at(offset, bytes.data(), std::ssize(bytes));
    log_.progress("downloading " + file.name, end, file.size);
  };
  const auto fetch_the_rest = [&] {
    if (file.size > 0 && partial.size() >= file.size) return;
    const int64_t status =
        checked(http_get(request(file.commit, file.name), partial.size(), receive), file.commit,
                file.name)
            .status;
    if (status == 416) partial.resize(0);
    if (status >= 400)
      throw NetworkError("{} answered HTTP {} for {}", endpoint_, status, file.name);
    if (partial.size() < file.size)
      throw NetworkError("{} broke off at byte {} of {}", file.name, partial.size(), file.size);
  };
  constexpr int kWholeDownloads = 3;
  for (int download = 0; download < kWholeDownloads; ++download) {
    retrying(kRetries, fetch_the_rest, [&] { return partial.size(); });
    if (has_hash_of(file, partial)) return;
    partial.resize(0);
    log_.note(formatted("{} arrived damaged", file.name));
  }
  throw NetworkError("{} did not match its hash in {} downloads. Check HF_ENDPOINT and any proxy",
                     file.name, kWholeDownloads);
}

}  // namespace zerotrain
