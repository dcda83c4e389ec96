// Decides which sequences each pass of generation takes, and where they lie in the cache. It has no
// tensors. All ranks of a pipeline run the same scheduler, and come to the same decisions.
#pragma once

#include <deque>

#include "generation/stages.h"
#include "text/tokenizer/tokenizer.h"
#include "zerotrain/generation.h"

namespace zerotrain {

struct Request {
  int64_t number = 0;  // keys its random draws
  TokenIds prompt;
  int64_t answers = 1;
  int64_t limit = 1;     // of new tokens
  bool is_chat = false;  // and so also stops at the end of a turn
  // If above 0, this many of the prompt's first tokens stay in the cache, for a later request that
  // starts with them.
  int64_t kept_tokens = 0;
};

// One answer in the making. A *trunk* stands for several: it caches their prompt, and they fork
// from it.
struct GrowingSequence {
  bool is_trunk() const { return answers.size() > 1 || is_kept; }
  int64_t new_tokens() const { return length - std::ssize(request->prompt); }

  std::shared_ptr<const Request> request;
  Range answers;
  bool is_kept = false;

  // The host reads sampled tokens only now and then, so `length` may count more than `tokens` has.
  TokenIds tokens;
  int64_t length = 0;
  std::vector<float> logprobs;
  std::string text;
  bool is_finished = false;  // it needs no further pass

  std::optional<int64_t> slot;  // set while it is in the cache
  std::vector<int64_t> pages;
  int64_t cached = 0;       // tokens
  int64_t rope_choice = 0;  // of those tokens; see Scheduler::rope_choice
  int64_t next_pass = 0;    // the first that can have its next token
};

struct ScheduledPass {
  struct Chunk {
    std::shared_ptr<GrowingSequence> sequence;
    Range positions;
    int64_t length;  // of the whole sequence
    int64_t slot;
    std::vector<int64_t> pages;
  };
  struct Copies {
    std::vector<int64_t> from;
    std::vector<int64_t> to;
  };

  bool has_tokens() const { return !prefills.empty() || !decodes.empty(); }

  // Before the blocks run, the copies are made, and then the slots are cleared.
  Copies copied_pages;
  Copies copied_slots;
  std::vector<int64_t> cleared_slots;
  std::vector<Chunk> prefills;  // those that start a sequence come first
  std::vector<Chunk> decodes;   // each has one token, after which the next is sampled
};

// Numbers that several sequences may hold at once.
class SharedNumbers {
 public:
  explicit SharedNumbers(int64_t count);

  int64_t free() const { return std::ssize(free_); }
  int64_t take();
  void share(int64_t number) { ++holders_[number]; }
  void release(int64_t number);

 private:
  std::vector<int> holders_;
  std::vector<int64_t> free_;
};

// Sequences enter the cache in the order of their requests. When it is full, the youngest gives up
// its pages and waits, and later computes its tokens again. So the oldest always gets on.
class Scheduler {
 public:
  // `rope_limits` are the lengths past which LongRoPE rotates a whole sequence differently.
  Scheduler(const GenerationBounds& bounds, int stages, std::vector<int64_t> rope_limits);

  // The prompt and its new tokens must fit in the cache.
  void add(Request request);
  ScheduledPass next_pass();

 private:
  using Entry = std::shared_ptr<GrowingSequence>;

  int64_t rope_choice(int64_t length) const;
  bool admit(GrowingSequence& sequence, int64_t promised_slots);
  void adopt_kept(GrowingSequence& sequence);
  bool fork(size_t index);
  void prefill(const Entry& entry, int64_t end);
  void advance(size_t index);
  bool make_room(size_t index, int64_t pages);
  void evict(GrowingSequence& sequence);
  void drop_kept();

  GenerationBounds bounds_;
  int stages_;
  std::vector<int64_t> rope_limits_;
  SharedNumbers pages_;
  SharedNumbers slots_;
  std::deque<Entry> queue_;  // the oldest first
  Entry kept_;
  int64_t passes_ = 0;

  // Of the pass in the making.
  ScheduledPass pass_;
  int64_t prefill_room_ = 0;
  int64_t decode_room_ = 0;
};

}  // namespace zerotrain
